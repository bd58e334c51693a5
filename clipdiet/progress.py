"""Progress reports. The library is silent until a caller installs a display with `showing`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def showing(display: Display) -> Iterator[None]:
    """Send every task that starts inside the block to `display(description, total)`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def task(description: str, total: int) -> AbstractContextManager[Advance]:
    """Open a task of `total` steps. The block receives a function that advances it."""
    display = _display.get()
    if display is None or total == 0:
        return nullcontext(lambda steps: None)
    return display(description, total)
