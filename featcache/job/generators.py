"""Generators of random numbers: Python's, numpy's and torch's, both the global ones and those that are objects."""

from __future__ import annotations

import gc
import operator
import pickle
import random
import sys
from itertools import chain, compress, starmap
from typing import Any

import numpy as np

Generator = Any  # of any of the three libraries
_WORD = 0xFFFFFFFF
_TYPED_SEED = 1 << 48  # people and clocks give smaller ones than the system does
_told: dict[int, tuple[object, bool]] = {}  # the generators that came in a pickle, and whether each was unseeded


def is_generator(value: object) -> bool:
    """A library that is not imported has made none, and importing it would slow every build."""
    numpys, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    kinds = [random.Random, *(getattr(numpys, name, None) for name in ("Generator", "RandomState"))]
    return issubclass(type(value), tuple(filter(None, [*kinds, getattr(torch, "Generator", None)])))


def global_generators() -> dict[str, Generator]:
    found = {
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "numpy": getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None),
        "torch": getattr(sys.modules.get("torch"), "default_generator", None),
    }
    return {name: generator for name, generator in found.items() if generator is not None}


def global_name(generator: object) -> str | None:
    return next((name for name, known in global_generators().items() if known is generator), None)


def global_generator(name: str) -> Generator:
    __import__("numpy.random" if name == "numpy" else name)
    return global_generators()[name]


def is_unseeded(generator: Generator) -> bool:
    """Whether the system gave its seed. False where that cannot be told."""
    if id(generator) in _told:
        return _told[id(generator)][1]
    if isinstance(generator, random.Random):
        return isinstance(generator, random.SystemRandom) or _has_long_key(generator.getstate()[1])
    if isinstance(generator, (np.random.Generator, np.random.RandomState)):
        bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
        entropy = getattr(bits._seed_seq, "entropy", None)  # type: ignore[attr-defined]
        return isinstance(entropy, int) and entropy >> 96 > 0
    seed = generator.initial_seed()
    return bool(seed >= _TYPED_SEED and seed != type(generator)().initial_seed())


def _has_long_key(state: tuple[int, ...]) -> bool:
    """Python's generator keeps no seed, but until its first draw the seed can be read back from its state.

    The Mersenne Twister mixes a key into a fixed table twice, and repeats a short key. The system gives 624 words.
    """
    if state[0] != 0x80000000:
        return False

    def spread(word: int) -> int:
        return word ^ word >> 30

    table = [19650218]
    for at in range(1, 100):
        table.append((1812433253 * spread(table[-1]) + at) & _WORD)
    mixed_once = {at: ((state[at] + at) ^ spread(state[at - 1]) * 1566083941) & _WORD for at in range(3, 100)}
    key = [(mixed_once[at] - (table[at] ^ spread(mixed_once[at - 1]) * 1664525)) & _WORD for at in range(4, 100)]
    return len(set(key)) == len(key)


def unpickled(data: bytes, was_unseeded: bool) -> Generator:
    """Before numpy 2, a pickle loses the seed."""
    generator = pickle.loads(data)
    _told[id(generator)] = generator, was_unseeded
    return generator


def state_of(generator: Generator) -> bytes:
    if isinstance(generator, random.SystemRandom):
        return b""
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return bytes(generator.get_state().tolist())


def restore(generator: Generator, state: bytes) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


def reseed(generator: Generator, seed: bytes) -> None:
    """`seed` has 16 bytes."""
    number = int.from_bytes(seed, "little")
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    elif isinstance(generator, np.random.RandomState):
        if isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(np.frombuffer(seed, np.uint32))
        else:
            generator._bit_generator.state = type(generator._bit_generator)(number).state
    elif global_name(generator) and (sys.modules["torch"].version.cuda or sys.modules["torch"].version.hip):
        sys.modules["torch"].manual_seed(number >> 65)  # the GPUs' too, which takes far longer
    else:
        generator.manual_seed(number >> 65)


def seeded_states() -> dict[str, bytes]:
    """The states of those global generators that may have been seeded."""
    return {name: state_of(generator) for name, generator in global_generators().items() if not is_unseeded(generator)}


def _objects_but_sequences() -> list[object]:
    """A thread fails if another holds a tuple that it is still building, as `gc.get_objects` would.

    So the three steps are lazy, and run within one call to C, during which no other thread does.
    """
    every: list[object] = []
    gather = map(every.extend, starmap(gc.get_objects, [()]))
    choose = compress(every, map(operator.not_, map({tuple, list}.__contains__, map(type, every))))
    let_go = starmap(every.clear, [()])
    return list(chain(gather, choose, let_go))


def find_generators() -> list[Generator]:
    """All in this process, inside any object, but for the global ones and what `gc.freeze` has hidden."""
    objects = _objects_but_sequences()
    if "torch" in sys.modules:  # the collector does not track torch's, only what holds them
        dicts = [held for held in objects if type(held) is dict and len(held) < 1000]
        objects += chain.from_iterable(map(dict.values, dicts))  # in one call, since other threads may change them
    kinds = {kind for kind, one in dict(zip(map(type, objects), objects)).items() if is_generator(one)}
    found = {id(value): value for value in objects if type(value) in kinds}
    return [generator for generator in found.values() if not global_name(generator)]
