import gc
import itertools
import multiprocessing
import os
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

import featcache as fc
from tests.torch.conftest import sample

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader, RandomSampler  # noqa: E402
from torch.utils.data.dataloader import default_collate  # noqa: E402

from featcache.torch import BudgetSampler, Sampler, collate, loader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
linux = pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")


def ids(batches, count=None):
    return [number for batch in itertools.islice(batches, count) for number in batch["id"].tolist()]


def epoch_order(ds, epoch):
    sampler = Sampler(ds)
    sampler.set_epoch(epoch)
    return list(sampler)


def large_sample(n):
    return {"id": n, "image": np.full((64, 256), n, "f4"), "cloud": np.full((500 + 60 * n, 4), n, "f4")}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Samples whose batches lie in slabs, and grow through the dataset."""
    folder = tmp_path_factory.mktemp("large") / "cache"
    fc.build(large_sample, folder, inputs=list(range(120)), workers=1)
    return folder


def check_large(batch):
    for n, image, cloud, mask in zip(batch["id"].tolist(), batch["image"], batch["cloud"], batch["cloud_mask"]):
        assert np.array_equal(image, large_sample(n)["image"])
        assert np.array_equal(cloud[mask], large_sample(n)["cloud"])
        assert not cloud[~mask].numpy().any()


def mapped_slabs():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "/dev/shm/" in line and "/sem." not in line]


@pytest.mark.parametrize("workers", [0, 2])
def test_validation_is_every_sample_once_over_ranks_and_workers(ds, workers):
    parts = [loader(ds, 16, rank=rank, num_replicas=3, num_workers=workers) for rank in range(3)]
    assert all(isinstance(part, DataLoader) and part.dataset is ds and part.batch_size == 16 for part in parts)
    batches = [batch for part in parts for batch in part]
    assert len(batches) == sum(map(len, parts))
    assert sorted(ids(batches)) == list(range(203))
    for batch in batches:
        for n, points, mask, name in zip(ids([batch]), batch["points"], batch["points_mask"], batch["name"]):
            assert np.array_equal(points[mask], sample(n)["points"])
            assert name == sample(n)["name"]


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [10] * 5 + [1]), (True, [10] * 5)])
def test_training_gives_all_ranks_the_same_batches(ds, drop_last, sizes):
    for rank in range(4):
        batches = loader(ds, 10, shuffle=True, drop_last=drop_last, rank=rank, num_replicas=4)
        assert [len(batch["id"]) for batch in batches] == sizes
        assert len(batches) == len(sizes)


def test_an_empty_share_is_an_empty_pass(ds):
    assert list(loader(ds[:1], 4, rank=1, num_replicas=2, num_workers=1)) == []


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_epochs_advance_without_set_epoch(ds, options):
    batches = loader(ds, 16, shuffle=True, **options)
    assert ids(batches, 1) == epoch_order(ds, 0)[:16]
    assert ids(batches) == epoch_order(ds, 0), "a look at the first batch uses up no epoch"
    assert batches.epoch == 1
    assert ids(batches, 3) == epoch_order(ds, 1)[:48]
    assert ids(batches) == epoch_order(ds, 2), "an epoch that was cut short is over"
    for set_epoch in (batches.set_epoch, batches.sampler.set_epoch):
        set_epoch(7)
        assert ids(batches) == epoch_order(ds, 7)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_an_epoch_may_be_set_until_the_first_batch(ds, options):
    batches = loader(ds, 16, shuffle=True, **options)
    early = iter(batches)
    batches.set_epoch(4)
    assert ids(early) == epoch_order(ds, 4)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_resuming_ignores_prefetch(ds, before, after):
    stopped = loader(ds, 8, shuffle=True, num_workers=before)
    stopped.set_epoch(3)
    running = iter(stopped)
    assert stopped.state_dict()["position"] == 0
    seen = ids(running, 5)
    resumed = loader(ds, 12, shuffle=True, num_workers=after)
    resumed.load_state_dict(stopped.state_dict())
    assert resumed.state_dict() == stopped.state_dict()
    assert resumed.epoch == 3
    ids(resumed, 1)
    assert seen + ids(resumed) == epoch_order(ds, 3)
    assert ids(resumed) == epoch_order(ds, 4)


def test_resuming_on_another_world_size(ds):
    before = [loader(ds, 8, shuffle=True, rank=rank, num_replicas=2) for rank in range(2)]
    seen = [number for part in before for number in ids(part, 5)]
    for rank in range(3):
        part = loader(ds, 8, shuffle=True, rank=rank, num_replicas=3)
        part.load_state_dict(before[0].state_dict())
        part.set_epoch(0)
        seen += ids(part)
    assert sorted(seen) == list(range(203))


def test_resuming_at_the_end_of_an_epoch(ds):
    stopped = loader(ds, 50, shuffle=True)
    in_last_step = [stopped.state_dict() for _ in stopped][-1]
    resumed = loader(ds, 50, shuffle=True)
    resumed.load_state_dict(in_last_step)
    assert (resumed.epoch, ids(resumed), ids(resumed)) == (0, [], epoch_order(ds, 1))
    resumed.load_state_dict(stopped.state_dict())
    assert (resumed.epoch, ids(resumed)) == (1, epoch_order(ds, 1))


def test_budget_batches_resume(ds):
    expected = list(BudgetSampler(ds, "seconds", 60))
    stopped, resumed = (loader(ds, batch_sampler=BudgetSampler(ds, "seconds", 60), num_workers=n) for n in (2, 0))
    seen = [batch["id"].tolist() for batch in itertools.islice(stopped, 4)]
    resumed.load_state_dict(stopped.state_dict())
    assert seen + [batch["id"].tolist() for batch in resumed] == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("budget", [False, True])
def test_stateful_dataloader_resumes_our_samplers(ds, workers, budget):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make(epoch, state=None):
        sampler = BudgetSampler(ds, "seconds", 99) if budget else Sampler(ds)
        options = {"batch_sampler": sampler} if budget else {"sampler": sampler, "batch_size": 16}
        batches = stateful.StatefulDataLoader(ds, collate_fn=collate, num_workers=workers, **options)
        batches.load_state_dict(state or {})
        sampler.set_epoch(epoch)
        return batches

    stopped = make(1)
    seen = ids(stopped, 3)
    resumed = make(1, stopped.state_dict())
    assert seen + ids(resumed) == ids(make(1))
    assert ids(make(2, resumed.state_dict())) == ids(make(2))


def test_any_sampler_and_collate_fn_will_do(large):
    ds = fc.open(large, features=["id", "image"])
    batches = loader(ds, 8, sampler=RandomSampler(ds), collate_fn=default_collate, num_workers=1)
    assert not hasattr(batches, "state_dict")
    held = list(batches)
    assert sorted(ids(held)) == list(range(120))
    assert all(torch.equal(batch["image"][:, -1, -1].long(), batch["id"]) for batch in held)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_that_is_held_is_never_overwritten(large, workers, shuffle):
    batches = loader(fc.open(large), 4, shuffle=shuffle, num_workers=workers, persistent_workers=workers > 0)
    views = []
    for step, batch in enumerate(batches):
        check_large(batch)
        if step % 5 == 0:
            views.append((ids([batch])[1], batch["image"][1].numpy()[3:]))
    held = list(batches)
    for batch in batches:
        batch["image"].fill_(-1)
    del batches
    gc.collect()
    assert all((view == n).all() for n, view in views)
    for batch in held:
        check_large(batch)


@linux
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_stay_as_they_are_in_forked_processes(large, workers):
    def check_later(batch):
        go.wait()
        check_large(batch)

    fork = multiprocessing.get_context("fork")
    go, children, mapped = fork.Event(), [], len(mapped_slabs())
    for step, batch in enumerate(loader(fc.open(large), 2, shuffle=True, num_workers=workers)):
        if 5 <= step < 20:  # more batches than a worker has slabs
            children.append(fork.Process(target=check_later, args=(batch,), daemon=True))
            children[-1].start()
        check_large(batch)
        assert len(mapped_slabs()) <= mapped + 10
    go.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 15


@linux
def test_workers_reuse_a_few_slabs_and_leave_none_behind(large):
    gc.collect()
    before, descriptors = len(mapped_slabs()), psutil.Process().num_fds()
    labels, slabs = [], set()
    for batch in loader(fc.open(large, features=["id", "image"]), 2, num_workers=2):
        labels.append(batch["id"])
        slabs.add(batch["image"].data_ptr())
        assert before < len(mapped_slabs()) <= before + 8
    assert len(labels) == 60
    assert len(slabs) <= 8
    del batch
    assert len(mapped_slabs()) == before
    assert psutil.Process().num_fds() <= descriptors + 8


@linux
@pytest.mark.parametrize("free", [0, 10 << 20])
def test_a_small_dev_shm_is_reported_at_the_start_and_does_no_harm(large, monkeypatch, free):
    usage = shutil.disk_usage("/dev/shm")._replace(total=64 << 20, free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    batches = iter(loader(fc.open(large), 16, num_workers=2))
    with pytest.warns(UserWarning, match=r"/dev/shm is too small.* need \d+ MB.*--shm-size=\d+m.*num_workers"):
        check_large(next(batches))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for batch in batches:
            check_large(batch)


def test_workers_without_posix_calls_use_torchs_sharing(large, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    held = list(loader(fc.open(large)[:40], 4, num_workers=1))
    assert ids(held) == list(range(40))
    for batch in held:
        assert batch["image"].is_shared()
        check_large(batch)


def test_a_used_loader_pickles_and_feeds_spawned_workers(large):
    used = loader(fc.open(large)[10:40], 4, shuffle=True)
    assert sorted(ids(used)) == list(range(10, 40))
    assert ids(pickle.loads(pickle.dumps(used))) == ids(used)
    held = list(loader(used.dataset, 4, num_workers=1, multiprocessing_context="spawn"))
    assert ids(held) == list(range(10, 40))
    for batch in held:
        check_large(batch)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_stock_loader_takes_a_view_that_the_parent_has_read(cache, method):
    view = fc.open(cache, features=["id", "fixed"]).filter(kind="rare")
    assert view[0]["id"] == view[view.key(0)]["id"] == 0
    batches = list(DataLoader(view, 4, shuffle=True, num_workers=1, multiprocessing_context=method))
    assert sorted(ids(batches)) == list(range(0, 203, 20))
    assert np.array_equal(torch.cat([batch["fixed"] for batch in batches]), [sample(n)["fixed"] for n in ids(batches)])
    assert view[1]["id"] == 20


def failing_at_nine(sample):
    return {**sample, "x": 1 / (sample["id"] - 9)}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_reaches_the_trainer_and_its_batch_is_not_counted(cache, workers):
    batches = loader(fc.open(cache, transform=failing_at_nine), 4, num_workers=workers)
    running = iter(batches)
    assert ids(running, 2) == list(range(8))
    with pytest.raises(ZeroDivisionError):
        next(running)
    assert batches.state_dict()["position"] == 8
    assert ids(running) == list(range(12, 203))


class Forwarding:
    """Changes each sample, and hands all other attributes on."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return {**self.dataset[index], "id": 1000 + index}


