"""Rows from a workbook: choosing the sheet."""

import itertools
from collections.abc import Collection, Iterable
from pathlib import Path

from sparsexpert.data.notes import Notes
from sparsexpert.data.rows import MOST_WHOLE, Rows
from sparsexpert.data.sheets import Sheets, ods_sheets, xls_sheets, xlsx_sheets
from sparsexpert.data.tables import Table, find_header, named_rows, read_head
from sparsexpert.errors import SparsexpertError, first_line, printable

WORKBOOKS = {".xlsx": xlsx_sheets, ".xlsm": xlsx_sheets, ".xls": xls_sheets, ".ods": ods_sheets}


def _table(rows: Iterable[tuple[int, list[str]]], name: str) -> Table:
    """Yield rows with their places, and one empty row for each gap in their numbers."""
    last = 0
    for number, cells in rows:
        if number > last + 1:
            yield [], name
        yield cells, f"{name}, row {number}"
        last = number


def _sheet_rows(file: Path, sheets: Sheets, sheet: str | None, columns: Collection[str], notes: Notes) -> Rows:
    names = [name for name in sheets if sheet is None or name.casefold() == sheet.casefold()]
    if sheet and not names:
        raise SparsexpertError(f"{file} has no sheet {sheet!r}; it has: {', '.join(sheets)}.")
    tables = {name: _table(sheets[name], printable(str(file))) for name in names}
    heads = {name: head for name, table in tables.items() if (head := read_head(table))}
    hits = {name: find_header(head, columns)[1] for name, head in heads.items()}
    enough = min(2, max(map(len, hits.values()), default=0))  # a pair takes two columns; more are no better a sign
    usable = [name for name, found in hits.items() if len(found) >= enough or "text" in found]
    if len(usable) > 1:
        raise SparsexpertError(
            f"{file} has several sheets ({', '.join(usable)}); name one, as in {file.name}:{usable[0]}, "
            "and repeat --data for the others."
        )
    notes.name("skipped sheets", (name for name in heads if name not in usable))
    for name in usable:
        yield from named_rows(itertools.chain(heads[name], tables[name]), columns, notes)


def workbook(file: Path, sheet: str | None, columns: Collection[str], notes: Notes) -> Rows:
    """Yield the rows of the named sheet, else of the only one with content or with a header that names `columns`."""
    if file.stat().st_size > MOST_WHOLE:
        raise SparsexpertError(
            f"{file} is over {MOST_WHOLE // 10**6} MB, and a workbook's text is read whole; save it as CSV."
        )
    with file.open("rb") as stream:
        try:
            yield from _sheet_rows(file, WORKBOOKS[file.suffix.lower()](stream), sheet, columns, notes)
        except SparsexpertError, MemoryError:
            raise
        except Exception as error:
            raise SparsexpertError(
                f"{file} cannot be read as a workbook ({first_line(error)[:200]}); save it again as .xlsx or CSV."
            ) from None
