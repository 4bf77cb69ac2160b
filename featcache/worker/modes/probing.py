"""A probing worker's results go back to the supervisor, and nothing is committed."""

from __future__ import annotations

import os
import random
import time
import zlib
from collections.abc import Sequence

from featcache.causes import Cause
from featcache.format.document import utf8
from featcache.format.encoding.columns import Columns
from featcache.format.shard_writer import Features, copied
from featcache.job.generators import global_generators, state_of
from featcache.worker.listing import Enough, ListedSample, public_tags
from featcache.worker.mode import Surroundings
from featcache.worker.protocol import Committed, Probed, ProbedInput, Probing, Work

_PATIENCE = 15.0  # seconds for the samples of one generator, after which those so far must do


class Returner:
    def __init__(self, around: Surroundings, probing: Probing) -> None:
        self._channel = around.channel
        self._is_generator = not around.stages.lists_cheaply
        self._wanted = probing.keys
        self._dice = _Dice()
        self._unit = 0
        self._samples: list[Probed] = []
        self._keys: list[str] = []
        self._failure: Cause | None = None
        self._first_at = 0.0

    def add(self, work: Work, sample: ListedSample, producers: tuple[int, ...], features: Sequence[Features]) -> None:
        if not self._keys:
            self._first_at = time.monotonic()
        self._keys.append(sample.key)
        if self._wanted is None or utf8(sample.key).decode() in self._wanted:
            self._keep(sample, dict(zip(producers, map(copied, features))))
        if self._is_generator and time.monotonic() > self._first_at + _PATIENCE:
            self._send(None, None)
            raise Enough

    def add_columns(self, work: Work, samples: Sequence[ListedSample], columns: Columns) -> None:
        for row, sample in enumerate(samples):
            self.add(work, sample, (0,), [columns.sample(row)])

    def add_tags(self, work: Work, sample: ListedSample) -> None:
        """They come with each sample."""

    def leave_out(self, work: Work, sample: ListedSample, producer: int, cause: Cause, *, failed: bool) -> None:
        if failed:
            self._failure = cause
        else:
            self._keep(sample, None)

    def _keep(self, sample: ListedSample, features: dict[int, Features] | None) -> None:
        self._samples.append(
            Probed(sample.position, sample.key, public_tags(sample.tags), features, self._dice.drawn())
        )

    def close(self, work: Work, last: ListedSample | None) -> None:
        self._send(self._keys, last.pairing if last else 0)

    def begin(self, work: Work) -> None:
        """A probe goes on from no earlier listing."""

    def fail(self, work: Work, cause: Cause) -> None:
        self._failure = cause
        self._send(None, None)

    def _send(self, keys: list[str] | None, pairing: int | None) -> None:
        self._channel.send(ProbedInput(self._unit, self._samples, keys, pairing, self._failure))
        self._channel.send(Committed(1))
        self._unit += 1
        self._samples = []
        self._keys = []
        self._failure = None

    def commit(self, *, wait: bool = False) -> None:
        """Each input is sent as it ends, so nothing waits."""

    def seal(self) -> None:
        """Likewise."""


class _Dice:
    """Sees whether the job draws random numbers. One that seeds itself leaves the same state behind every time."""

    def __init__(self) -> None:
        self._states = self._now()
        self._entropy = b""
        random._urandom = self._urandom  # type: ignore[attr-defined]  # where an unseeded default_rng() gets its seed

    def _urandom(self, size: int) -> bytes:
        self._entropy = os.urandom(size)
        return self._entropy

    def _now(self) -> dict[str, bytes]:
        return {name: state_of(generator) for name, generator in global_generators().items()}

    def drawn(self) -> str:
        before, self._states = self._states, self._now()
        moved = b"".join(state for name, state in self._states.items() if before.get(name, state) != state)
        moved, self._entropy = moved + self._entropy, b""
        return f"{zlib.crc32(moved):x}" if moved else ""
