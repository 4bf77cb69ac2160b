"""The memory of batches, and their way from a worker to the trainer.

Fresh pages cost about as much as decoding into them, so a batch's large arrays lie in one slab, which is used again
once the last tensor in it is gone. A worker's slabs are files in /dev/shm that the trainer maps once; small tensors
go through the pipe, and so does a batch for which there is no slab.
"""

from __future__ import annotations

import io
import math
import mmap
import os
import pickle
import shutil
import tempfile
import threading
import uuid
import warnings
import weakref
from multiprocessing import reduction
from typing import Any, Callable

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.units import show_size

SHM = "/dev/shm"
_SMALL = 32 << 10  # Below this, a copy costs less than it would to tie a whole slab to, say, a list of labels.
_ALIGN = 64  # A slab's first byte says whether it is in use; its arrays start here.
_RESERVE = 8 << 20  # Semaphores and NCCL need /dev/shm too.
_SPARE = 8  # How many batches of one worker the trainer can hold before the next ones take the slow way.

Bytes = NDArray[np.uint8]


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def _lend(slab: Bytes) -> Bytes:
    """The slab as an array whose end, after that of all its views and tensors, marks the slab as free."""
    lent = np.frombuffer(slab.data, np.uint8)
    weakref.finalize(lent, _release, slab, os.getpid()).atexit = False
    return lent


def _release(slab: Bytes, owner: int) -> None:
    if os.getpid() == owner:  # A forked process may drop its copy of a batch that the trainer still holds.
        slab[0] = 0


class Pool:
    """The slabs of one process that makes batches. While `make` runs, `empty` takes arrays from one of them."""

    def __init__(self, limit: int = _SPARE) -> None:
        self.limit = limit
        self.slabs: list[Bytes] = []
        self.slot = 0
        self.slab: Bytes | None = None
        self.used = self.largest = _ALIGN
        self.lock = threading.Lock()  # Two threads may be in passes over one loader.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.Lock())

    def make(self, read: Callable[[], Any]) -> Any:
        with self.lock:
            self._begin()
            try:
                return self._send(read())
            finally:
                self.slab = None

    def _send(self, batch: Any) -> Any:
        return batch

    def _create(self, size: int) -> Bytes | None:
        slab = np.empty(size + _ALIGN, np.uint8)
        return slab[-slab.ctypes.data % _ALIGN :][:size]

    def _take(self, slab: Bytes) -> Bytes:
        slab[0] = 1
        return _lend(slab)

    def _begin(self) -> None:
        self.slab, self.used = None, _ALIGN
        if self.largest == _ALIGN:
            return
        self.slot = next((slot for slot, slab in enumerate(self.slabs) if not slab[0]), len(self.slabs))
        if self.slot == len(self.slabs) or len(self.slabs[self.slot]) < self.largest:
            # The margin spares ragged batches a new slab at every record size.
            slab = self._create(self.largest + self.largest // 8) if self.slot < self.limit else None
            if slab is None:
                return
            self.slabs[self.slot : self.slot + 1] = [slab]
        self.slab = self._take(self.slabs[self.slot])

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size >= _SMALL:
            start, self.used = self.used, self.used + _aligned(size)
            self.largest = max(self.largest, self.used)
            if self.slab is not None and self.used <= len(self.slab):
                return np.ndarray(shape, dtype, self.slab, start)
        return np.empty(shape, dtype)


class Outbox(Pool):
    """A worker's pool. Its slabs are taken when a batch is sent, and freed by the trainer."""

    def __init__(self, inbox: str, prefetch: int) -> None:
        super().__init__(prefetch + _SPARE)
        self.inbox = inbox
        self.unsent: dict[int, Any] = {}  # the files of the slabs that the trainer has not mapped yet
        self.full = False

    def _create(self, size: int) -> Bytes | None:
        try:
            if shutil.disk_usage(SHM).free >= size + _RESERVE:
                file = tempfile.TemporaryFile(dir=SHM)  # noqa: SIM115
                # Claiming the pages now turns a full /dev/shm into an error here, not a bus error at a later write.
                os.posix_fallocate(file.fileno(), 0, size)
                slab = _map(file.fileno())
                self.unsent[self.slot] = file
                return slab
        except OSError:
            pass
        self.full = True
        return None

    def _take(self, slab: Bytes) -> Bytes:
        return slab

    def _offset(self, array: NDArray[Any]) -> int | None:
        offset = -1 if self.slab is None else array.ctypes.data - self.slab.ctypes.data
        return offset if self.slab is not None and 0 <= offset < len(self.slab) and array.flags.c_contiguous else None

    def _send(self, batch: Any) -> _Parcel:
        """Something that unpickles, in the trainer, as the batch."""
        packer = _Packer()
        packer.dump(batch)
        arrays = packer.arrays
        outside = sum(_aligned(a.nbytes) for a in arrays if a.nbytes >= _SMALL and self._offset(a) is None)
        if outside and (self.slab is None or self.used + outside > len(self.slab)):
            # The first batch, or the largest yet. Its arrays move, so the slab that holds some must not be reused.
            arrays = [array if self._offset(array) is None else array.copy() for array in arrays]
            self.largest = max(self.largest, _ALIGN + sum(_aligned(a.nbytes) for a in arrays if a.nbytes >= _SMALL))
            self._begin()
        places: list[Any] = []
        for array in arrays:
            if array.nbytes >= _SMALL and self.slab is not None and self._offset(array) is None:
                array, source = self.empty(array.shape, array.dtype), array
                array[...] = source
            offset = self._offset(array)
            places.append((bytearray(array.tobytes()) if offset is None else offset, array.shape, array.dtype.str))
        slot = handle = None
        if self.slab is not None and any(isinstance(place[0], int) for place in places):
            self.slab[0], slot = 1, (os.getpid(), self.slot)
            if self.slot in self.unsent:
                with self.unsent.pop(self.slot) as file:
                    handle = reduction.DupFd(file.fileno())
        return _Parcel(self.inbox, packer.file.getvalue(), places, slot, handle, self.largest, self.full)


def _map(descriptor: int) -> Bytes:
    return np.frombuffer(mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)), np.uint8)


