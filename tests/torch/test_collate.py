import collections
import warnings
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import featcache as fc
from tests.torch.conftest import sample

torch = pytest.importorskip("torch")

from torch.nn.utils.rnn import pad_sequence  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset  # noqa: E402
from torch.utils.data.dataloader import default_collate  # noqa: E402

from featcache.torch import BudgetSampler, collate, loader  # noqa: E402


def form(batch):
    if isinstance(batch, dict):
        return {key: form(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(form, batch))
    return (batch.dtype, batch.ndim) if isinstance(batch, torch.Tensor) else type(batch)


def odd_sample(n):
    return {
        "scene": {"tracks": np.full((2, n, 3, n // 2), n, "i2"), "speed": n / 2, 7: np.uint8(n), "ok": n > 1},
        "tokens": list(range(n)),
        "words": ["word"] * n,
        "lanes": [np.ones((i + 1, 2), "f4") for i in range(n)],
        "maybe": np.ones(2) if n % 2 else None,
        "pair": (np.ones(n, "f4"), "text"),
        "half": torch.full((n + 1,), 1.5, dtype=torch.bfloat16),
        "blob": bytes(n),
    }


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd") / "cache"
    fc.build(odd_sample, folder, inputs=list(range(5)), workers=1)
    return folder


def test_fixed_fields_are_stacked_and_ragged_ones_padded(ds):
    batch, samples = collate(ds.__getitems__([3, 0, 12])), [sample(3), sample(0), sample(12)]
    assert list(batch) == ["id", "fixed", "points", "points_mask", "name"]
    assert batch.pop("name") == ["sample 3", "sample 0", "sample 12"]
    expected = default_collate([{"id": s["id"], "fixed": s["fixed"]} for s in samples])
    expected["points"] = pad_sequence([torch.from_numpy(s["points"]) for s in samples], batch_first=True)
    expected["points_mask"] = torch.tensor([[1, 1, 1, 0, 0], [0] * 5, [1] * 5]).bool()
    assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize("tensors", [False, True])
def test_the_form_does_not_depend_on_the_batch(odd, tensors):
    ds = fc.open(odd, tensors=tensors)
    expected = {
        "scene": {
            "tracks": (torch.int16, 5),
            "tracks_mask": (torch.bool, 3),
            "speed": (torch.float64, 1),
            7: (torch.uint8, 1),
            "ok": (torch.bool, 1),
        },
        "tokens": (torch.int64, 2),
        "tokens_mask": (torch.bool, 2),
        "pair": ((torch.float32, 2), list),
        "pair_mask": ((torch.bool, 2), type(None)),
        "half": (torch.bfloat16 if tensors else torch.float32, 2),
        "half_mask": (torch.bool, 2),
        **dict.fromkeys(["words", "lanes", "maybe", "blob"], list),
    }
    for indices in ([0], [0, 0], [1, 3], [3, 3], [0, 1, 2, 3, 4]):
        assert form(collate(ds.__getitems__(indices))) == expected
        assert form(next(iter(loader(ds, batch_sampler=[indices])))) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_and_odd_values_arrive_whole(odd, workers):
    (batch,) = loader(fc.open(odd, tensors=True).subset([2, 0, 3]), 3, num_workers=workers, fill={"tokens": -100})
    assert batch["scene"]["tracks"].sum((1, 2, 3, 4)).tolist() == [2 * 12, 0, 3 * 18]
    assert batch["scene"]["tracks_mask"][..., 0].tolist() == [[True, True, False], [False] * 3, [True] * 3]
    assert batch["tokens"].tolist() == [[0, 1, -100], [-100] * 3, [0, 1, 2]]
    assert batch["half"].tolist() == [[1.5, 1.5, 1.5, 0], [1.5, 0, 0, 0], [1.5] * 4]
    assert batch["words"] == [["word"] * 2, [], ["word"] * 3]
    assert batch["blob"] == [b"\0\0", b"", b"\0\0\0"]
    assert_close(batch["lanes"][0], [torch.ones(1, 2), torch.ones(2, 2)])
    assert batch["maybe"][:2] == [None, None]


@given(
    st.integers(1, 3).flatmap(lambda rank: st.lists(arrays("i4", st.tuples(*[st.integers(0, 4)] * rank)), min_size=1))
)
def test_without_a_schema_any_axis_is_padded(values):
    batch = collate([{"x": value} for value in values], fill=-1)
    longest = np.max([value.shape for value in values], axis=0)
    for value, padded, mask in zip(values, batch["x"].numpy(), batch["x_mask"].numpy()):
        widths = [(0, extra) for extra in longest - value.shape]
        assert np.array_equal(padded, np.pad(value, widths, constant_values=-1))
        assert np.array_equal(mask, np.pad(np.ones(value.shape, bool), widths))


@pytest.mark.parametrize("longest", [255, 256, 70_000])
@pytest.mark.parametrize("fill", [0, -1.5])
def test_short_and_long_rows_are_padded_alike(longest, fill):
    values = [torch.arange(1.0, 1 + length) for length in (3, longest, 0, longest - 1)]
    batch = collate([{"x": value.numpy()} for value in values], fill=fill)
    assert torch.equal(batch["x"], pad_sequence(values, batch_first=True, padding_value=float(fill)))
    assert torch.equal(batch["x_mask"], batch["x"] > 0)


def test_point_clouds_are_joined_with_offsets(ds):
    for indices in ([3, 0, 12], [0, 7]):
        expected = np.concatenate([sample(index)["points"] for index in indices])
        batch = collate(ds.__getitems__(indices), concat="points")
        assert np.array_equal(batch["points"], expected)
        assert batch["points_offsets"].diff().tolist() == [index % 7 for index in indices]
        assert "points_mask" not in batch
    batch = next(iter(loader(ds, 3, concat=["points", "fixed"], keep=["id"])))
    assert batch["fixed"].shape == (6, 3)
    assert batch["fixed_offsets"].tolist() == [0, 2, 4, 6]
    assert batch["id"] == [0, 1, 2]


def test_a_transform_may_add_and_reshape_fields(cache):
    def crop(s):
        return {"fixed": s["fixed"][: 1 + s["id"] % 2], "points": s["points"] * 2, "new": np.arange(s["id"])}

    ds = fc.open(cache, transform=crop)
    batches = [collate(ds.__getitems__(indices)) for indices in ([1, 1], [1, 2], [2])]
    batches.append(next(iter(loader(ds, 4))))
    assert all(form(batch) == form(batches[0]) for batch in batches)
    assert batches[1]["fixed_mask"].sum((1, 2)).tolist() == [6, 3]
    assert batches[1]["points_mask"].tolist() == [[True, False], [True, True]]
    assert batches[1]["new"].tolist() == [[0, 0], [0, 1]]
    chosen = collate(ds.__getitems__([1, 1]), stack="new", pad={"fixed": 0})
    assert "new_mask" not in chosen
    assert chosen["fixed_mask"].shape == (2, 2)
    turned = fc.open(cache, transform=lambda s: {"points": s["points"].T})
    assert collate(turned.__getitems__([1, 2]))["points_mask"].sum((1, 2)).tolist() == [3, 6]


def test_samples_may_be_tuples(cache):
    x, y = next(iter(loader(fc.open(cache, transform=lambda s: (s["fixed"], s["id"])), 4)))
    assert (x.shape, y.tolist()) == ((4, 2, 3), [0, 1, 2, 3])
    Pair = collections.namedtuple("Pair", "x y")
    assert collate([Pair(1, "a"), Pair(2, "b")]).y == ["a", "b"]


def test_a_mask_never_replaces_a_field():
    batch = collate([{"x": np.ones(n), "x_mask": np.zeros(n, bool)} for n in (1, 2)])
    assert not batch["x_mask"].any()
    assert batch["x_mask_"].tolist() == [[True, False], [True, True]]


def test_a_careless_empty_array_fits_in():
    samples = [{"x": np.array([])}, {"x": np.ones((2, 3), "f4")}]
    assert_close(collate(samples)["x"], torch.stack([torch.zeros(2, 3), torch.ones(2, 3)]))
    assert_close(collate(samples, concat="x")["x"], torch.ones(2, 3))


def careless(n):
    return {
        "labels": np.array([7] * n),
        "boxes": np.ones((n, 4), "f4") if n else np.array([]),
        "shaped": np.ones((n, 2), "f4") if n else np.zeros((0, 2)),
        "listed": np.ones(n, "i2") if n else [],
        "scene": {"speed": max(0, n - 0.5), "gain": np.float32(n) if n else 0, "flag": n or False},
        "size": np.array([n / 2 if n else 0, 1]),
        "scores": [0, *[n / 2] * n],
        "pair": (n, 0.5),
        "hash": 2**63 + n,
        "some_large": n << 62,
        "hashes": [2**63 + n, -1],
        "unsigned": np.uint64(n) if n else -1,
        "maybe": n / 2 or None,
        "image": np.ones((2,) * (1 + n % 2)),
    }


@pytest.mark.parametrize(("shard_size", "tensors"), [("1M", False), (1, True)])
def test_numbers_in_several_forms_take_one_in_every_batch(tmp_path, shard_size, tensors):
    fc.build(careless, tmp_path, inputs=range(4), workers=1, shard_size=shard_size)
    ds = fc.open(tmp_path, tensors=tensors)
    expected = {
        "labels": (torch.int64, 2),
        "boxes": (torch.float32, 3),
        "shaped": (torch.float32, 3),
        "listed": (torch.int16, 2),
        "scene": {"speed": (torch.float64, 1), "gain": (torch.float64, 1), "flag": (torch.int64, 1)},
        "size": (torch.float64, 2),
        "scores": (torch.float64, 2),
        "pair": ((torch.int64, 1), (torch.float64, 1)),
        **{f"{name}_mask": (torch.bool, 2) for name in ("labels", "boxes", "shaped", "listed", "scores")},
        **dict.fromkeys(["hash", "some_large", "hashes", "unsigned", "maybe", "image"], list),
    }
    for indices in ([0], [0, 0], [1], [2, 3], [0, 3]):
        for batch in (collate(ds.__getitems__(indices)), next(iter(loader(ds, batch_sampler=[indices])))):
            assert form(batch) == expected
            assert batch["boxes"].shape == (len(indices), max(indices), 4)
            assert batch["labels_mask"].sum(1).tolist() == indices
            assert batch["hash"] == [2**63 + n for n in indices]
    assert batch["scene"]["speed"].tolist() == [0, 2.5]
    assert batch["scores"].tolist() == [[0] * 4, [0, 1.5, 1.5, 1.5]]
    assert batch["size"].tolist() == [[0, 1], [1.5, 1]]
    assert collate(ds.__getitems__([0, 2]), concat="boxes")["boxes_offsets"].tolist() == [0, 0, 2]
    assert type(ds[0]["scene"]["speed"]) is int, "a sample is still what the job gave"
    copied = fc.open(tmp_path, features=["boxes", "size"], transform=dict)
    assert form(collate(copied.__getitems__([0, 3])))["boxes"] == (torch.float32, 3)


def test_no_integer_is_rounded(tmp_path):
    for values in ([2**63, 1], [2**63, -1], [2**70, 1], [2**53 + 1, 0.5]):
        assert collate([{"x": value, "y": values} for value in values]) == {"x": values, "y": [values] * 2}
    fc.build(lambda n: {"x": 2**53 + 1 if n else 0.5}, tmp_path, inputs=range(2), workers=1)
    with pytest.raises(fc.UsageError, match=r"too large for a float.*keep=\['x'\]"):
        list(loader(fc.open(tmp_path), 2))
    assert next(iter(loader(fc.open(tmp_path), 2, keep="x"))) == {"x": [0.5, 2**53 + 1]}


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        ([np.ones(1), np.ones(2)], {"stack": "a"}, r"shapes differ in 'a.x': \(1,\), \(2,\).*pad="),
        ([np.ones((1, 2)), np.ones((1, 3))], {"concat": "a.x"}, "beyond axis 0"),
        ([np.ones((1, 2)), np.ones((1, 3))], {"pad": {"a.x": 0}}, "shapes differ"),
        ([np.ones(1), np.ones(2)], {"pad": {"a.x": 1}}, "has 1 axes"),
        ([np.ones(1), np.ones((1, 1))], {}, "ranks differ.*keep="),
        ([np.ones(1, "f4"), np.ones(1, "i8")], {}, "dtypes differ"),
        ([np.ones(1), None], {}, "types differ.*keep="),
        ([{"p": 1}, {"q": 1}], {}, "keys differ"),
        ([(1,), (1, 2)], {}, "lengths differ"),
        ([np.ones(1)], {"concat": "a.y"}, "no field 'a.y'.*a.x"),
        ([np.ones(1)], {"concat": "a", "keep": "a"}, "both"),
        ([np.ones(1, "u1")], {"fill": -1}, "cannot hold -1"),
        ([np.ones(1, "i8")], {"fill": float("nan")}, "cannot hold nan"),
        ([], {}, "one or more samples"),
    ],
)
def test_what_cannot_be_collated_is_named(values, options, words):
    with pytest.raises(fc.UsageError, match=words):
        collate([{"a": {"x": value}} for value in values], **options)


def test_stock_torch_classes_work_on_a_dataset(cache, ds):
    fixed = fc.open(cache, features=["id", "fixed"])
    batches = list(DataLoader(fixed, 50, sampler=DistributedSampler(fixed, 2, 1, shuffle=False), num_workers=1))
    assert torch.cat([batch["id"] for batch in batches]).tolist() == [*range(1, 203, 2), 0]
    assert np.array_equal(batches[0]["fixed"][1], sample(3)["fixed"])
    (batch,) = DataLoader(Subset(ds, [5, 2]), 2, collate_fn=collate)
    assert batch["points_mask"].sum(1).tolist() == [5, 2]
    both = ConcatDataset([ds[:2], ds[5:6]])
    for batches in (DataLoader(both, 3, collate_fn=partial(collate, stack="fixed")), loader(both, 3, stack="fixed")):
        (batch,) = batches
        assert batch["points_mask"].sum((1, 2)).tolist() == [0, 3, 15]
        assert "fixed_mask" not in batch


@pytest.mark.parametrize("choice", [{"pad": "x"}, {"concat": "x"}, {"stack": "x"}, {"fill": {"x": -1}}])
def test_a_keyword_that_cannot_apply_to_its_field_warns(choice):
    samples = [{"x": [[1.0, 2.0]] * n} for n in (1, 2)]
    with pytest.warns(UserWarning, match=f"'x' stays a list, so {next(iter(choice))}= does nothing"):
        assert collate(samples, **choice) == {"x": [sample["x"] for sample in samples]}


@pytest.mark.parametrize(("dtype", "fits", "overflows"), [("float16", -6e4, -1e9), ("bfloat16", -(2.0**100), -1e39)])
def test_a_fill_that_becomes_infinite_is_named(dtype, fits, overflows):
    samples = [{"x": torch.ones(size, dtype=getattr(torch, dtype))} for size in (1, 2)]
    with pytest.warns(UserWarning, match=f"'x' is {dtype}, which cannot hold .* padded with -inf"):
        assert collate(samples, fill=overflows)["x"][0, 1] == -np.inf
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [collate(samples, fill=fill)["x"][0, 1] for fill in (fits, -np.inf)] == [fits, -np.inf]


def test_a_budget_without_its_tag_says_how_to_get_one(ds):
    with pytest.raises(fc.UsageError, match=r"no tag 'length'.*fc.Sample.*with_tags"):
        BudgetSampler(ds, "length", 10)


@pytest.mark.parametrize(
    ("masks", "warns"), [([[1, 0], [1, 1, 1]], True), ([[1], [1, 1, 1]], False), ([[1, 0, 0], [1, 1, 1]], False)]
)
def test_a_tokenizers_padding_to_the_longest_is_warned_of(tmp_path, masks, warns):
    fc.build(lambda n: {"input_ids": masks[n], "attention_mask": masks[n]}, tmp_path, inputs=range(2), workers=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert next(iter(loader(fc.open(tmp_path), 2)))["input_ids"].shape == (2, 3)
    assert any("tokenizer's padding" in str(each.message) for each in caught) == warns


def test_tokens_that_are_each_a_batch_of_one_are_warned_of(tmp_path):
    fc.build(lambda n: {"input_ids": np.ones((1, n), "i8")}, tmp_path, inputs=[2, 3], workers=0)
    with pytest.warns(UserWarning, match=r"shape \(2, 1, 3\).*return_tensors"):
        next(iter(loader(fc.open(tmp_path), 2)))


@pytest.mark.parametrize(
    ("fill", "warning"),
    [
        ({"input_ids": 9}, "labels is padded with 0"),
        (9, "fill=9 also pads attention_mask"),
        ({"input_ids": 9, "labels": -100}, None),
        ({"labels": 0}, None),
    ],
)
@pytest.mark.parametrize("transform", [None, dict])
def test_padding_that_a_language_model_would_take_for_data_is_warned_of(tmp_path, fill, warning, transform):
    fields = "input_ids", "attention_mask", "labels"
    fc.build(lambda n: dict.fromkeys(fields, [1] * n), tmp_path, inputs=[2, 3], workers=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(loader(fc.open(tmp_path, transform=transform), 2, fill=fill)))
    said = "".join(str(each.message) for each in caught)
    assert warning in said if warning else not said
