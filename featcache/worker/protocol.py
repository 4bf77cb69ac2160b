"""What the supervisor and a worker say to each other: messages through a channel, and a slot of shared memory."""

from __future__ import annotations

import ctypes
import enum
import mmap
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional, Union

from featcache.causes import Cause
from featcache.format.document import Texts
from featcache.format.receipt import UNKNOWN, Entry
from featcache.format.shard_writer import Features
from featcache.job.blocks import Tags
from featcache.ledger.spans import Ints
from featcache.storage import Store

Bounds = list[int]  # a set of positions, as its sorted bounds: start, end, start, end...
STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0)  # on which a worker writes its Python stack,
STACK_FILE = "stack"  # into this file of its scratch folder
REPORTED = 300  # failures that a worker tells of at once; all are in its receipts
MAX_ROWS = 32_768  # of a shard. It bounds a worker's keys in memory, and the index that a reader checks on first use.
WHOLE = 1 << 30  # an input's length in the units of a `Part`
_NO_END = 1 << 62
NO_QUOTA = 1 << 62


class Writing(NamedTuple):
    """Where and how a worker commits."""

    store: Store
    run: str  # begins the id of each of its shards
    context: str
    codec: str
    shard_size: int
    is_timed: bool = False  # whether the slot is to say where the time goes, for a forecast
    journals: Sequence[tuple[str, int]] = ()  # of dead workers, as in `Saved`. With any, it only commits those.
    spare_failures: Optional[int] = None  # under --limit, those that count towards no quota


class ListOnly:
    """In place of `Writing`: the worker lists its inputs, and computes nothing."""


class Probing(NamedTuple):
    """In place of `Writing`: the worker sends back some samples, and commits nothing."""

    keys: Optional[frozenset[str]]  # of those; None for all that it computes


class Seeding(NamedTuple):
    seed: Optional[int]  # --seed
    states: dict[str, bytes]  # of the global generators that the caller has seeded
    first_stream: int  # the workers count on from it; 0 only where a plain loop would begin
    has_generators: bool  # whether the job reaches any that are objects
    uses_torch: bool


class WorkerConfig(NamedTuple):
    """What holds for all of a worker's tasks."""

    purpose: Union[Writing, ListOnly, Probing]
    producers: dict[Optional[str], str]  # each one's id, in the order that all numbers of producers refer to
    seeding: Seeding
    first_number: int  # of this node's workers, among those of the ranks that share its machine
    storage_options: dict[str, Any]
    urls: list[str]  # one of each protocol that those options are for


class Checkpoint(NamedTuple):
    """How far an input was listed before, as in an `Entry`."""

    listed: int = 0
    closed: bool = False
    listing: Optional[int] = None  # None where the tags are to be replaced, whatever they are
    pairing: int = UNKNOWN


