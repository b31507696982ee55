"""Outputs that appear under their name only when they are complete."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to write, in a hidden folder beside `target`. It replaces `target` if the block succeeds."""
    target = target.resolve()  # so that a link keeps pointing at the output
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {target}: there is no folder {target.parent}.")
    folder = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=target.parent))
    draft, earlier = folder / target.name, folder / f"{target.name}.earlier"
    try:
        yield draft
        if draft.is_dir() and target.exists():  # a rename cannot replace a folder
            target.rename(earlier)
        draft.replace(target)
    finally:
        if earlier.exists() and not os.path.lexists(target):
            earlier.rename(target)
        shutil.rmtree(folder, ignore_errors=True)
