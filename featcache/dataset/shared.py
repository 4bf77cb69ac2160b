"""Arrays that reach a spawned process as shared memory, as they reach a forked one."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
import weakref
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SMALL = 1 << 16  # bytes


class HandedFile(Protocol):
    """What `multiprocessing.reduction.DupFd` makes: an open file on its way to another process."""

    def detach(self) -> int: ...


def spawning() -> bool:
    """Whether this thread is pickling the arguments of a new process, such as a loader worker."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


class Shared:
    """Pickled for a new process, it unpickles as its array, mapped from a file that has no name to leave behind."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        array = self._array
        if array.nbytes < _SMALL or os.name == "nt":
            return np.asarray, (array,)
        from multiprocessing.reduction import DupFd

        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return _mapped, (DupFd(self._file.fileno()), array.dtype, array.shape)


def _mapped(handed: HandedFile, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    with open(handed.detach(), "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype).reshape(shape)
