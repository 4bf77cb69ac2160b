"""A batch of small samples is written as columns, which must give the bytes that single samples give."""

import enum
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.format.chunks.values import flatten
from featcache.format.encoding.columns import columns_of
from featcache.format.shard_writer import TRIAL_SAMPLES, LayoutHints, ShardWriter

KINDS = [
    lambda n: n,
    lambda n: n / 2,
    lambda n: n % 2 == 0,
    lambda n: list(range(n)),
    lambda n: [n, 1 << 40],
    lambda n: [0.5] * n,
    lambda n: [True] * n,
    lambda n: [7] * (130 + n),
    lambda n: "é" * n,
    lambda n: None if n % 3 else b"ab",
    lambda n: np.float32(n),
    lambda n: np.full(3, n, np.int16),
    lambda n: np.full(300, n, np.float32),
    lambda n: np.full((n, 2), n, ">i2"),
    lambda n: np.array(n % 2 == 0),
    lambda n: np.zeros((2,) * n, np.uint8),
    lambda n: np.arange(2 * n, dtype=np.float32).reshape(2, n).T,
]


def flat(sample):
    return [{name: flatten(value, name) for name, value in sample.items()}]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=6),
    st.lists(st.integers(0, 5), min_size=2, max_size=12).filter(any),
    st.sampled_from([None, True, False]),
)
@example(KINDS[:3] + KINDS[7:9] + KINDS[-4:-2] + KINDS[-1:], [3, 1, 0, 5, 2, 4], None)  # no two have the same shapes
@example([KINDS[-1], lambda n: None], [3, 1, 0, 5], True)
def test_columns_give_the_files_of_single_samples(kinds, numbers, pack):
    samples = [{f"x{place}": kind(n) for place, kind in enumerate(kinds)} for n in numbers]
    found = []
    for together in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            writer = ShardWriter(folder, [LayoutHints("p", pack)], "lz4")
            for row in range(TRIAL_SAMPLES):
                writer.add(flat(samples[row % len(samples)]))
            if together:
                columns = columns_of(samples)
                assert repr([[columns.sample(row)] for row in range(len(samples))]) == repr(list(map(flat, samples)))
                assert writer.takes(columns)
                writer.add_columns(columns.starting_at(1))
            else:
                for sample in samples[1:]:
                    writer.add(flat(sample))
            written = writer.close()
            files = {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
            found.append((writer.size, written, files))
    assert found[0] == found[1]


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize("odd", [True, 1.0, None, "i", b"", [1], np.int32(1), Colour.RED, 1 << 63])
@pytest.mark.parametrize("place", [1, 99])
def test_one_other_value_in_a_long_list_of_ints_keeps_it_a_list(odd, place):
    values = [ord("i")] * 100
    values[place] = odd
    assert flatten(values, "x")[0][0] == "list"


@pytest.mark.parametrize("edge", [-(1 << 63), -(1 << 31) - 1, -(1 << 31), -1, (1 << 31) - 1, 1 << 31])
def test_a_long_list_of_ints_keeps_its_values(edge):
    values = [*range(100), edge]
    structure, (array,) = flatten(values, "x")
    assert (structure, array.dtype, array.tolist()) == (("numbers", "int64", 1), np.int64, values)


def result_of(n):
    result = {"ids": list(range(n % 50)), "n": n, "box": np.full(2 if n < 9000 else 3, n)}
    odd = {3001: {"ids": [1, True]}, 5002: {"more": 1}, 7003: {"n": 0.5}, 8004: {"n": {1}}}
    return fc.Skip("no") if n == 6005 else result | odd.get(n, {})


class Batches(fc.Job):
    batch_size = 300

    def samples(self, first):
        return [fc.Sample(key=str(n), tags={"n": n}, data=n) for n in range(first, first + 6000)]

    def select(self, table):
        return np.asarray(table["n"]) % 1000 != 7

    def compute_batch(self, items):
        return list(map(result_of, items))


def test_odd_samples_among_batches_come_back_as_they_were(tmp_path):
    report = fc.build(Batches(), tmp_path / "c", inputs=[0, 6000], workers=1, max_failures=1, shard_size="2M")
    assert (report.skipped, report.failures) == (1, 1)
    ds = fc.open(tmp_path / "c")
    numbers = [n for n in range(12_000) if n % 1000 != 7 and n not in (6005, 8004)]
    assert [ds.key(row) for row in range(len(ds))] == list(map(str, numbers))
    for row, n in enumerate(numbers):
        found, wanted = ds[row], result_of(n)
        assert found.pop("box").tolist() == wanted.pop("box").tolist()
        assert repr(found) == repr(wanted)
    shards = [sum(file.stat().st_size for file in shard.rglob("c.*")) for shard in (tmp_path / "c/shards").iterdir()]
    assert max(shards) < (2 << 20) + 2000


def test_odd_samples_in_a_returned_list_come_back_as_they_were(tmp_path):
    def listed(first):
        samples = [result_of(n) for n in range(first, first + 3100)]
        samples[700] = fc.Sample(key=f"own{first}", tags={"n": first}, data=samples[700])
        return samples

    report = fc.build(listed, tmp_path / "c", inputs=[2900, 6000], workers=1, max_failures=1, shard_size="1M")
    assert (report.samples, report.skipped, report.failures) == (6198, 1, 1)
    ds = fc.open(tmp_path / "c")
    numbers = [n for n in range(2900, 9100) if n not in (6005, 8004)]
    for row, n in enumerate(numbers):
        first = 2900 if n < 6000 else 6000
        assert ds.key(row) == (f"own{first}" if n == first + 700 else f"{first}/{n - first}")
        found, wanted = ds[row], result_of(n)
        assert found.pop("box").tolist() == wanted.pop("box").tolist()
        assert repr(found) == repr(wanted)


def test_lz4_takes_its_time_only_where_that_saves_bytes(tmp_path):
    from numcodecs import blosc

    dense = np.random.default_rng(0).random((300, 40), np.float32)
    dense[200:] = 0
    sparse = np.zeros((4, 224, 224), np.float32)
    sparse[:, 9:30, 9:30] = 1
    fc.build(lambda _: {"dense": dense, "sparse": sparse}, tmp_path / "c", inputs=[0], workers=0)
    for name, array, level in [("dense", dense, 1), ("sparse", sparse, 9)]:
        (file,) = (tmp_path / "c/shards").glob(f"*/{name}/c.*")
        assert file.read_bytes().startswith(blosc.compress(array.tobytes(), b"lz4", level, blosc.NOSHUFFLE))
