"""PDF, Word and HTML files."""

import docx
import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.data import documents
from sparsexpert.data.sources import as_sources


def pdf(file, *pages):
    with rc_context({"pdf.fonttype": 42}), PdfPages(file) as saved:
        for text in pages:
            (figure := Figure()).text(0.1, 0.5, text)
            saved.savefig(figure)
    return file


def texts(path):
    return [row for row, _ in as_sources(path)[0].rows()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, word = tmp_path_factory.mktemp("documents"), docx.Document()
    word.add_heading("Doses", 1)
    word.add_paragraph("Take 2*5 mg of a_b.")
    for cell, text in zip(word.add_table(1, 2).rows[0].cells, ("fièvre", "38"), strict=True):
        cell.text = text
    word.save(folder / "a.docx")
    page = '<meta charset="windows-1252"><script>hidden()</script><p>Café <a href="/x">menu</a></p><p>2 &lt; 3</p>'
    (folder / "b.HTM").write_bytes(page.encode("cp1252"))
    pdf(folder / "c.pdf", "First line\nsecond line", "", "Third page")
    pdf(folder / "scan.pdf", "")
    return folder


def test_each_file_is_a_document_and_a_scan_is_named(folder):
    word, page, printed = texts(folder)
    assert word.startswith("# Doses\n\nTake 2*5 mg of a_b.") and "| fièvre | 38 |" in word
    assert page == "Café menu\n\n2 < 3" and printed.split() == ["First", "line", "second", "line", "Third", "page"]
    assert any(note.endswith("c.pdf (1 of 3 pages), scan.pdf") for note in sparsexpert.preview(folder).notes)
    with pytest.raises(SparsexpertError, match=r"no text layer.*scan\.pdf"):
        sparsexpert.preview(folder / "scan.pdf")


@pytest.mark.parametrize("name", ["a.pdf", "a.docx"])
def test_a_damaged_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"%PDF-1.4 PK and no more")
    with pytest.raises(SparsexpertError, match=f"{name} cannot be read"):
        texts(tmp_path)


def test_without_the_extra_it_is_named(folder, monkeypatch):
    monkeypatch.setattr(documents, "find_spec", lambda name: None)
    for path in (folder, folder / "c.pdf"):
        with pytest.raises(SparsexpertError, match=r"sparsexpert\[documents\]"):
            texts(path)
