"""Batches of eight or more, whose records are decoded together."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from tests.format import doc_reader
from tests.format.samples import exact
from tests.format.test_damage import mutations, sealed

torch = pytest.importorskip("torch")

from featcache.torch import collate, loader  # noqa: E402

COUNT = 40
ARRAYS = {  # each one's dtype, and its shape in sample n
    "short": ("f4", lambda n: (n % 5, 3)),
    "long": ("f8", lambda n: (n * 7 % 50, 4, 5)),
    "inner": ("i2", lambda n: (3, n % 4, 2)),
    "inner_long": ("f2", lambda n: (2, 2, 1 + n * 97 % 1500)),
    "both": ("u1", lambda n: (n % 3, 2, 1 + n % 7)),
    "flags": ("?", lambda n: (1 + n % 9,)),
    "hollow": ("i8", lambda n: (n % 4, 0)),
    "fixed": ("i4", lambda n: (2, 3)),
}


def arrays_of(n):
    def values(dtype, shape):
        return ((np.arange(math.prod(shape)) + n) % 100).astype(dtype).reshape(shape)

    return {name: values(dtype, shape(n)) for name, (dtype, shape) in ARRAYS.items()}


def assorted(n):
    return {
        "scene": {"map": {"lanes": np.full((n % 6, 2), n, "f4")}, "speed": n / 2, 7: np.uint8(n), "none": None},
        "nothing": {},
        "tokens": list(range(1 + n % 7)),
        "gap": list(range(n % 30)),  # an empty list gives its sample another structure
        "text": "é" * n,
        "blob": bytes([n] * n),
        "pair": (np.full(n % 3, n, "f4"), "b"),
        "listed": [np.full(2, n), np.full((n % 2, 1), n)],
        "half": torch.full((1 + n % 3,), n / 2, dtype=torch.bfloat16),
        "point": np.array(n, "f4"),
        "label": n,
        "large": np.uint64(2**63 + n),
        "score": n / 4 if n > 35 else n,
        "maybe": np.ones(2) if n < 38 else None,
    }


def build(folder, function, *, pack=True, start=0, **options):
    class Job(fc.Job):
        def compute(self, n):
            return function(n)

    Job.pack = pack
    fc.build(Job(), folder, inputs=range(start, start + COUNT), workers=0, **options)
    return folder


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    return {
        "packed": build(folder / "packed", arrays_of, shard_size="60K"),
        "apart": build(folder / "apart", arrays_of, pack=False, start=COUNT, codec="none"),
        "zstd": build(folder / "zstd", arrays_of, start=2 * COUNT, codec="zstd"),
        "assorted": build(folder / "assorted", assorted),
        "assorted apart": build(folder / "assorted apart", assorted, pack=False),
    }


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        return type(batch)(map(plain, batch))
    return (str(batch.dtype), tuple(batch.shape), batch.tolist()) if isinstance(batch, torch.Tensor) else batch


def indices_from(*choices):
    return st.one_of(*(st.lists(st.sampled_from(choice), min_size=8, max_size=20) for choice in choices))


@settings(max_examples=30)
@given(indices_from(range(COUNT), range(COUNT, 2 * COUNT), range(3 * COUNT), [0, 20, 100]), st.sampled_from([0, 1]))
def test_each_array_lies_at_the_start_of_its_padded_row(caches, indices, fill):
    ds = fc.concat([fc.open(caches[name]) for name in ("packed", "apart", "zstd")])
    (batch,) = loader(ds, batch_sampler=[indices], fill=fill)
    for name in ARRAYS:
        values = [arrays_of(n)[name] for n in indices]
        longest = np.max([value.shape for value in values], axis=0)
        expected = np.full((len(values), *longest), fill, values[0].dtype)
        for row, value in zip(expected, values):
            row[tuple(map(slice, value.shape))] = value
        assert exact(batch[name].numpy()) == exact(expected), name
    assert batch["inner_mask"].sum(1).tolist() == [n % 4 for n in indices]
    assert batch["both_mask"].sum((1, 2)).tolist() == [n % 3 * (1 + n % 7) for n in indices]


FORMS = [{}, {"keep": ["scene", "label"]}, {"concat": ["scene.map", "tokens"]}, {"pad": "point", "fill": {"gap": -1}}]


@pytest.mark.parametrize("name", ["assorted", "assorted apart"])
@pytest.mark.parametrize(("tensors", "forms"), list(itertools.product([False, True], FORMS)))
def test_batches_are_those_of_collate_and_outlast_the_next(caches, name, tensors, forms):
    ds = fc.open(caches[name], tensors=tensors)
    chosen = [range(1, 12), range(29, 20, -1), range(25, 40), [5] * 8, [39] * 8]
    batches = list(loader(ds, batch_sampler=list(map(list, chosen)), **forms))
    for indices, batch in zip(chosen, batches):
        expected = collate(ds.__getitems__(indices), **forms)
        assert list(batch) == list(expected)
        assert exact(plain(batch)) == exact(plain(expected))


def test_a_join_of_chosen_features_with_tags(caches):
    sides = [fc.open(caches["packed"], features=["inner"], tags="key"), fc.open(caches["assorted"])]
    (batch,) = loader(fc.join(sides, same_rows=True)[9:0:-1], 9)
    assert batch["key"] == [str(n) for n in range(9, 0, -1)] and "short" not in batch
    assert batch["label"].tolist() == list(range(9, 0, -1))
    assert batch["inner"][0, :, :1].tolist() == arrays_of(9)["inner"].tolist()


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_a_forged_record_gives_what_it_gives_alone_or_names_its_sample(tmp_path, codec):
    build(tmp_path, lambda n: {"x": np.full((200 + n % 3, 2), n, "f4"), "name": f"n{n:03}"}, codec=codec)
    [(folder, array, _, rows, row)] = doc_reader.places(tmp_path)[3]
    file = doc_reader.file_of(folder, array)
    span = doc_reader.span(file.read_bytes(), rows, row)
    payload = file.read_bytes()[span][:-4]
    ds = fc.open(tmp_path)
    batches, refused = loader(ds, batch_sampler=[list(range(8))], keep=["x"]), 0
    with open(file, "r+b", buffering=0) as writer:
        for head in [*mutations(payload[:200], 150), payload[:-1] + b"\xff"]:
            writer.seek(span.start)
            writer.write(sealed(head + payload[len(head) :]))
            try:
                alone = ds[3]
            except fc.CorruptError:
                refused += 1
                with pytest.raises(fc.CorruptError, match="'3'"):
                    list(batches)
            else:
                if alone.keys() == {"x", "name"}:
                    (batch,) = batches
                    assert (exact(batch["x"][3].numpy()), batch["name"][3]) == (exact(alone["x"]), alone["name"])
    assert refused
