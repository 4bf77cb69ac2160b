"""Large values, which are pickled only if a child process asks for them. Most children get them from an import.

The processes meet in a folder, where one file stands for the value. Its suffix says how far the exchange is.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from featcache.errors import UsageError
from featcache.job import ship
from featcache.storage.local import writing

_PAUSE = 0.05  # seconds


class NoRoom(UsageError):
    """Unlike a value that will not pickle, this must stop the build."""


class Offer(NamedTuple):
    path: Path
    owner: int  # a process id

    def take(self) -> object:
        """The value as its owner has it."""
        with contextlib.suppress(FileNotFoundError):  # another child has asked
            self.path.rename(self.path.with_suffix(".asked"))
        while self.path.parent.is_dir() and _is_ancestor(self.owner):
            if self.path.with_suffix(".sent").exists():
                with self.path.with_suffix(".sent").open("rb") as file:
                    return ship.load(file)
            if self.path.with_suffix(".full").exists():
                raise NoRoom(
                    f"A value that you changed in one of your modules cannot be written to {self.path.parent} for "
                    "the workers. Set TMPDIR to a folder with room, or make the value in the job's setup."
                )
            if self.path.with_suffix(".failed").exists():
                break
            time.sleep(_PAUSE)
        raise pickle.UnpicklingError("It was not sent.")


def _is_ancestor(pid: int) -> bool:
    """False once it has died, even before it is reaped."""
    import psutil  # slow to import, and few workers ask

    return any(parent.pid == pid for parent in psutil.Process().parents())


def offer(value: object, scratch: str) -> Offer:
    """The offer stands until the folder `scratch` is removed."""
    with writing(scratch):
        path = Path(tempfile.mkdtemp(prefix="value-", dir=scratch), "value")
        path.touch()
    threading.Thread(target=_answer, args=(value, path), daemon=True).start()
    return Offer(path, os.getpid())


def _answer(value: object, path: Path) -> None:
    while path.exists():
        time.sleep(_PAUSE)
    asked = path.with_suffix(".asked")
    with contextlib.suppress(FileNotFoundError):  # the build is over
        asked.rename(path.with_suffix(_write(value, asked)))


def _write(value: object, path: Path) -> str:
    """Returns the suffix that says how it went."""
    try:
        with path.open("r+b") as file:
            ship.dump(value, file)
    except OSError as error:
        return ".full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else ".failed"
    except Exception:
        return ".failed"
    return ".sent"
