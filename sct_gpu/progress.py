"""Progress bars."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

QUIET_SECONDS = 1.0


def _bar_type(label: str, show: bool | None) -> Any:
    """By default, bars are shown on a terminal or in a notebook, once a step has taken a while."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else show):
        return None
    with warnings.catch_warnings(action="ignore"):  # about ipywidgets; the bar is then drawn as text
        from tqdm.auto import tqdm
    return partial(tqdm, desc=label, delay=0 if show else QUIET_SECONDS, leave=bool(show))


@contextmanager
def progress_bar(label: str, total: int, show: bool | None, unit: str = "cells") -> Iterator[Callable[[int], None]]:
    """Gives a function, safe to call from any thread, that advances the bar."""
    if (bar_type := _bar_type(label, show)) is None:
        yield lambda _: None
        return
    lock = threading.Lock()
    with bar_type(total=total, unit=f" {unit}", unit_scale=True) as bar:

        def advance(n: int) -> None:
            with lock:
                bar.update(n)

        yield advance


def dask_progress(label: str, show: bool | None) -> AbstractContextManager[object]:
    """For Dask's local schedulers. A cluster has its dashboard."""
    if (bar_type := _bar_type(label, show)) is None:
        return nullcontext()
    from tqdm.dask import TqdmCallback

    return TqdmCallback(tqdm_class=bar_type)
