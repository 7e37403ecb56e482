"""`serve`: a model behind OpenAI's protocol."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.manifest import generation_format, saved_format
from sparsexpert.runtime.sources import open_source
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import ServeSettings
from sparsexpert.settings.groups import Columns


@contextmanager
def open_server(model: Any, tokenizer: Any, settings: ServeSettings) -> Iterator[tuple[Any, Callable[[], None], str]]:
    """Take the port and load the model. Yields uvicorn's server, the function that runs it, and its URL."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise SparsexpertError("`serve` needs FastAPI and uvicorn; install them with: pip install 'sparsexpert[serve]'")
    from sparsexpert.server.access import listen
    from sparsexpert.server.app import create_server
    from sparsexpert.server.service import Service

    bound, access, url = listen(settings)
    with bound:
        source = open_source(model, tokenizer, settings)
        prompt_format = generation_format(source, narrowed(Columns, settings))
        with closing(Service(source, settings, prompt_format, dated=not saved_format(source))) as service:
            server = create_server(service, access)
            progress.note(f"Serving the model {service.name!r} at {url}/v1; Ctrl-C stops it.")
            yield server, lambda: server.run([bound]), url


def serve(model: Any, *, tokenizer: Any = None, config: str | Path | None = None, **options: Any) -> None:
    """Answer HTTP requests until the process is interrupted. `options` are those of `ServeSettings`."""
    with (
        open_server(model, tokenizer, validate(ServeSettings, options, config)) as (_, run, _),
        suppress(KeyboardInterrupt),
    ):
        run()
