"""The memory of batches, and their way from a worker to the trainer.

Fresh pages cost about as much as decoding into them, so a batch's large arrays lie in one slab, which is used again
once the last tensor in it is gone, unless the trainer forked while it held one. A worker's slabs are files in /dev/shm
that the trainer maps once; small tensors go through the pipe, and so does a batch for which there is no slab.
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
from dataclasses import dataclass
from multiprocessing import reduction
from typing import IO, Any, Callable, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from featcache.dataset.shared import HandedFile
from featcache.units import show_size

SHM = "/dev/shm"
_SMALL = 32 << 10  # Below this, a copy costs less than it would to tie a whole slab to, say, a list of labels.
_ALIGN = 64  # A slab's first byte says whether it is in use; its arrays start here.
_RESERVE = 8 << 20  # Semaphores and NCCL need /dev/shm too.
_SPARE = 8  # How many batches of one worker the trainer can hold before the next ones take the slow way.
_FREE, _IN_USE, _RETIRED = 0, 1, 2

Bytes = NDArray[np.uint8]


class _SlabId(NamedTuple):
    """Names one slab among those of all workers."""

    pid: int
    number: int


class _Packed(NamedTuple):
    """An array on its way to the trainer."""

    data: int | bytearray  # its offset in the batch's slab, or else its bytes
    shape: tuple[int, ...]
    dtype: str


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def _room_for(arrays: list[NDArray[Any]]) -> int:
    """The bytes of a slab that these would take."""
    return sum(_aligned(array.nbytes) for array in arrays if array.nbytes >= _SMALL)


class _Forks:
    """A forked process shares a worker's slabs, and may read the batches that it inherited at any later time."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


if hasattr(os, "register_at_fork"):
    # Both before and after, for the batches that another thread takes or drops in between.
    os.register_at_fork(before=_Forks.note, after_in_parent=_Forks.note)


def _lend(slab: Bytes) -> Bytes:
    """The slab as an array whose end, after that of all its views and tensors, gives the slab back."""
    lent = np.frombuffer(slab.data, np.uint8)
    weakref.finalize(lent, _release, slab, os.getpid(), _Forks.count).atexit = False
    return lent


def _release(slab: Bytes, owner: int, forks: int) -> None:
    if os.getpid() == owner:  # A forked process may drop its copy of a batch that the trainer still holds.
        slab[0] = _FREE if forks == _Forks.count else _RETIRED


