"""What the supervisor and a worker say to each other."""

from __future__ import annotations

import mmap
import pickle
import threading
from typing import IO, Any, Callable, NamedTuple, Optional

from featcache.storage import Store


class Terms(NamedTuple):
    """What holds for all of a worker's tasks. Without a store, it lists its inputs and computes nothing."""

    store: Optional[Store]
    run: str  # begins the id of each of its shards
    producers: dict[Optional[str], str]  # each one's id, in the order that all numbers of producers refer to
    context: str
    codec: str
    shard_size: int
    storage_options: Optional[dict[str, Any]]
    urls: list[str]  # one of each protocol that those options are for


class Work(NamedTuple):
    """One input, or a stripe of one. Sets of positions are sorted bounds: start, end, start, end..."""

    place: int
    name: str
    value: Any
    fetch: bool
    stamp: tuple[int, int, int, int]  # an `Entry`'s revision, origin, size and mark
    checkpoint: tuple[int, int, int] = (0, 0, 0)  # and its listed, listing and closed, from an earlier run
    held: Optional[list[list[int]]] = None  # for each producer, the positions that it has
    chosen: Optional[list[int]] = None  # by the job's `select`,
    chosen_from: Optional[int] = None  # out of the listing with this digest
    stripe: tuple[int, int] = (0, 1)  # which, of how many
    cursor: int = 0  # the positions before it were dealt with in this run
    singly: bool = False  # a batch with one of its samples killed a worker
    blamed: Optional[dict[int, Optional[str]]] = None  # positions that killed a worker; with a cause, twice

    @property
    def is_suspect(self) -> bool:
        """Whether something that is still to do has killed a worker once."""
        return any(not cause and not 0 <= position < self.cursor for position, cause in (self.blamed or {}).items())

    def restarted(self) -> Work:
        """For a listing that differs from the checkpoint's: the next revision, with nothing done."""
        stamp = (self.stamp[0] + 1, *self.stamp[1:])
        return self._replace(stamp=stamp, checkpoint=(0, 0, 0), held=None, cursor=0)


# A slot is a few integers in shared memory. It costs a worker almost nothing to keep, and outlives its crash.
STAGE, STEP, UNIT, POSITION, COMPUTED, SKIPPED, FAILED, COMMITTING, WARM_UP, FIRSTS, OTHERS, ORDER = range(12)
STARTING, SETUP, IDLE, FETCH, LIST, COMPUTE, BATCH, WRITE = range(8)  # values of STAGE
# WARM_UP, FIRSTS and OTHERS are nanoseconds: until the worker's first sample, for what each input costs once (its first
# sample, and listing what is not computed), and for all other samples.
GO, HOLD, RETIRE = range(3)  # of ORDER, which the supervisor writes


def open_slot(path: str, *, create: bool = False) -> memoryview:
    with open(path, "w+b" if create else "r+b") as file:
        if create:
            file.write(bytes(8 * (ORDER + 1)))
            file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def attempts(slot: memoryview) -> int:
    """The samples that a worker has computed, skipped or failed."""
    return slot[COMPUTED] + slot[SKIPPED] + slot[FAILED]


class Channel:
    """One private pipe each way, so a killed process can leave no lock held and no other's message cut."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        self._reader, self._writer, self._dumps = reader, writer, dumps
        self._lock = threading.Lock()

    def send(self, *message: Any) -> None:
        """The other side's death is found by `receive`, so here it is no error."""
        data = self._dumps(message)
        with self._lock:
            try:
                self._writer.write(len(data).to_bytes(8, "little") + data)
                self._writer.flush()
            except (OSError, ValueError):
                pass

    def receive(self) -> tuple[Any, ...] | None:
        """None once the other side is gone."""
        try:
            size = int.from_bytes(self._reader.read(8), "little")
            data = self._reader.read(size)
        except (OSError, ValueError):
            return None
        return pickle.loads(data) if size and len(data) == size else None

    def close(self) -> None:
        with self._lock:
            for file in (self._writer, self._reader):
                try:  # noqa: SIM105
                    file.close()
                except OSError:
                    pass