class Part(NamedTuple):
    """A stretch of an input's samples, in WHOLEths of them, so that it can be named before they are counted."""

    start: int
    end: int

    def positions(self, count: int) -> tuple[int, int]:
        """The first and the end. The last part has no end, so parts cover an input even if its count is wrong."""
        end = _NO_END if self.end == WHOLE else -(-count * self.end // WHOLE)
        return -(-count * self.start // WHOLE), end


ALL = Part(0, WHOLE)


class Work(NamedTuple):
    """One input, or a part of one."""

    place: int
    name: str
    value: Any
    fetch: bool
    revision: int
    origin: int
    size: int
    change_token: int
    checkpoint: Checkpoint = Checkpoint()
    retags: int = 0  # as in an `Entry`. Above 0, the tags are written apart from the features.
    may_retag: bool = False  # whether other tags on the same samples leave the features standing
    held: Optional[list[Bounds]] = None  # for each producer, the positions that it has
    chosen: Optional[Bounds] = None  # by the job's `select`,
    chosen_from: Optional[int] = None  # out of the listing with this digest
    part: Part = ALL
    counted: int = UNKNOWN  # the input's samples, if a worker has counted them in this run
    cursor: int = 0  # the positions before it were dealt with in this run
    restarts: int = 0  # in this run
    singly: bool = False  # a batch with one of its samples killed a worker
    suspects: frozenset[int] = frozenset()  # positions that killed a worker once
    killers: Mapping[int, str] = {}  # those that did so again, each with the cause that it is to fail with
    quota: int = NO_QUOTA  # under --limit, it pauses when its task has given so many samples

    @property
    def is_suspect(self) -> bool:
        """Whether something that is still to do has killed a worker once."""
        return any(not 0 <= position < self.cursor for position in self.suspects)

    @property
    def known_count(self) -> int:
        """The number of positions that parts divide, or UNKNOWN. With a selection, they end at its last sample."""
        if self.chosen is not None:
            return self.chosen[-1] if self.chosen else 0
        return self.checkpoint.listed if self.counted == UNKNOWN and self.checkpoint.closed else self.counted

    def cut(self, starts: Sequence[int]) -> list[Work]:
        """Its parts, of which all but the first begin at `starts`. Its count must be known."""
        # A part that lists otherwise than this run's first must show as unsteady, and not begin a revision alone.
        rest = self._replace(checkpoint=Checkpoint(), cursor=0) if self.cursor else self
        works: list[Work] = []
        for part in map(Part, [self.part.start, *starts], [*starts, self.part.end]):
            first, end = part.positions(self.known_count)
            suspects = frozenset(position for position in self.suspects if first <= position < end)
            works.append((rest if works else self)._replace(part=part, suspects=suspects))
        return works

    def restarted(self) -> Work:
        """For a listing that differs from the checkpoint's: the next revision, with nothing done."""
        emptied = self._replace(checkpoint=Checkpoint(), retags=0, held=None, cursor=0)
        return emptied._replace(revision=self.revision + 1, restarts=self.restarts + 1)

    def retagged(self) -> Work:
        """For the same samples with other tags."""
        return self._replace(retags=self.retags + 1, checkpoint=self.checkpoint._replace(listing=None), cursor=0)

    def advanced(self, entry: Entry) -> Work:
        """What is left once it is committed up to `entry`."""
        work = self if entry.revision == self.revision else self.restarted()
        checkpoint = work.checkpoint if entry.retags == work.retags else work.checkpoint._replace(listing=None)
        if entry.listed > checkpoint.listed:
            checkpoint = Checkpoint(entry.listed, False, entry.listing, entry.pairing)
        return work._replace(cursor=entry.listed, checkpoint=checkpoint, retags=entry.retags)


class Greeting(NamedTuple):
    """A worker's first message."""

    config: WorkerConfig
    number: int  # the lowest that no living worker has
    serial: int  # how many have been started before it
    max_samples: int  # after which it retires by itself
    scratch: str


class Task(NamedTuple):
    works: list[Work]

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain tuples, for which cloudpickle calls no Python code."""
        return _task_of, (list(map(tuple, self.works)),)


def _task_of(rows: list[tuple[Any, ...]]) -> Task:
    return Task(list(map(Work._make, rows)))


class Recall(NamedTuple):
    """Give back inputs that are not begun, or else cut the present one. Where neither pays, there is no answer."""

    share: float  # of what is left
    parts: int  # the most to cut off
    delay: float = 0.0  # seconds until a taker could begin
    is_for_others: bool = False  # whether the takers are other nodes, and not this supervisor's workers


class CountNow(NamedTuple):
    """Count the present input's samples, for the progress line, if that is cheap and harmless."""

    is_alone: bool  # then the job may rely on seeing each input once, in order, as in a plain loop


class CommitNow:
    """Commit what is computed so far, so that a killed node loses little."""


class Stop:
    """Commit, and exit."""


class Idle:
    """Set up, or done with the last task."""


class Committed(NamedTuple):
    finished: int  # units, from the oldest on
    reached: Optional[Entry] = None  # how far the next one is committed


class GaveBack(NamedTuple):
    units: int  # the last of its task
    is_for_others: bool


class Counted(NamedTuple):
    unit: int  # as in a `Slot`
    samples: int


class Cut(NamedTuple):
    """The worker keeps of its present unit only what lies before the first of `starts`."""

    unit: int
    samples: int
    starts: list[int]
    is_for_others: bool


class Unrepeatable:
    """To list an input a second time in one process gave other samples."""


class Leaving:
    """The exit that follows is on purpose."""


class Failed(NamedTuple):
    input: str
    key: Optional[str]  # None where the input itself failed
    cause: Cause


class Drew(NamedTuple):
    """The job has drawn from a seeded generator."""

    name: str
    start: bytes  # a digest of the state that it had


class DrewOnce(NamedTuple):
    """The job has drawn from a seeded global generator for a worker's first task, and not for its second."""

    name: str


class SetupFailed(NamedTuple):
    cause: Cause


class Fatal(NamedTuple):
    """A fault that is not one sample's, and so ends the build."""

    error: BaseException


class TablePart(NamedTuple):
    """Some rows of the table that a job's `select` receives."""

    places: Ints
    positions: Ints
    keys: Texts
    tag_types: dict[str, str]
    tags: dict[str, Any]


class Listings(NamedTuple):
    """What a worker that only lists has found in one task."""

    parts: list[TablePart]
    digests: dict[int, int]  # by the input's place


class Probed(NamedTuple):
    """One sample that a probing worker has computed or skipped."""

    position: int
    key: str
    tags: Tags
    features: Optional[dict[int, Features]]  # by producer; None if it was skipped
    draws: str  # a digest of the random state that it left behind; empty if it drew nothing


class ProbedInput(NamedTuple):
    unit: int  # how many the worker had begun before it
    samples: list[Probed]
    keys: Optional[list[str]]  # of all samples that it computed; None where it stopped before the input's end
    pairing: Optional[int]  # of all that it listed, likewise
    failure: Optional[Cause]


class Yielded(NamedTuple):
    """What one input has given under --limit."""

    place: int
    samples: int
    failed: int
    is_last: bool  # the quota is spent


Returned = Union[Listings, ProbedInput, Yielded]  # for whoever runs the supervisor
ToWorker = Union[Greeting, Task, Recall, CountNow, CommitNow, Stop]
Sharing = Union[GaveBack, Counted, Cut, Unrepeatable]
FromWorker = Union[Idle, Committed, Sharing, Leaving, Failed, Drew, DrewOnce, SetupFailed, Fatal, Returned]


class Stage(enum.IntEnum):
    STARTING = 0
    SETUP = 1
    IDLE = 2
    FETCH = 3
    LIST = 4
    COMPUTE = 5
    BATCH = 6
    WRITE = 7


class Order(enum.IntEnum):
    GO = 0
    HOLD = 1  # wait between samples
    RETIRE = 2
    STOP = 3  # after this sample, wherever that is


# These are set for every sample, and an enum's attributes are slow to get.
LIST, COMPUTE, WRITE = Stage.LIST, Stage.COMPUTE, Stage.WRITE


class Slot(ctypes.Structure):
    """A few integers in shared memory. It costs a worker almost nothing to keep, and outlives its crash."""

    stage: int
    step: int  # counts the calls into the job, so that the supervisor can time one
    unit: int  # how many it had begun before the present one
    position: int
    earlier: int  # its attempts before the present unit
    computed: int
    skipped: int
    failed: int
    committing: int
    commit_size: int  # bytes
    commit_id: bytes  # of its first shard, or its receipt
    traffic: int  # bytes over its connections, while it uploads or fetches; 0 where that cannot be told
    unsaved: int  # whether its journal lacks some of what it has not committed
    warm_up_ns: int  # until its first sample
    per_input_ns: int  # what each input costs once: its first sample, and listing what is not computed
    per_sample_ns: int  # all other samples
    # The supervisor writes these.
    order: int
    careful: int  # keep the journal, whatever it costs
    batch_limit: int  # on the samples of a batch; 0 for none

    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in (
                *("stage", "step", "unit", "position", "earlier", "computed", "skipped", "failed"),
                *("committing", "commit_size", "traffic", "unsaved"),
                *("warm_up_ns", "per_input_ns", "per_sample_ns", "order", "careful", "batch_limit"),
            )
        ),
        ("commit_id", ctypes.c_char * 64),
    )

    @classmethod
    def open(cls, path: str, *, create: bool = False) -> Slot:
        with open(path, "w+b" if create else "r+b") as file:
            if create:
                file.write(bytes(ctypes.sizeof(cls)))
                file.flush()
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    @property
    def attempts(self) -> int:
        return self.computed + self.skipped + self.failed
