"""The model card of an expert."""

import json
import re
from collections.abc import Mapping, Sequence

from sparsexpert.registry import FORMATS
from sparsexpert.reports.tables import comparison_table
from sparsexpert.results import Comparison


def _literal(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&!~$#])", r"\\\1", " ".join(text.split()))


def model_card(
    base: str,
    revision: str | None,
    licence: Mapping[str, str],
    lineage: Sequence[str],
    comparison: Comparison | None,
    form: str,
    prompting: Mapping[str, str],
) -> str:
    """Return README.md. `licence` holds the base model's licence fields; only a Hub model has a `revision`.

    `prompting` names each part of the prompt format that a server must be told.
    """
    header = {"library_name": FORMATS[form].library, "tags": ["sparsexpert"], **licence}
    header |= {"base_model": base} if revision else {}
    licence_name = _literal(licence.get("license_name") or licence.get("license") or "not stated in its card")
    lines = [
        "---",
        *(f"{name}: {json.dumps(value)}" for name, value in header.items()),
        "---",
        "",
        f"# A domain expert from {_literal(base)}",
        "",
        f"Made with sparsexpert from {_literal(base)}, whose licence ({licence_name}) applies to it.",
        FORMATS[form].usage,
        "",
        *(f"{number}. {_literal(step)}" for number, step in enumerate(lineage, 1)),
        "",
    ]
    if prompting:
        advice = "`sparsexpert serve`, `generate` and `chat` apply these; give them to other servers."
        lines += ["## Prompt format", "", advice, ""]
        for name, text in prompting.items():
            lines += [f"{name}:", "", *(f"    {line}" for line in text.splitlines()), ""]
    lines += ["## Scores", ""]
    if comparison:
        table = comparison_table(comparison)
        rows = [table.columns, ["---"] * len(table.columns), *table.rows]
        lines += [*("| " + " | ".join(map(_literal, row)) + " |" for row in rows), "", _literal(table.caption)]
    else:
        lines.append("This model was not scored.")
    lines += [
        "",
        "## Limits",
        "",
        "Pruning and tuning can shift behaviour that was not measured here, such as factual recall, other languages,",
        "bias and refusals. Test the model on your own task before you rely on it.",
    ]
    return "\n".join(lines) + "\n"
