"""Progress reports. The library only emits them; whoever calls it decides whether to draw them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class Display(Protocol):
    """Draws progress."""

    def task(self, label: str, total: int) -> AbstractContextManager[Callable[[], None]]:
        """Open a task of `total` steps, and give a function to call after each."""

    def note(self, message: str) -> None:
        """Show one line."""


_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def showing(display: Display) -> Iterator[None]:
    """Send the progress of the enclosed calls to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def task(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Open a task of `total` steps on the current display, and yield a function to call after each."""
    if display := _display.get():
        with display.task(label, total) as advance:
            yield advance
    else:
        yield lambda: None


def track[T](items: Collection[T], label: str) -> Iterator[T]:
    """Yield `items`, reporting each as one step of a task."""
    with task(label, len(items)) as advance:
        for item in items:
            yield item
            advance()


def note(message: str) -> None:
    """Show one line on the current display, if there is one."""
    if display := _display.get():
        display.note(message)