@pytest.mark.parametrize(
    "make",
    [
        lambda wrapper: loader(wrapper, 4),
        lambda wrapper: torch.utils.data.DataLoader(wrapper, 4, collate_fn=collate),
        lambda wrapper: torch.utils.data.DataLoader(torch.utils.data.Subset(wrapper, range(9)), 4, collate_fn=collate),
    ],
)
def test_a_wrappers_own_getitem_is_not_passed_over(ds, make):
    batch = next(iter(make(Forwarding(ds))))
    assert batch["id"].tolist() == [1000, 1001, 1002, 1003]
    assert batch["points_mask"].sum(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda ds: loader(ds), "batch_size is None"),
        (lambda ds: loader(ds, 0), "batch_size is 0"),
        (lambda ds: loader(ds, 4, shuffle=True, sampler=Sampler(ds)), "give shuffle to the sampler"),
        (lambda ds: loader(ds, 4, sampler=BudgetSampler(ds, "seconds", 40)), "Leave out batch_size"),
        (lambda ds: loader(ds, batch_sampler=Sampler(ds)), "single indices"),
        (lambda ds: loader(ds, 4, sampler=Sampler(ds[:9])), "for 9 samples"),
        (lambda ds: loader(ds, 4, collate_fn=list, concat="points"), "concat="),
        (lambda ds: loader(ds, 4, in_order=False), "in_order"),
        (lambda ds: list(loader(ds, 4, concat="pionts")), "no field 'pionts'"),
        (lambda ds: loader(ds[1:], 4).load_state_dict(loader(ds[:-1], 4).state_dict()), "another dataset"),
    ],
)
def test_mistakes_are_named(ds, make, words):
    with pytest.raises(fc.UsageError, match=words):
        make(ds)


