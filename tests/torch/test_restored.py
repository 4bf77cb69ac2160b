"""Items in their original dataset's form, batched beside torch's default collate."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import featcache as fc
from featcache.dataset.chain import Restorer
from featcache.torch import collate, loader
from tests.format.samples import build

pytestmark = pytest.mark.filterwarnings("error:The items' shapes")


class Pair(NamedTuple):
    image: object
    label: object


@dataclasses.dataclass(frozen=True)
class Item:
    image: object
    label: object


def stored(n):
    image = torch.full((2, 3), n / 2)
    extras = {"crops": [image, image + 1], "box": [n, 2 * n], "name": f"s{n}", "pair": (n, n / 2)}
    return {
        "0": image,
        "1": n,
        "2": extras,
        "image": image,
        "label": n,
        "views": [image, -image],
        "ragged": torch.ones(n % 3 + 1),
        "ids": [7] * n,
    }


class Form(Restorer):
    def __init__(self, kind):
        self.kind = kind

    def __call__(self, sample):
        if self.kind in (Pair, Item, dict):
            return self.kind(**sample)
        return self.kind(sample.values()) if self.kind else next(iter(sample.values()))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return build(tmp_path_factory.mktemp("restored") / "cache", [stored(n) for n in range(6)])


def spelled(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.tolist()
    if isinstance(batch, dict):
        return {name: spelled(value) for name, value in batch.items()}
    if isinstance(batch, (list, tuple)) and not isinstance(batch[0], str):
        return type(batch), list(map(spelled, batch))
    return list(batch)


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        (tuple, "012"),
        (Pair, Pair._fields),
        (dict, Pair._fields),
        (None, ["image"]),
        (None, ["label"]),
        (None, ["views"]),
    ],
)
def test_batches_are_those_of_default_collate(cache, kind, features):
    ds = fc.open(cache, features=list(features), tensors=True, transform=Form(kind))
    wanted = spelled(default_collate([Form(kind)({name: stored(n)[name] for name in features}) for n in range(4)]))
    assert spelled(next(iter(loader(ds, 4)))) == wanted
    assert spelled(next(iter(DataLoader(ds, 4, collate_fn=collate)))) == wanted


def test_a_dataclass_of_batches_comes_from_a_worker(cache):
    ds = fc.open(cache, features=Pair._fields, tensors=True, transform=Form(Item))
    first, second = loader(ds, 4, num_workers=1)
    assert (type(first), first.image.shape, second.label.tolist()) == (Item, (4, 2, 3), [4, 5])


def test_ragged_values_are_padded(cache):
    ds = fc.open(cache, features="ragged", tensors=True, transform=Form(None))
    with pytest.warns(UserWarning, match="padded with 0"):
        assert next(iter(loader(ds, 2))).tolist() == [[1, 0], [1, 1]]
    assert next(iter(loader(ds, 2, fill=-1))).tolist() == [[1, -1], [1, 1]]
    batch = next(iter(loader(fc.open(cache, features=["ids", "image"], transform=Form(dict)), 3)))
    assert set(batch) == {"ids", "ids_mask", "image"}
    assert batch["ids"].tolist() == [[0, 0], [7, 0], [7, 7]]


def test_a_ragged_member_of_a_tuple(tmp_path):
    build(tmp_path / "cache", [{"0": torch.ones(n + 1), "1": n} for n in range(2)])
    ds = fc.open(tmp_path / "cache", tensors=True, transform=Form(tuple))
    ((points, labels),) = loader(ds, 2, pad="0")
    assert (points.tolist(), labels.tolist()) == ([[1, 0], [1, 1]], [0, 1])
    ((points, _),) = loader(ds, 2, keep="0")
    assert [len(each) for each in points] == [1, 2]


class Brighter(Form):
    changes_values = True

    def __call__(self, sample):
        image, label = super().__call__(sample)
        return [torch.ones(2) * image.sum(), torch.zeros(3)], label


def test_a_users_function_may_make_anything_of_an_item(tmp_path):
    build(tmp_path / "cache", [{"0": torch.ones([2] * (n + 1)), "1": n} for n in range(2)])
    ds = fc.open(tmp_path / "cache", tensors=True, transform=Brighter(tuple))
    assert spelled(next(iter(loader(ds, 2)))) == spelled(default_collate([ds[0], ds[1]]))
