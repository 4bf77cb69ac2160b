"""Joins and labels under loaders and samplers."""

import pickle
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

import featcache as fc
from featcache.torch import Sampler, loader

COUNT = 40_000  # so that a join's rows reach a spawned worker as shared memory


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")

    def job(feature, order):
        return lambda _: (fc.Sample(f"k{n}", {feature: np.full(2, n * order)}) for n in range(COUNT)[::order])

    fc.build(job("up", 1), folder / "up", inputs=["all"], workers=1)
    fc.build(job("down", -1), folder / "down", inputs=["all"], workers=1)
    ds = fc.join([fc.open(folder / "up", tags=["label", "key"]), fc.open(folder / "down")])
    return ds.with_tags([{"key": f"k{n}", "label": int(n % 10 == 0)} for n in range(100)])


@pytest.mark.parametrize(
    ("make", "start"), [(loader, None), (DataLoader, None), (loader, "fork"), (DataLoader, "fork"), (loader, "spawn")]
)
def test_joined_features_and_labels_reach_batches(joined, make, start):
    ds = pickle.loads(pickle.dumps(joined.filter(pc.field("label").is_valid())))
    options = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    batches = list(make(ds, 50, **options))
    assert [set(batch) for batch in batches] == [{"up", "down", "label", "key"}] * 2
    assert batches[1]["key"] == [f"k{n}" for n in range(50, 100)]
    assert batches[1]["up"].tolist() == (-batches[1]["down"]).tolist() == [[n, n] for n in range(50, 100)]
    assert batches[1]["label"].dtype == torch.int64
    assert batches[1]["label"].tolist() == [int(n % 10 == 0) for n in range(50, 100)]


def test_a_label_that_some_samples_lack_is_a_list_in_every_batch(joined):
    assert [batch["label"] for batch in loader(joined[98:102], 2)] == [[0, 0], [None, None]]


def test_labels_weigh(joined):
    drawn = Sampler(joined[:100], weights="balanced", by="label")
    assert Counter(index % 10 == 0 for index in drawn) == {True: 50, False: 50}
    assert sorted(Sampler(joined[:100], window=1)) == list(range(100))
