"""Reading data as an expert's own data was read."""

from collections.abc import Mapping

from sparsexpert.data.sources import Source
from sparsexpert.formats.manifest import read_manifest
from sparsexpert.models.folders import ModelFolder
from sparsexpert.settings.base import PLACEHOLDER
from sparsexpert.settings.groups import Columns


def with_saved_columns[C: Columns](settings: C, source: ModelFolder, data: list[Source]) -> tuple[C, list[Source]]:
    """Read data through the expert's own --template, if no option says otherwise and the data has its columns."""
    manifest = read_manifest(source)
    template = manifest.prompt_format.template if manifest and manifest.prompt_format else None
    if not (manifest and template and data) or settings.template or settings.prompt_column or settings.text_column:
        return settings, data
    data = [item.repeatable() for item in data]
    wanted = {name.partition(".")[0].strip().casefold() for name in PLACEHOLDER.findall(template) if name}
    row = next(data[0].rows(wanted), (None,))[0]
    found = {str(name).strip().casefold() for name in row} if isinstance(row, Mapping) else set()
    answers = settings.completion_column or manifest.settings.get("completion_column")
    changes = {"template": template, "completion_column": answers} if wanted <= found else {}
    return settings.model_copy(update=changes), data
