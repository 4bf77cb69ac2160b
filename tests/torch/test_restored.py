"""The items of `fc.cache`, batched beside torch's default collate."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import featcache as fc
from featcache.torch import collate, loader

pytestmark = pytest.mark.filterwarnings("error:The items' shapes")


class Pair(NamedTuple):
    image: object
    label: object


@dataclasses.dataclass
class Item:
    image: object
    label: object

    def __post_init__(self):
        self.twice = 2 * self.label


def image(n):
    return torch.full((2, 3), n / 2)


def extras(n):
    return {"crops": [image(n), image(n + 1)], "box": [n, 2 * n], "name": f"s{n}", "pair": (n, n / 2)}


FORMS = {
    "tuple": lambda n: (image(n), n, extras(n)),
    "list": lambda n: [image(n), n],
    "namedtuple": lambda n: Pair(image(n), n / 2),
    "dict": lambda n: {"image": image(n), "label": n},
    "tensor": image,
    "number": lambda n: n,
}


def cached(path, form, **options):
    return fc.cache([form(n) for n in range(4)], path, workers=0, **options)


def spelled(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.tolist()
    if isinstance(batch, dict):
        return {name: spelled(value) for name, value in batch.items()}
    if isinstance(batch, (list, tuple)) and not isinstance(batch[0], str):
        return type(batch), list(map(spelled, batch))
    return list(batch)


@pytest.mark.parametrize("name", FORMS)
def test_batches_are_those_of_default_collate(tmp_path, name):
    ds = cached(tmp_path, FORMS[name])
    wanted = spelled(default_collate([FORMS[name](n) for n in range(3)]))
    assert spelled(next(iter(loader(ds, 3)))) == wanted
    assert spelled(next(iter(DataLoader(ds, 3, collate_fn=collate)))) == wanted


def test_a_dataclass_of_batches_comes_from_a_worker(tmp_path):
    first, second = loader(cached(tmp_path, lambda n: Item(image(n), n)), 2, num_workers=1)
    assert (type(first), first.image.shape) == (Item, (2, 2, 3))
    assert (second.label.tolist(), second.twice.tolist()) == ([2, 3], [4, 6])


def test_ragged_values_are_padded(tmp_path):
    ds = cached(tmp_path, lambda n: (torch.ones(n + 1), {"ids": [7] * n, "image": image(n)}))[:2]
    with pytest.warns(UserWarning, match="differ in '0', so they are padded with 0"):
        ((points, named),) = loader(ds, 2)
    assert points.tolist() == [[1, 0], [1, 1]]
    assert set(named) == {"ids", "ids_mask", "image"}
    assert (named["ids"].tolist(), named["ids_mask"].tolist()) == ([[0], [7]], [[False], [True]])
    assert next(iter(loader(ds, 2, pad="0")))[0].tolist() == [[1, 0], [1, 1]]
    assert next(iter(loader(ds, 2, fill={"0": -1})))[0].tolist() == [[1, -1], [1, 1]]
    assert [len(each) for each in next(iter(loader(ds, 2, keep="0")))[0]] == [1, 2]


def test_images_stay_a_list_until_a_transform_makes_tensors(tmp_path):
    new = pytest.importorskip("PIL.Image").new

    def form(n):
        return new("L" if n % 2 else "RGB", (n + 1, 2)), n

    def views(item):
        return [torch.tensor(item[0].size), torch.zeros(3)], item[1]

    ((images, labels),) = loader(cached(tmp_path, form), 4)
    assert (images, labels.tolist()) == ([form(n)[0] for n in range(4)], [0, 1, 2, 3])
    (batch,) = loader(cached(tmp_path, form, transform=views), 4)
    assert spelled(batch) == spelled(default_collate([views(form(n)) for n in range(4)]))


def test_labels_filter_such_items_and_reach_batches_through_open(tmp_path):
    labels = {"key": [0, 1, 2, 3], "good": [False, True, False, True]}
    with pytest.warns(UserWarning, match="only row numbers"):
        ds = cached(tmp_path, FORMS["namedtuple"]).with_tags(labels).filter(good=True)
        opened = fc.open(tmp_path, tags="good").with_tags(labels)
    assert next(iter(loader(ds, 2))).label.tolist() == [0.5, 1.5]
    assert set(next(iter(loader(opened, 2)))) == {"0", "1", "good"}
