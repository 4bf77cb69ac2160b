"""Open a SQLite file, a log or a map, so that nothing is written to it or beside it."""

from __future__ import annotations

import os
import sqlite3
from pathlib import Path

import featcache as fc


def open_read_only(path: str, name: str, kind: str, fix: str) -> sqlite3.Connection:
    """Errors call the file `name`. `kind` is what it should be, and `fix` what to do if it is something else."""
    with open(path, "rb") as file:
        header = file.read(100)
        size = os.fstat(file.fileno()).st_size
    if not b"SQLite format 3\0".startswith(header[:16]):
        raise fc.Error(f"{name} is no SQLite database, so it cannot be a nuPlan {kind}. {fix}")
    page_size = int.from_bytes(header[16:18], "big")
    whole = (65536 if page_size == 1 else page_size) * int.from_bytes(header[28:32], "big")
    if size < max(whole, 100):
        expected = f" of {whole:,}" if whole else ""
        raise fc.Error(f"{name} is cut off: it has {size:,}{expected} bytes. Copy or download it again.")
    if os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal"):
        raise fc.Error(f"{name} has changes pending in {name}-wal. Close the program that is writing to it.")
    # `immutable` also keeps SQLite from locking the file or making journal files beside it.
    return sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro&immutable=1", uri=True)
