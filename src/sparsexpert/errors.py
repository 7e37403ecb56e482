"""The errors that a user can fix. The command line shows them as one line, without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class SparsexpertError(Exception):
    """A fault in the input or the environment. The message names the cause and the fix, and is safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class NotFiniteError(SparsexpertError):
    """A NaN or an infinity. The same run would meet it again, so it cannot be resumed."""


def first_line(error: BaseException) -> str:
    """Return the opening line of a library's error, for quoting inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def as_user_error(what: str, hint: str) -> Iterator[None]:
    """Turn whatever a library raises over someone's files into one line."""
    try:
        yield
    except SparsexpertError, MemoryError:
        raise
    except Exception as error:
        raise SparsexpertError(f"{what} ({first_line(error)[:200].rstrip('.')}); {hint}.") from error


#: Control characters, marks that reorder a line, and the surrogates that stand for a file name's undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` as one line, with each character that a terminal would act on or reject written as its escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
