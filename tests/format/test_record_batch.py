"""Decoding records together, without torch, so that the oldest numpy runs it too."""

import numpy as np
import pytest

from featcache.format.chunks import padding, record, record_batch
from featcache.format.chunks.chunk_file import checksum
from featcache.format.chunks.values import flatten


@pytest.mark.parametrize("fill", [0, 7])
@pytest.mark.parametrize("step", [1, 300])
def test_short_and_long_runs_are_padded(step, fill):
    lengths = [2, 0, 3, 1]
    samples = [{"x": np.arange(2 * n * step, dtype="f4").reshape(2, n, step), "n": n, "s": "é" * n} for n in lengths]
    scratch = record_batch.Scratch()
    records = [record.encode(*flatten(sample, "")) for sample in samples]
    starts, ends = np.reshape(scratch.add([bytearray(data + checksum(data)) for data in records], False), (-1, 2)).T
    fields = record_batch.parse(scratch.data, starts, ends, False).fields()
    out = np.empty((4, 2, 3, step), "f4")
    arrays, mask = fields["x"].arrays(), np.empty((4, 3), bool)
    padding.pad_into(out, arrays, [1], fill)
    padding.mask_into(mask, arrays.extents, [1])
    padded = [np.pad(sample["x"], [(0, 0), (0, 3 - sample["n"]), (0, 0)], constant_values=fill) for sample in samples]
    assert np.array_equal(out, padded)
    assert (fields["n"].values(), fields["s"].values()) == (lengths, ["é" * n for n in lengths])
    assert mask.tolist() == [[place < n for place in range(3)] for n in lengths]
