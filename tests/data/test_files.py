"""Folders, tables, workbooks and JSON: everything is read as it stands, or named."""

import datetime
import json
import os
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import xlwt
from workbooks import save_workbook

from sparsexpert import SparsexpertError
from sparsexpert.data import jsonfiles
from sparsexpert.data.corpus import read
from sparsexpert.data.records import Document, Pair
from sparsexpert.data.sources import as_sources
from sparsexpert.settings.groups import DataOptions

#: A value, its number format, and what a spreadsheet program shows.
SHOWN = [
    (0.35, "0%", "35%"),
    (742, "00000", "00742"),
    (3.2, "0.00", "3.20"),
    (8, '0 "kg"', "8 kg"),
    (0.00002, "General", "0.00002"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012345, "General", "123456789012345"),
    (-1234.5, "#,##0.00;(#,##0.00)", "(1,234.50)"),
    (datetime.date(2021, 3, 4), "d mmm yyyy", "4 Mar 2021"),
    (datetime.time(9, 5), "h:mm", "9:05"),
    (True, "General", "True"),
]


def found(path, **options):
    corpus = read(as_sources(path), DataOptions(**options), None)
    return corpus.records, [note.partition(": ")[2] for note in corpus.notes]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder / name


def test_a_sheet_with_one_more_known_column_does_not_hide_another(tmp_path):
    many = [["question", "answer"], *([f"q{n}", "a"] for n in range(5))]
    book = save_workbook(tmp_path / "a.xlsx", many=many, one=[["context", "question", "answer"], ["c", "q", "a"]])
    with pytest.raises(SparsexpertError, match=r"several sheets \(many, one\)"):
        found(book)
    assert len(found([f"{book}:many", f"{book}:one"])[0]) == 6
    assert found(save_workbook(book, about=[["Some words"]], many=many))[1] == ["skipped sheets: about"]


def test_xlsx_cells_are_read_as_shown(tmp_path):
    book = openpyxl.Workbook()
    for row, (value, number_format, _) in enumerate(
        [("text", "@", ""), *SHOWN, (datetime.date(2021, 3, 4), "mm-dd-yy", ""), ("a_x000D_\nb", "@", "")], 1
    ):
        book.active.cell(row, 1, value).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    shown = [*(text for *_, text in SHOWN), "2021-03-04", "a\nb"]
    assert found(tmp_path / "a.xlsx")[0] == list(map(Document, shown))