def test_large_samples_are_decoded_in_threads_and_damage_is_still_named(tmp_path):
    fc.build(lambda n: {"image": np.full((300, 300), n, "f4")}, tmp_path, inputs=range(40), workers=1, codec="none")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        (batch,) = loader(fc.open(tmp_path), 40)
        assert torch.equal(batch["image"], torch.arange(40.0)[:, None, None].expand(40, 300, 300))
        with next(tmp_path.glob("shards/*/image/c.*")).open("r+b") as file:
            file.seek(25 * 360_004 + 7)
            file.write(b"\xff")
        with pytest.raises(fc.CorruptError, match="'25'"):
            next(iter(loader(fc.open(tmp_path), 40)))
    finally:
        torch.set_num_threads(threads)


def test_a_generator_is_not_silently_taken_for_the_seed(ds):
    with pytest.warns(UserWarning, match="Give seed="):
        loader(ds, 4, shuffle=True, generator=torch.Generator().manual_seed(1))


def raster(number):
    image = np.zeros((2, 200, 200), np.float32)
    image[number % 2, number] = number + 1
    return {"image": image}


def test_large_arrays_that_threads_decompress_keep_their_places(tmp_path):
    fc.build(raster, tmp_path, inputs=range(40), workers=0)
    order, before = list(range(39, -1, -2)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        (batch,) = loader(fc.open(tmp_path), 20, sampler=order)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(batch["image"], [raster(number)["image"] for number in order])


def test_a_worker_runs_the_given_init_and_collects_none_of_its_parents_objects():
    inherited = [[]]

    def begin(number):
        inherited[0].append(number)

    def look(_):
        return inherited[0], any(each is inherited for each in gc.get_objects())

    options = {"collate_fn": look, "worker_init_fn": begin, "multiprocessing_context": "fork"}
    batches = loader(range(2), 1, num_workers=2, **options)
    assert list(batches) == [([0], False), ([1], False)]
    assert batches.worker_init_fn is begin
    assert look(None) == ([], True)
