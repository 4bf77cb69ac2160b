"""A worker's random numbers: alike in every `setup`, apart after it, and with `--seed` a matter of each key alone."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from featcache.job import generators, sample_rng
from featcache.job.generators import Generator, global_generators, reseed, state_of
from featcache.worker.protocol import Drew, DrewOnce, Seeding, Slot, Stage

_WATCHING_PAUSE = 0.05  # seconds; to compare the generators' states costs as much as a small input


def _bytes_of(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


class Randomness:
    """The slot says which stage the job is in, so all that a sample costs here is to note its key."""

    def __init__(self, seeding: Seeding, slot: Slot, *, lists_cheaply: bool) -> None:
        self.input = ""  # the name of the present input, or the key of a block's present row,
        self.first_position = 0  # and the position of its first sample
        self.key = ""
        self.is_seeded = seeding.seed is not None
        self.listing_draws = False  # whether `samples` was seen to seed a global generator, or to draw from one
        self._next_watch = 0.0
        self._seeding = seeding
        self._slot = slot
        self._lists_cheaply = lists_cheaply
        self._given: tuple[int, np.random.Generator] | None = None  # by `fc.rng`, and at which step
        self._watched: list[tuple[Generator, bytes]] = []
        self._early_states: list[dict[str, bytes]] = []  # of the seeded global ones, round the first two tasks
        sample_rng.provider = self._rng

    def before_setup(self) -> None:
        wanted = ["numpy", *["torch"] * self._seeding.uses_torch] if self.is_seeded else []
        for name in [*self._seeding.states, *wanted]:
            generators.global_generator(name)  # else the job's own import of it would come too late to be seeded
        for name, generator in global_generators().items():
            if name in self._seeding.states:
                generators.restore(generator, self._seeding.states[name])
            else:
                reseed(generator, self._seed_now() if self.is_seeded else os.urandom(16))

    def after_setup(self, imported: list[Generator], stream: int) -> None:
        """Stream 0 goes on as a plain loop would. `imported` has the generators that existed before `setup`."""
        for generator in global_generators().values() if stream else ():
            reseed(generator, _bytes_of(state_of(generator), stream))
        made = [found for found in generators.find_generators() if not any(found is known for known in imported)]
        for generator in imported:
            if generators.is_unseeded(generator):
                reseed(generator, os.urandom(16))
            elif self._seeding.has_generators:
                made.append(generator)
        # The seeded ones are left alone: something that the job makes on first use may rely on them.
        self._watched = [(generator, state_of(generator)) for generator in made]
        self._note_early_states()

    def _note_early_states(self) -> None:
        self._early_states.append({name: state_of(global_generators()[name]) for name in self._seeding.states})

    def drawn_once(self) -> list[DrewOnce]:
        """After each task. Such a draw may have made something on first use, which differs in every worker."""
        if len(self._early_states) > 2:
            return []
        self._note_early_states()
        if len(self._early_states) < 3:
            return []
        before, first, second = self._early_states
        return [DrewOnce(name) for name in before if before[name] != first[name] == second[name]]

    def newly_drawn(self) -> list[Drew]:
        drawn = [(generator, state) for generator, state in self._watched if state_of(generator) != state]
        self._watched = [pair for pair in self._watched if not any(pair[0] is generator for generator, _ in drawn)]
        return [Drew(_name_of(generator), _bytes_of(state)) for generator, state in drawn]

    @contextmanager
    def watching_listing(self, *, always: bool = False) -> Iterator[None]:
        """Around some steps of `samples`. With --seed, each step has numbers of its own, and may draw as it likes."""
        if self.is_seeded or not (always or time.monotonic() > self._next_watch):
            yield
            return
        before = {name: state_of(generator) for name, generator in global_generators().items()}
        yield
        self.listing_draws |= any(state_of(global_generators()[name]) != state for name, state in before.items())
        self._next_watch = time.monotonic() + _WATCHING_PAUSE

    def _seed_now(self) -> bytes:
        stage, position = self._slot.stage, self._slot.position - self.first_position
        if stage == Stage.LIST:
            name = f"{self.input}/{position}" if position else self.input
            return _bytes_of(self._seeding.seed or 0, name, *["listing"] * self._lists_cheaply)
        return _bytes_of(self._seeding.seed or 0, self.key if stage > Stage.LIST else None)

    def seed_globals(self) -> None:
        seed = self._seed_now()
        for name, generator in global_generators().items():
            reseed(generator, _bytes_of(seed, name))  # Python's and numpy's would else give the very same numbers

    def _rng(self) -> np.random.Generator:
        if self._given is None or self._given[0] != self._slot.step:
            self._given = self._slot.step, np.random.default_rng(int.from_bytes(self._seed_now(), "little"))
        return self._given[1]

    def draws_so_far(self) -> object:
        """It changes when the job draws numbers that should follow from a key."""
        states = [state_of(generator) for generator in global_generators().values()] if self.is_seeded else []
        return self._given, states


def _name_of(generator: Generator) -> str:
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is generator:
                return str(name)
    return f"a {type(generator).__name__}"