class _Packer(pickle.Pickler):
    """Pickles a batch of any structure, and sets its tensors aside as arrays."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.arrays: list[NDArray[Any]] = []
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return None
        brain = value.dtype == torch.bfloat16
        try:
            self.arrays.append((value.view(torch.int16) if brain else value).numpy())
        except (TypeError, RuntimeError):  # sparse, quantised, on a GPU or with a gradient: torch's own pickling
            return None
        return len(self.arrays) - 1, brain


class _Unpacker(pickle.Unpickler):
    def __init__(self, tree: bytes, places: list[Any], slab: Bytes | None) -> None:
        self.places, self.slab = places, slab
        super().__init__(io.BytesIO(tree))

    def persistent_load(self, reference: Any) -> torch.Tensor:
        number, brain = reference
        data, shape, dtype = self.places[number]
        buffer, offset = (self.slab, data) if isinstance(data, int) else (data, 0)
        tensor = torch.from_numpy(np.ndarray(shape, dtype, buffer, offset))
        return tensor.view(torch.bfloat16) if brain else tensor


class _Parcel:
    def __init__(self, *contents: Any) -> None:
        self.contents = contents

    def __reduce__(self) -> Any:
        # Unpacking while unpickling gives the DataLoader's pin_memory thread a plain batch.
        return _receive, self.contents


_INBOXES: weakref.WeakValueDictionary[str, Inbox] = weakref.WeakValueDictionary()


class Inbox:
    """The trainer's side of one set of workers: their slabs, mapped for as long as this object lives."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self.name = uuid.uuid4().hex
        self.slabs: dict[tuple[int, int], Bytes] = {}
        self.batches = workers * (prefetch + 1) + 1
        self.room = shutil.disk_usage(SHM)
        self.warned = False
        _INBOXES[self.name] = self

    def check(self, size: int, full: bool) -> None:
        """Warn, once, if the batches in flight do not fit. The first batch's size is known before any has failed."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        own = self.batches * (size + size // 8) + _RESERVE
        needed = own * (int(ranks) if ranks.isdigit() else 1)
        if size > _ALIGN and not self.warned and (full or own > self.room.free or needed > self.room.total):
            self.warned = True
            warnings.warn(
                f"{SHM} is too small for this loader: {self.batches} batches of {show_size(size)} in flight for each "
                f"rank need {show_size(needed)}, and it has {show_size(self.room.free)} free of "
                f"{show_size(self.room.total)}. Batches that do not fit go through a pipe, which is much slower. "
                f"Enlarge it (docker run --shm-size={-(-needed // 2**20)}m or --ipc=host; on Kubernetes, mount an "
                "emptyDir with medium: Memory there), or lower num_workers, prefetch_factor or the batch size.",
                stacklevel=1,
            )


def _receive(name: str, tree: bytes, places: list[Any], slot: Any, handle: Any, size: int, full: bool) -> Any:
    inbox = _INBOXES.get(name)
    if inbox is None:  # The loader is gone, and its pin_memory thread is emptying the queue.
        return None
    if handle is not None:
        with open(handle.detach(), "rb") as file:
            inbox.slabs[slot] = _map(file.fileno())
    lent = None if slot is None else _lend(inbox.slabs[slot])
    inbox.check(size, full)
    return _Unpacker(tree, places, lent).load()