def test_xls_cells_are_read_as_shown(tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("rows")
    for row, (value, number_format, _) in enumerate([("text", "@", ""), *SHOWN]):
        sheet.write(row, 0, value, xlwt.easyxf(num_format_str=number_format))
    book.save(tmp_path / "a.xls")
    assert found(tmp_path / "a.xls")[0] == [Document(text) for *_, text in SHOWN]


def test_ods_cells_are_read_as_shown(tmp_path):
    def cell(*lines, more=""):
        return f"<table:table-cell {more}>{''.join(f'<text:p>{line}</text:p>' for line in lines)}</table:table-cell>"

    rows = [
        (1, cell("question") + cell("answer")),
        (1, cell('a<text:s text:c="2"/><text:span>b</text:span>!', "c") + cell("35%", more='office:value="0.35"')),
        (2, cell("same", more='table:number-columns-repeated="2"')),
        (1_000_000, cell(more='table:number-columns-repeated="16384"')),
    ]
    body = "".join(f'<table:table-row table:number-rows-repeated="{n}">{row}</table:table-row>' for n, row in rows)
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    tables = f'<table:table table:name="rows">{body}</table:table><table:table table:name="empty"/>'
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("content.xml", f"<office:document-content {spaces}>{tables}</office:document-content>")
    assert found(tmp_path / "a.ods") == ([Pair("a  b!\nc", "35%"), Pair("same", "same"), Pair("same", "same")], [])


def test_a_stray_cell_far_below_the_table_takes_no_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"], book.active["Y1048000"] = "text", "words", " "
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    records, peak = found(tmp_path / "a.xlsx")[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert records == [Document("words")] and peak < 20e6


@pytest.mark.parametrize("early", ["Send it now.,text", "soon,text", "input,kind"])
def test_a_cell_that_spells_a_known_column_does_not_become_the_header(tmp_path, early):
    file = write(tmp_path, {"a.csv": f"phrase,medium\nCall me.,voice\n{early}\nWrite.,mail\n"})
    with pytest.raises(SparsexpertError, match=r"--text-column.*Columns found: phrase, medium"):
        found(file)
    assert len(found(file, text_column="phrase")[0]) == 3


def test_titles_and_unnamed_columns_are_named(tmp_path):
    file = write(tmp_path, {"a.csv": "Author,Kim\n\n,text\n0,words\n"})
    assert found(file) == (
        [Document("words")],
        ["skipped rows: 1 above the header", "unused columns: unnamed column 1"],
    )


@pytest.mark.parametrize("content", ["It rained.\nIt snowed.\n", "1,rain\n2,snow\n", "Why?,now\nHow?,text\n"])
def test_a_table_without_a_header_is_refused(tmp_path, content):
    with pytest.raises(SparsexpertError, match="line 1: this looks like data, not a header"):
        found(write(tmp_path, {"a.csv": content}))


def test_a_header_with_no_known_name_is_named_in_the_notes(tmp_path):
    assert found(write(tmp_path, {"a.csv": "rain\nsnow\n"}))[1] == ["read as the header, not as data: rain"]
    assert found(write(tmp_path, {"a.csv": "Why?\nsnow\n"}), text_column="Why?") == ([Document("snow")], [])


def test_a_stray_quote_does_not_merge_rows_in_silence(tmp_path):
    content = 'question\tanswer\na\t"one\nb\ttwo\nc\tsix feet 2"\n'
    with pytest.raises(SparsexpertError, match=r"line 2: a quote opens here and joins the rows up to line 4"):
        found(write(tmp_path, {"a.tsv": content}))
    assert "stray quote may join several: line 2" in found(write(tmp_path, {"a.csv": content.replace("\t", ",")}))[1][0]
    code = 'question\tanswer\na\t"if x:\n\ty"\n'
    assert found(write(tmp_path, {"a.tsv": code})) == ([Pair("a", "if x:\n\ty")], [])


def test_a_folder_with_only_a_licence_to_read_has_no_data(tmp_path):
    write(tmp_path, {"a.xml": "<a/>", "b.xml": "<b/>", "LICENSE.txt": "Use freely", "README.md": "About"})
    with pytest.raises(SparsexpertError, match=r"holds no data files \(skipped files: 1 LICENSE.txt, .*2 \.xml\)"):
        found(tmp_path)


def test_a_folders_files_are_read_or_counted(tmp_path):
    files = {"in/law/license.jsonl": '"one"', "in/README.md": "About", "in/empty.csv": "", "far/b.txt": "two"}
    write(tmp_path, files | {f"in/{n}.png": "" for n in range(3)} | {"in/.x": "", "in/out/sparsexpert.json": "{}"})
    (tmp_path / "in/linked").symlink_to(tmp_path / "far")
    (tmp_path / "far/loop").symlink_to(tmp_path / "in")
    assert found(tmp_path / "in") == (
        [Document("one"), Document("two")],
        ["skipped files: 1 hidden, 3 .png, 1 README.md, 1 with no rows", "skipped as sparsexpert's own output: out/"],
    )


def test_a_readme_among_other_text_is_data(tmp_path):
    write(tmp_path, {"README.md": "one", "guide.md": "two", "LICENSE.md": "Use freely"})
    assert found(tmp_path) == ([Document("one"), Document("two")], ["skipped files: 1 LICENSE.md"])


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json", "a.jsonl"])
def test_text_full_of_nuls_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes('"text"\n"words"'.encode("utf-16-le"))
    with pytest.raises(SparsexpertError, match=r"NUL characters.*UTF-8"):
        found(tmp_path / name)


@pytest.mark.parametrize("ending", ["csv", "parquet", "xlsx"])
def test_a_file_whose_name_is_not_utf8_is_read_and_named_safely(tmp_path, ending):
    write(tmp_path, {"a.csv": "text,id\nwords,1\n"})
    pyarrow.parquet.write_table(pyarrow.table({"text": ["words"], "id": [1]}), tmp_path / "a.parquet")
    save_workbook(tmp_path / "a.xlsx", rows=[["text", "id"], ["words", 1]])
    try:
        file = (tmp_path / f"a.{ending}").rename(tmp_path / os.fsdecode(b"\xe9t\xe9." + ending.encode()))
    except OSError, UnicodeError:
        pytest.skip("this file system takes only UTF-8 names")
    corpus = read(as_sources(file), DataOptions(), None)
    assert corpus.records == [Document("words")] and (corpus.sources[0].name + corpus.notes[0]).isprintable()
    with pytest.raises(SparsexpertError) as error:
        found(file, text_column="other")
    assert str(error.value).isprintable()


@pytest.mark.parametrize("piece", [3, 2**16])
def test_json_values_read_as_in_json_lines(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(jsonfiles, "_PIECE", piece)
    answers = [10**30, "1.10", "1E5", "5e-5", "NaN", "-Infinity", r'"NaN \" NaN \\ud800 \ud83d\ude00"', "true"]
    lines = [f'{{"question": "q", "answer": {answer}}}' for answer in answers]
    write(tmp_path, {"a.json": f"[{', '.join(lines)}]", "a.jsonl": "\n".join(lines)})
    assert found(tmp_path / "a.json") == found(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n"a",\n{"text" "b"},\n"c"]', "line 3: not valid JSON"),
        ('["a",\n"\\ud800 b"]', "line 2: .*surrogate"),
        ("[" * 100_000, "nested too deeply"),
        ('["a", [' + '"b",\n' * 2000, "over 1,000 characters"),
        ("[" + "1" * 5000 + "]", "line 1: .*too many digits"),
        (" \n", "nothing to learn from"),
    ],
    ids=range(6),
)
def test_broken_json_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(jsonfiles, "MOST_CHARACTERS", 1000)
    with pytest.raises(SparsexpertError, match=message):
        found(write(tmp_path, {"a.json": content}))


def test_a_json_list_of_chats_is_read(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    assert found(write(tmp_path, {"a.json": json.dumps([chat, chat])})) == found([chat, chat])
