"""Many elastic nodes in virtual time. Their claims, beats and ledgers are the real ones; their workers only sleep."""

import bisect
import contextlib
import dataclasses
import math
import random
import threading
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np

from featcache.builder.elastic import board, claimed, commons, coordinator, helping, lookout
from featcache.builder.elastic.coordinator import Coordinator, Ending
from featcache.builder.placement import Placement
from featcache.format import document, layout
from featcache.format.receipt import Entry, Receipt
from featcache.progress import Status
from featcache.storage import LocalStore
from tests.builder.elastic.virtual_time import Clock
from tests.ledger.simulated import Numbers, SimulatedNode

STEP = 1.0  # seconds for each input
LATENCY = 0.02
PAGE = 1000  # names in one listing of S3


class Bucket(LocalStore):
    """A folder that counts the requests which S3 would get. Claims take as long as there, and a page at a time."""

    def __init__(self, folder, clock, claims):
        super().__init__(str(folder))
        self.requests = Counter()
        self.is_cut_off = False
        self._clock = clock
        self._claims = claims  # the sorted names, which all nodes share

    def _request(self):
        self._clock.sleep(LATENCY)
        if self.is_cut_off:
            self._clock.Event().wait()

    def read(self, path, start=0, end=None):
        self.requests["reads"] += 1
        return super().read(path, start, end)

    def write(self, path, data):
        self.requests["writes"] += 1
        super().write(path, data)

    def mark(self, path):
        self.requests["writes"] += 1
        self._request()
        bisect.insort(self._claims, path.rpartition("/")[2])

    def unmark(self, paths):
        names = [path.rpartition("/")[2] for path in paths]
        self.requests["deletions"] += len(names)
        if names:
            self._request()
        for name in names:
            del self._claims[bisect.bisect_left(self._claims, name) : bisect.bisect_right(self._claims, name)]

    def names(self, folder, prefix=""):
        if not folder.startswith(layout.CLAIMS):
            names = super().names(folder, prefix)
            self.requests["listings"] += 1 + len(names) // PAGE
            return names
        names = []
        while len(names) % PAGE == 0:
            self.requests["listings"] += 1
            self._request()
            first = bisect.bisect_right(self._claims, names[-1]) if names else 0
            names += self._claims[first : first + PAGE]
            if first + PAGE >= len(self._claims):
                break
        return names


class Machine(NamedTuple):
    slowness: float = 1
    joins: float = 0  # seconds after the start
    dies: float = math.inf


class Sleeper:
    """In place of a supervisor with one worker, whose inputs have no samples."""

    members = ()

    def __init__(self, model, store, machine, clock, run):
        placement = Placement(0, 1, "a simulation", is_elastic=True)
        options = dataclasses.replace(model.node.options, workers=1)
        pool = mock.Mock(is_inline=False)
        self.node = dataclasses.replace(
            model.node, run=run, store=store, placement=placement, options=options, pool=pool
        )
        self.taken = []
        self.committed = 0  # of those
        self.ending = None
        self.ended_at = math.inf
        self.free = 1
        self.commit_seconds = 0
        self._outlook = model.outlook
        self._machine = machine
        self._clock = clock
        self._woken = clock.Event()
        self.wake = self._woken.set

    @property
    def has_remains(self):
        return len(self.taken) > self.committed

    def recall(self, share):
        """An input is one step."""

    def stop(self, error):
        raise error

    def abandon(self):
        self.taken = self.taken[: self.committed]

    def run(self):
        clock = self._clock
        clock.sleep(self._machine.joins)
        node = Coordinator(self.node, self._outlook, self.node.store)
        committed_at = clock.monotonic()
        while node.claimed.is_open:
            if clock.monotonic() > self._machine.dies:
                self.node.store.is_cut_off = True
                return
            self._woken.clear()
            units = node.claimed.take(1, is_new=False)
            if not units or clock.monotonic() > committed_at + self.commit_seconds:
                self._commit(node.claimed)
                committed_at = clock.monotonic()
            self.taken += units
            self.free = int(not units)
            node.watch(self, Status(len(self.taken), 0, 0, 0, 1, 0))
            if units:
                clock.sleep(STEP * self._machine.slowness)
            elif node.claimed.is_open and not len(node.claimed):
                self._woken.wait(STEP)
        self.ending = node.ending
        node.board.end(tells=node.ending is Ending.FINISH)
        self.ended_at = clock.monotonic()

    def _commit(self, source):
        if works := [source.work(place) for place in self.taken[self.committed :]]:
            entries = [Entry(work.revision, work.origin, work.size, work.change_token, 0, 0, 1, 0) for work in works]
            names = document.pack_texts([work.name for work in works])
            producers = [producer.id for producer in self._outlook.plan.producers]
            context = self._outlook.present.context
            Receipt(layout.new_id(self.node.run), producers, context, names, np.array(entries)).write(self.node.store)
        self.committed = len(self.taken)


def simulate(folder, machines, inputs, patience, seed=0):
    """The nodes, once those that survive have ended or `patience` seconds have passed."""
    model = SimulatedNode(Numbers(), folder, list(range(inputs)), 0, 1)
    clock = Clock()
    clock.RLock = threading.RLock
    rng = random.Random(seed)
    claims = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("os.fsync"))
        stack.enter_context(mock.patch("random.SystemRandom", lambda: rng))
        for module in (board, claimed, commons, coordinator, helping, lookout):
            for name in {"time", "threading"} & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, clock))
        nodes = [
            Sleeper(model, Bucket(folder, clock, claims), machine, clock, f"{rng.getrandbits(32):08x}")
            for machine in machines
        ]
        for node in nodes:
            clock.Thread(node.run).start()
        while clock.monotonic() < patience and not clock.errors:
            if all(node.ended_at < math.inf or node.node.store.is_cut_off for node in nodes):
                break
            clock.sleep(1)
    if clock.errors:
        raise clock.errors[0]
    return nodes
