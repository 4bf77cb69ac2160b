"""Caches of given samples, and a comparison that overlooks nothing."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

import numpy as np

import featcache as fc


@dataclass
class Replay(fc.Job):
    file: str = field(compare=False)
    pack: Optional[bool] = None

    def samples(self, name):
        yield from pickle.loads(Path(self.file).read_bytes())[name]


def build(cache, samples, pack=None, **options):
    """`samples` is a list of dicts or Samples, or a dict of such lists by input."""
    by_input = samples if isinstance(samples, dict) else {0: samples}
    file = cache.with_suffix(".pickle")
    file.write_bytes(pickle.dumps(by_input))
    fc.build(Replay(str(file), pack), cache, inputs=list(by_input), workers=1, **options)
    return cache


def exact(value):
    """A stand-in that is equal only for the same types, dtypes, shapes and bits."""
    if isinstance(value, dict):
        return type(value), {key: exact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [exact(item) for item in value]
    if isinstance(value, (np.ndarray, np.generic, float)):
        array = np.asarray(value)
        return type(value), array.dtype.name, array.shape, array.astype(array.dtype.name).tobytes()
    return type(value), value


def arrays_in(value):
    if isinstance(value, (dict, list, tuple)):
        return [array for item in (value.values() if isinstance(value, dict) else value) for array in arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []
