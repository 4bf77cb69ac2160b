"""Looks, passes that overlap, and the state of a sampler that another DataLoader draws from, in one process."""

import itertools
import multiprocessing
import warnings

import pytest

import featcache as fc

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader, RandomSampler  # noqa: E402

from featcache.torch import BudgetSampler, Sampler, collate, loader  # noqa: E402
from tests.torch.test_loader import epoch_order, ids  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error:::featcache.torch.passes.watch",
    "error:.*passes in a row",
    "ignore:This DataLoader will",
    "ignore:.*set_vital",
)
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]


def stock(ds, **options):
    return DataLoader(ds, 16, sampler=Sampler(ds), collate_fn=collate, **options)


def test_a_loop_of_looks_is_warned_and_goes_through_the_data(ds):
    batches = loader(ds, 16, shuffle=True)
    assert [ids(batches, 1) for _ in range(3)] == [epoch_order(ds, 0)[:16]] * 3
    with pytest.warns(UserWarning, match="Keep one iterator"):
        seen = ids(batches, 1)
    seen += [number for _ in range(12) for number in ids(batches, 1)]
    assert sorted(seen) == list(range(203))


@pytest.mark.parametrize("looks", [1, 2, 3, 6, 40])
def test_looks_on_one_rank_keep_the_ranks_together(ds, looks):
    first, second = (loader(ds[:200], 16, shuffle=True, rank=rank, num_replicas=2) for rank in (0, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error" if looks < 3 else "ignore")
        for _ in range(looks):
            next(iter(first))
        running = iter(first)
    seen = ids(running, 2)
    resumed = loader(ds[:200], 16, shuffle=True, rank=0, num_replicas=2)
    resumed.load_state_dict(first.state_dict())
    assert set(seen + ids(resumed)) == set(epoch_order(ds[:200], 0)[::2])
    assert sorted(seen + ids(running) + ids(second)) == list(range(200))
    assert ids(first) == epoch_order(ds[:200], 1)[::2]


def test_validation_may_be_looked_at_for_ever(ds):
    batches = loader(ds, 4)
    assert [ids(batches, 1) for _ in range(6)] == [[0, 1, 2, 3]] * 6


def test_a_loop_of_looks_at_a_stock_loader_is_warned(ds):
    batches = stock(ds)
    with pytest.warns(UserWarning, match="Keep one iterator"):
        for _ in range(4):
            next(iter(batches))


@pytest.mark.parametrize(
    ("kind", "options"), [*(("loader", each) for each in WORKERS), *(("stock", each) for each in WORKERS[:2])]
)
def test_a_look_in_mid_epoch_changes_nothing(ds, kind, options):
    batches = stock(ds, **options) if kind == "stock" else loader(ds, 16, shuffle=True, **options)
    seen = []
    for step, batch in enumerate(batches):
        seen += ids([batch])
        if step % 3 == 0:
            next(iter(batches))
        state = batches.sampler.state_dict()
        assert (batches.sampler.epoch, state["epoch"], state["position"]) == (0, 0, len(seen))
    assert seen == epoch_order(ds, 0)
    if kind == "loader":
        assert ids(batches) == epoch_order(ds, 1)


@pytest.mark.parametrize("sampler", [Sampler, RandomSampler])
def test_passes_that_overlap_share_persistent_workers(ds, sampler):
    before = set(multiprocessing.active_children())
    batches = loader(ds, 16, sampler=sampler(ds), **WORKERS[2])
    for side in zip(*zip(batches, batches)):
        assert sorted(ids(side)) == list(range(203))
    assert len(set(multiprocessing.active_children()) - before) == 2


@pytest.mark.filterwarnings("ignore:This state counts the one batch")
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("steps", [1, 5, 12])
def test_a_samplers_state_ignores_a_stock_loaders_prefetch(ds, options, steps):
    before = set(multiprocessing.active_children())
    stopped = stock(ds, **options)
    seen = ids(stopped, steps)
    state = stopped.sampler.state_dict()
    del stopped
    assert set(multiprocessing.active_children()) <= before, "the sampler keeps no worker alive"
    resumed = stock(ds, **options)
    resumed.sampler.load_state_dict(state)
    assert seen + ids(resumed) == epoch_order(ds, 0)
    with pytest.warns(UserWarning, match="repeating the order"):
        assert ids(resumed) == epoch_order(ds, 0)


def test_a_budget_samplers_state_does_too(ds):
    stopped, resumed = BudgetSampler(ds, "seconds", 60), BudgetSampler(ds, "seconds", 60)
    seen = ids(DataLoader(ds, batch_sampler=stopped, collate_fn=collate, num_workers=1), 3)
    resumed.load_state_dict(stopped.state_dict())
    assert seen + list(itertools.chain(*resumed)) == list(itertools.chain(*BudgetSampler(ds, "seconds", 60)))


@pytest.mark.parametrize("workers", [0, 1])
def test_fabric_counts_the_epochs_of_a_stateful_loader(ds, workers):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1)
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        own = stateful.StatefulDataLoader(ds, 16, sampler=Sampler(ds), collate_fn=collate, num_workers=workers)
        return own, fabric.setup_dataloaders(own)

    stopped, wrapped = make()
    assert [ids(wrapped, 2) for _ in range(2)] == [epoch_order(ds, epoch)[:32] for epoch in range(2)]
    in_epoch_1 = stopped.state_dict()
    assert ids(wrapped) == epoch_order(ds, 2)
    for state, passes in [(in_epoch_1, epoch_order(ds, 1)[32:]), (stopped.state_dict(), epoch_order(ds, 3))]:
        resumed, wrapped = make()
        resumed.load_state_dict(state)
        assert ids(wrapped) == passes
    assert ids(wrapped) == epoch_order(ds, 4)


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_look_in_mid_epoch_loses_nothing_under_a_wrapper(ds, library, options):
    module = pytest.importorskip(library)
    own = stock(ds, **options)
    if library == "accelerate":
        batches = module.Accelerator(cpu=True).prepare(own)
    else:
        batches = module.Fabric(accelerator="cpu", devices=1).setup_dataloaders(own)
    assert ids(batches, 2) == epoch_order(ds, 0)[:32]
    running = iter(batches)
    seen = ids(running, 5)
    if "persistent_workers" in options:
        with pytest.warns(UserWarning, match="Use a second loader"):
            next(iter(batches))
        assert set(seen + ids(running)) == set(range(203))
    else:
        next(iter(batches))
        assert (own.sampler.epoch, own.sampler.state_dict()["position"]) == (1, 80)
        assert seen + ids(running) == epoch_order(ds, 1)
    assert ids(batches) == epoch_order(ds, 2)
    assert (own.sampler.epoch, own.sampler.state_dict()["position"]) == (3, 0)


@pytest.mark.parametrize("make", [stock, lambda ds: loader(ds, 16, shuffle=True)])
def test_a_state_that_counts_a_look_says_so(ds, make):
    batches = make(ds)
    running = iter(batches)
    next(running)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        state = batches.sampler.state_dict()
    del running
    with pytest.warns(UserWarning, match="save before you peek"):
        assert batches.sampler.state_dict() == state


@pytest.mark.parametrize(("epochs", "sets_epoch", "warns"), [(1, False, True), (1, True, False), (2, False, False)])
def test_a_new_loader_for_each_epoch_is_told_that_it_repeats_the_order(tmp_path, epochs, sets_epoch, warns):
    fc.build(lambda n: {"n": n}, tmp_path, inputs=range(9), workers=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for turn in range(3):
            batches = loader(fc.open(tmp_path), 3, shuffle=True)
            if sets_epoch:
                batches.set_epoch(turn)
            assert sum(len(batch["n"]) for _ in range(epochs) for batch in batches) == 9 * epochs
    assert any("each new loader starts at epoch 0" in str(each.message) for each in caught) == warns


def test_accelerate_warns_if_it_skips_batches_after_a_loaded_position(ds):
    accelerate = pytest.importorskip("accelerate")
    batches = loader(ds[:40], 4, shuffle=True)
    prepared = accelerate.Accelerator(cpu=True).prepare(batches)
    batches.load_state_dict({**batches.state_dict(), "position": 8})
    with pytest.warns(UserWarning, match="skips as many batches again"):
        assert len(list(accelerate.skip_first_batches(prepared, 2))) == 6