class Slabs:
    """The slabs of one process that makes batches. While `make` runs, `empty` takes arrays from one of them."""

    def __init__(self, limit: int = _SPARE) -> None:
        self.limit = limit
        self.slabs: list[Bytes] = []
        self.slot = 0
        self.slab: Bytes | None = None
        self.used = _ALIGN  # bytes, by the batch that is being made
        self.largest = _ALIGN  # bytes, by any batch so far
        self.lock = threading.Lock()  # Two threads may be in passes over one loader.

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, lock=threading.Lock())

    def make(self, read: Callable[[], object]) -> object:
        with self.lock:
            self._begin()
            try:
                return self._send(read())
            finally:
                self.slab = None

    def _send(self, batch: object) -> object:
        return batch

    def _create(self, size: int) -> Bytes | None:
        slab = np.empty(size + _ALIGN, np.uint8)
        return slab[-slab.ctypes.data % _ALIGN :][:size]

    def _take(self, slab: Bytes) -> Bytes:
        slab[0] = _IN_USE
        return _lend(slab)

    def _begin(self) -> None:
        """Take a free slab that would hold the largest batch so far, if there is one or one can be made."""
        self.slab = None
        self.used = _ALIGN
        if self.largest == _ALIGN:
            return
        states = [int(slab[0]) for slab in self.slabs]
        state = _FREE if _FREE in states else _RETIRED
        self.slot = states.index(state) if state in states else len(states)
        if state != _FREE or len(self.slabs[self.slot]) < self.largest:
            # The margin spares ragged batches a new slab at every record size.
            slab = self._create(self.largest + self.largest // 8) if self.slot < self.limit else None
            if slab is None:
                return
            self.slabs[self.slot : self.slot + 1] = [slab]  # in place of a small or retired one, or at the end
        self.slab = self._take(self.slabs[self.slot])

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size >= _SMALL:
            start = self.used
            self.used += _aligned(size)
            self.largest = max(self.largest, self.used)
            if self.slab is not None and self.used <= len(self.slab):
                return np.ndarray(shape, dtype, self.slab, start)
        return np.empty(shape, dtype)


class SlabSender(Slabs):
    """A worker's slabs, which are taken when a batch is sent, and freed by the trainer."""

    def __init__(self, receiver: str, prefetch: int) -> None:
        super().__init__(prefetch + _SPARE)
        self.receiver = receiver
        self.unsent: dict[int, IO[bytes]] = {}  # the files of the slabs that the trainer has not mapped yet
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
        """Where an array begins in the batch's slab, if it lies there in one piece."""
        if self.slab is None or not array.flags.c_contiguous:
            return None
        offset = array.ctypes.data - self.slab.ctypes.data
        return offset if 0 <= offset < len(self.slab) else None

    def _send(self, batch: object) -> _Parcel:
        """Something that unpickles, in the trainer, as the batch."""
        packer = _Packer()
        packer.dump(batch)
        arrays = [self._pack(array) for array in self._make_room(packer.arrays)]
        parcel = _Parcel(self.receiver, packer.file.getvalue(), arrays, self.largest, self.full)
        if self.slab is not None and any(isinstance(array.data, int) for array in arrays):
            self.slab[0] = _IN_USE
            parcel.slot = _SlabId(os.getpid(), self.slot)
            if self.slot in self.unsent:
                with self.unsent.pop(self.slot) as file:
                    parcel.file = reduction.DupFd(file.fileno())
        return parcel

    def _make_room(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Change to a slab that holds all these arrays, where the present one does not."""
        outside = _room_for([array for array in arrays if array.nbytes >= _SMALL and self._offset(array) is None])
        if not outside or (self.slab is not None and self.used + outside <= len(self.slab)):
            return arrays
        # The first batch, or the largest yet. Its arrays move, so the slab that holds some must not be reused.
        arrays = [array if self._offset(array) is None else array.copy() for array in arrays]
        self.largest = max(self.largest, _ALIGN + _room_for(arrays))
        self._begin()
        return arrays

    def _pack(self, array: NDArray[Any]) -> _Packed:
        offset = self._offset(array)
        if offset is None and array.nbytes >= _SMALL and self.slab is not None:
            moved = self.empty(array.shape, array.dtype)
            moved[...] = array
            offset = self._offset(moved)
        return _Packed(bytearray(array.tobytes()) if offset is None else offset, array.shape, array.dtype.str)


def _map(descriptor: int) -> Bytes:
    return np.frombuffer(mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)), np.uint8)


class _Packer(pickle.Pickler):
    """Pickles a batch of any structure, and sets its tensors aside as arrays."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.arrays: list[NDArray[Any]] = []
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: object) -> tuple[int, bool] | None:
        if type(value) is not torch.Tensor:
            return None
        is_bfloat16 = value.dtype == torch.bfloat16
        try:
            self.arrays.append((value.view(torch.int16) if is_bfloat16 else value).numpy())
        except (TypeError, RuntimeError):  # sparse, quantised, on a GPU or with a gradient: torch's own pickling
            return None
        return len(self.arrays) - 1, is_bfloat16


class _Unpacker(pickle.Unpickler):
    def __init__(self, tree: bytes, arrays: list[_Packed], slab: Bytes | None) -> None:
        self.arrays = arrays
        self.slab = slab
        super().__init__(io.BytesIO(tree))

    def persistent_load(self, reference: tuple[int, bool]) -> torch.Tensor:
        number, is_bfloat16 = reference
        data, shape, dtype = self.arrays[number]
        array = np.ndarray(shape, dtype, self.slab, data) if isinstance(data, int) else np.ndarray(shape, dtype, data)
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


@dataclass
class _Parcel:
    """A batch as it goes through a worker's pipe."""

    receiver: str
    tree: bytes  # the pickled batch, without its tensors
    arrays: list[_Packed]
    size: int  # of the worker's largest batch
    full: bool  # whether the worker has found /dev/shm full
    slot: _SlabId | None = None  # the slab, if any array lies in one
    file: HandedFile | None = None  # that slab's file, the first time that it is sent

    def __reduce__(self) -> tuple[object, ...]:
        # Unpacking while unpickling gives the DataLoader's pin_memory thread a plain batch.
        return _receive, (vars(self),)


_RECEIVERS: weakref.WeakValueDictionary[str, SlabReceiver] = weakref.WeakValueDictionary()


class SlabReceiver:
    """The trainer's side of one set of workers: their slabs, mapped for as long as this object lives."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self.name = uuid.uuid4().hex
        self.slabs: dict[_SlabId, Bytes] = {}
        self.batches = workers * (prefetch + 1) + 1
        self.room = shutil.disk_usage(SHM)
        self.warned = False
        _RECEIVERS[self.name] = self

    def check(self, size: int, full: bool) -> None:
        """Warn, once, if the batches in flight do not fit. The first batch's size is known before any has failed."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        own = self.batches * (size + size // 8) + _RESERVE
        needed = own * (int(ranks) if ranks.isdigit() else 1)
        too_small = full or own > self.room.free or needed > self.room.total
        if too_small and size > _ALIGN and not self.warned:
            self.warned = True
            warnings.warn(
                f"{SHM} is too small for this loader: {self.batches} batches of {show_size(size)} in flight for each "
                f"rank need {show_size(needed)}, and it has {show_size(self.room.free)} free of "
                f"{show_size(self.room.total)}. Batches that do not fit go through a pipe, which is much slower. "
                f"Enlarge it (docker run --shm-size={-(-needed // 2**20)}m or --ipc=host; on Kubernetes, mount an "
                "emptyDir with medium: Memory there), or lower num_workers, prefetch_factor or the batch size.",
                stacklevel=1,
            )


def _receive(fields: dict[str, Any]) -> object:
    parcel = _Parcel(**fields)
    receiver = _RECEIVERS.get(parcel.receiver)
    if receiver is None:  # The loader is gone, and its pin_memory thread is emptying the queue.
        return None
    lent = None
    if parcel.slot is not None:
        if parcel.file is not None:
            with open(parcel.file.detach(), "rb") as file:
                receiver.slabs[parcel.slot] = _map(file.fileno())
        lent = _lend(receiver.slabs[parcel.slot])
    receiver.check(parcel.size, parcel.full)
    return _Unpacker(parcel.tree, parcel.arrays, lent).load()
