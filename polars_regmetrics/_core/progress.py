"""Progress bars. The library is silent unless the command line enables them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from tqdm import tqdm

_is_enabled = ContextVar("is_enabled", default=False)
_DELAY_SECONDS = 0.5


@contextmanager
def with_progress_bars() -> Iterator[None]:
    """Show progress bars on standard error within this context."""
    with _is_enabled.set(True):
        yield


def wrap_with_progress[T](steps: Iterable[T], description: str) -> Iterable[T]:
    """Return `steps`, with a progress bar that appears after `_DELAY_SECONDS`."""
    if not _is_enabled.get():
        return steps
    return tqdm(steps, description, leave=False, delay=_DELAY_SECONDS)
