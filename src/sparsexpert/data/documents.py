"""PDF, Word and HTML files, each as one document."""

from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sparsexpert.data.notes import Notes
from sparsexpert.data.rows import MOST_CHARACTERS, MOST_WHOLE, Rows
from sparsexpert.errors import SparsexpertError, as_user_error, printable

INSTALL = "pip install 'sparsexpert[documents]'"


def _markdown(html: Any) -> str:
    """Headings, lists and tables stay, as Markdown. Scripts, styles, images and the targets of links go."""
    from markdownify import markdownify

    plain: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False, "table_infer_header": True}
    return markdownify(html, strip=["a", "img"], heading_style="ATX", **plain)


def _html(file: Path, _: Notes) -> str:
    return _markdown(file.read_bytes())


def _word(file: Path, _: Notes) -> str:
    import mammoth

    no_images = mammoth.images.img_element(lambda image: {})
    return _markdown(mammoth.convert_to_html(file, convert_image=no_images).value)


def _pdf(file: Path, notes: Notes) -> str:
    from pypdfium2 import PdfDocument

    with closing(PdfDocument(file)) as pdf:
        pages = [page.get_textpage().get_text_bounded() for page in pdf]
    if blank := sum(not page.strip() for page in pages):
        which = "" if blank == len(pages) else f" ({blank:,} of {len(pages):,} pages)"
        notes.name("no text layer, which OCR would add", [file.name + which])
    # PDFium ends lines as Windows does, and marks a hyphen that only breaks a line.
    return "\n\n".join(pages).replace("\r\n", "\n").replace("\x02", "")


_READERS: dict[str, Callable[[Path, Notes], str]] = {".pdf": _pdf, ".docx": _word, ".html": _html, ".htm": _html}
DOCUMENTS = tuple(_READERS)


def can_read_documents() -> bool:
    """Say whether the `documents` extra is installed."""
    return all(map(find_spec, ("pypdfium2", "mammoth", "markdownify")))


def document(file: Path, notes: Notes) -> Rows:
    """Yield a file's text, unless it has none."""
    if not can_read_documents():
        raise SparsexpertError(f"{file} needs the documents extra; install it with: {INSTALL}")
    if file.suffix.lower() != ".pdf" and file.stat().st_size > MOST_WHOLE:
        raise SparsexpertError(f"{file} has over {MOST_WHOLE // 10**6} MB, and is read in one piece; split it.")
    with as_user_error(f"{file} cannot be read", "save it again, without a password"):
        text = _READERS[file.suffix.lower()](file, notes).strip()
    for first in range(0, len(text), MOST_CHARACTERS):
        yield text[first : first + MOST_CHARACTERS], printable(str(file))
