import copy
import itertools
import json
import math
import pickle
import re
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from tests.torch.conftest import tags

torch = pytest.importorskip("torch")

from featcache.torch import BudgetSampler, Sampler  # noqa: E402


def order(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def shares(dataset, ranks, **options):
    return [list(Sampler(dataset, rank=rank, num_replicas=ranks, **options)) for rank in range(ranks)]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def chi_squared_z(counts):
    """How many standard deviations these counts are from equally likely cells."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / math.sqrt(2 * freedom)


@given(st.integers(0, 60), st.integers(1, 9))
def test_validation_gives_every_sample_once(size, ranks):
    assert shares(range(size), ranks, shuffle=False) == [list(range(rank, size, ranks)) for rank in range(ranks)]
    assert sum(len(Sampler(range(size), shuffle=False, rank=r, num_replicas=ranks)) for r in range(ranks)) == size


@given(st.integers(0, 60), st.integers(1, 9), st.booleans())
def test_training_gives_all_ranks_the_same_count(size, ranks, drop_last):
    parts = shares(range(size), ranks, drop_last=drop_last)
    each = size // ranks if drop_last else math.ceil(size / ranks)
    assert {len(part) for part in parts} == {each}
    assert len(Sampler(range(size), drop_last=drop_last, rank=0, num_replicas=ranks)) == each
    assert len(set(flat(parts))) == min(size, each * ranks)


@pytest.mark.parametrize("size", [2**14, 2**14 + 1, 65_537, 200_000])
def test_an_epoch_is_a_permutation_on_any_number_of_ranks(size):
    alone = list(Sampler(range(size)))
    assert sorted(alone) == list(range(size))
    assert shares(range(size), 3, drop_last=True)[1] == alone[1 : size // 3 * 3 : 3]


def test_the_order_is_a_function_of_seed_and_epoch():
    sampler = Sampler(range(50), seed=3)
    first, second = order(sampler, 0), order(sampler, 1)
    assert first != second
    assert order(sampler, 0) == first == list(pickle.loads(pickle.dumps(Sampler(range(50), seed=3))))
    assert list(Sampler(range(50), seed=4)) not in (first, second)
    with pytest.warns(UserWarning, match="set_epoch"):
        assert list(sampler) == first


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_dataset_is_equally_likely(size):
    sampler = Sampler(range(size))
    counts = Counter(tuple(order(sampler, epoch)) for epoch in range(2400))
    assert len(counts) == math.factorial(size)
    assert chi_squared_z(list(counts.values())) < 4


def test_every_order_of_a_tiny_group_is_equally_likely(ds):
    sampler = Sampler(ds[:4], weights="balanced")
    counts = Counter(tuple(order(sampler, epoch)) for epoch in range(240))
    assert len(counts) == 24
    assert chi_squared_z(list(counts.values())) < 4


@pytest.mark.parametrize("size", [20_011, 2**18])
def test_a_large_shuffle_passes_the_tests_that_randperm_passes(size):
    def scores(first, second):
        def joint(a, b):
            coarse = np.bincount(a * 16 // size * 16 + b * 16 // size, minlength=256)
            return [chi_squared_z(coarse), chi_squared_z(np.bincount(a % 16 * 16 + b % 16, minlength=256))]

        rises = ((np.diff(first) > 0).sum() - (size - 1) / 2) / math.sqrt((size + 1) / 12)
        lags = [joint(first[:-lag], first[lag:]) for lag in (1, 2, 64, math.isqrt(size), math.isqrt(size) + 1)]
        return np.abs([rises, *joint(np.arange(size), first), *joint(first, second), *flat(lags)])

    sampler, random = Sampler(range(size)), torch.Generator().manual_seed(0)
    assert scores(*(torch.randperm(size, generator=random).numpy() for _ in range(2))).max() < 4.5
    assert scores(np.array(order(sampler, 0)), np.array(order(sampler, 1))).max() < 4.5
    assert scores(np.arange(size) * 7919 % size, np.arange(size)).max() > 4.5, "a mere stride must fail"


def test_a_trillion_samples_need_no_memory():
    tracemalloc.start()
    first = list(itertools.islice(Sampler(range(10**12), rank=5, num_replicas=8), 20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
    assert len(set(first)) == 20_000
    assert np.mean(first) == pytest.approx(5e11, rel=0.02)


PTY_SHELL = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "4242"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "4"}, [1, 5]),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}, [2, 5]),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, [0, 2, 4]),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, [0, 1, 2, 3, 4, 5]),
        # The shell of `srun -n 4 --pty bash` is task 0. An srun or a torchrun that is typed in it inherits its port.
        ({**PTY_SHELL, "SLURM_PROCID": "1"}, [1, 5]),
        ({**PTY_SHELL, "RANK": "1", "WORLD_SIZE": "2"}, [1, 3, 5]),
        ({"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "2", "SLURM_PROCID": "0"}, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_the_rank_is_found_when_it_is_needed(monkeypatch, variables, expected):
    sampler = Sampler(range(6), shuffle=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list(sampler) == expected
    assert len(Sampler(range(6), shuffle=False, num_replicas=1)) == 6


def test_task_0_of_what_may_be_a_terminal_reads_everything_and_says_so(monkeypatch):
    for name, value in PTY_SHELL.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match="task 0 of 4.*num_replicas=1.*unset SLURM_PTY_PORT"):
        assert list(Sampler(range(6), shuffle=False)) == list(range(6))


def test_of_the_builder_training_loads_only_the_rank_finder():
    code = "import sys, featcache.torch; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    building = [name for name in loaded if re.match(r"featcache\.(builder|pool|worker|inputs|ledger)\.", name)]
    assert building and all(name.startswith("featcache.builder.placement") for name in building)


def test_a_copy_has_a_place_of_its_own():
    sampler = Sampler(range(6))
    other = copy.copy(sampler)
    other.set_epoch(3)
    next(iter(other))
    assert (sampler.epoch, sampler.state_dict()["position"]) == (0, 0)
    assert (other.epoch, other.state_dict()["position"]) == (3, 1)


def test_repeats_go_to_different_ranks():
    parts = shares(range(120), 4, repeats=3)
    assert all(len(set(part)) == len(part) == 30 for part in parts)
    assert list(Counter(flat(parts)).values()) == [3] * 40
    assert Counter(flat(shares(range(120), 4, repeats=3, num_samples=360))) == dict.fromkeys(range(120), 3)


def test_a_long_epoch_goes_through_the_dataset_in_new_orders():
    indices = list(Sampler(range(20), num_samples=45))
    assert sorted(indices[:20]) == sorted(indices[20:40]) == list(range(20))
    assert indices[:20] != indices[20:40]


def test_weights_by_tag(ds):
    def kinds(indices):
        return Counter(tags(index)["kind"] for index in indices)

    balanced = flat(shares(ds, 2, weights="balanced", by="kind", num_samples=330))
    assert kinds(balanced) == {"rare": 110, "some": 110, "common": 110}
    assert {balanced.count(index) for index in range(0, 203, 20)} == {10}
    assert len({index for index in balanced if tags(index)["kind"] == "common"}) == 110
    assert len(kinds(balanced[:30])) == 3
    weights = {"rare": 0, "some": 3, "common": 1}
    assert kinds(Sampler(ds, weights=weights, by="kind", num_samples=400)) == {"some": 300, "common": 100}


def test_a_share_below_one_draw_is_not_lost(ds):
    sampler = Sampler(ds, weights={"rare": 1, "some": 0, "common": 39}, by="kind", num_samples=10)
    rare = sum(index % 20 == 0 for epoch in range(200) for index in order(sampler, epoch))
    assert 30 < rare < 70


def test_weights_by_cache_beyond_what_weighted_random_sampler_takes():
    class Two:
        def __len__(self):
            return 2**24 + 1000

        def locate(self, indices):
            return indices >= 2**24, None

    drawn = np.array(list(itertools.islice(Sampler(Two(), weights=[3, 1]), 20_000)))
    assert (drawn >= 2**24).mean() == pytest.approx(0.25, abs=0.015)
    assert drawn[drawn < 2**24].mean() == pytest.approx(2**23, rel=0.02)
    assert drawn.max() < 2**24 + 1000


def test_weights_mix_the_caches_of_a_concat(ds):
    indices = list(Sampler(fc.concat([ds[:150], ds[150:160]]), weights=[1, 3]))
    assert Counter(index >= 150 for index in indices) == {False: 40, True: 120}


def test_a_window_reads_few_shards_at_a_time(ds):
    view = ds.subset(np.random.default_rng(0).permutation(200))
    shard = view.locate(np.arange(200))[1]
    assert len(set(shard)) >= 10
    parts = shares(view, 2, window=2)
    assert sorted(flat(parts)) == list(range(200))
    for part in parts:
        for lane in (shard[part[0::2]], shard[part[1::2]]):
            assert (np.diff(lane) != 0).sum() == len(set(lane)) - 1, "a lane finishes a shard before the next"
    assert len(set(shard[parts[0]]) & set(shard[parts[1]])) <= 3
    sampler = Sampler(ds, window=1)
    visits = [list(dict.fromkeys(ds.locate(order(sampler, epoch))[1])) for epoch in (0, 1)]
    assert visits[0] != visits[1]
    assert (np.diff(order(sampler, 0)) == 1).mean() < 0.4


@settings(max_examples=60)
@given(size=st.integers(1, 203), worlds=st.lists(st.integers(1, 5), min_size=2, max_size=3), data=st.data())
def test_resuming_on_other_ranks_gives_what_is_left(cache, size, worlds, data):
    view, window = fc.open(cache)[:size], data.draw(st.sampled_from([None, 2]))
    state, seen = None, []
    for turn, ranks in enumerate(worlds, 1):
        left, now = size - len(seen), []
        steps = None if turn == len(worlds) else data.draw(st.integers(0, left // ranks))
        for rank in range(ranks):
            sampler = Sampler(view, window=window, rank=rank, num_replicas=ranks)
            sampler.load_state_dict(state) if state else None
            sampler.set_epoch(2)
            now += itertools.islice(sampler, steps)
        assert not set(now) & set(seen)
        state, seen = json.loads(json.dumps(sampler.state_dict())), seen + now
    assert set(seen) == set(range(size))
    assert len(seen) - size < worlds[-1]


@pytest.mark.parametrize(
    "make",
    [
        lambda ds: Sampler(ds, repeats=3),
        lambda ds: Sampler(ds, weights="balanced", by="kind"),
        lambda ds: Sampler(ds, shuffle=False),
        lambda ds: BudgetSampler(ds, "seconds", 40),
    ],
)
def test_a_resumed_pass_is_the_rest_and_the_next_is_whole(ds, make):
    whole, stopped, resumed = order(make(ds), 3), make(ds), make(ds)
    stopped.set_epoch(3)
    assert list(itertools.islice(stopped, 7)) == whole[:7]
    resumed.load_state_dict(stopped.state_dict())
    assert len(resumed) == len(whole)
    assert list(resumed) == whole[7:]
    assert order(resumed, 4) == order(make(ds), 4)


def test_a_state_from_elsewhere_is_refused(ds):
    state = Sampler(ds[:100]).state_dict()
    for other, words in [
        (Sampler(ds[100:200]), "dataset was"),
        (Sampler(ds), "samples was 100 and is 203"),
        (Sampler(ds[:100], seed=1), "seed was 0 and is 1"),
        (Sampler(ds[:100], window=2), "window was None and is 2"),
        (BudgetSampler(ds[:100], "seconds", 40), "sampler was 'Sampler'"),
    ]:
        with pytest.raises(fc.UsageError, match=words):
            other.load_state_dict(state)
    for broken in (None, {}, {**state, "position": 101}, {**state, "position": -1}, {**state, "ranks": 0}):
        with pytest.raises(fc.UsageError, match="state"):
            Sampler(ds[:100]).load_state_dict(broken)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 2, "num_replicas": 2}, "no rank 2 among 2"),
        ({"num_replicas": 2}, "Give rank="),
        ({"repeats": 0}, "repeats is 0"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"shuffle": False, "repeats": 2}, "need shuffle=True"),
        ({"by": "kind"}, "needs weights"),
        ({"weights": {"rare": 1}}, 'by="TAG"'),
        ({"weights": [1.0] * 203}, "203 weights"),
        ({"weights": [float("nan")]}, "finite"),
        ({"weights": {"rare": 1}, "by": "kind"}, "no share for kind = 'some', 'common'"),
        ({"weights": {"rare": 1, "some": 1, "common": 1, "rar": 1}, "by": "kind"}, "No sample has kind = 'rar'"),
        ({"weights": {"rare": 1, "some": -1, "common": 1}, "by": "kind"}, "none below 0"),
        ({"weights": "balanced", "by": "knid"}, "knid"),
        ({"weights": "balanced", "window": 2}, "either window or weights"),
    ],
)
def test_bad_options_are_named(ds, options, words):
    with pytest.raises(fc.Error, match=words):
        list(Sampler(ds, **options))


def test_options_that_need_a_cache_say_so():
    with pytest.raises(fc.UsageError, match="window= needs a featcache Dataset"):
        Sampler(range(5), window=2)


@settings(max_examples=40)
@given(size=st.integers(0, 203), budget=st.floats(11, 300), ranks=st.integers(1, 6), shuffle=st.booleans())
def test_budget_batches_fit_and_cover_the_dataset(cache, size, budget, ranks, shuffle):
    view = fc.open(cache)[:size]
    samplers = [
        BudgetSampler(view, "seconds", budget, shuffle=shuffle, rank=r, num_replicas=ranks) for r in range(ranks)
    ]
    parts = [list(sampler) for sampler in samplers]
    assert [len(part) for part in parts] == [len(sampler) for sampler in samplers]
    batches = flat(parts)
    assert all(0 < len(batch) * max(tags(i)["seconds"] for i in batch) <= budget for batch in batches)
    divisible = max(map(len, batches), default=2) > 1
    if shuffle or divisible:
        assert len({len(part) for part in parts}) == 1
    assert (sorted if divisible or not shuffle else lambda x: sorted(set(x)))(flat(batches)) == list(range(size))


def test_budget_batches_are_full_similar_and_new_each_epoch(ds):
    sampler = BudgetSampler(ds, "seconds", 40)
    first, second = order(sampler, 0), order(sampler, 1)
    assert len(first) == len(second)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 2
    seconds = [[tags(index)["seconds"] for index in batch] for batch in first]
    assert sum(map(sum, seconds)) > 0.9 * sum(len(batch) * max(batch) for batch in seconds)
    assert sum(map(sum, seconds)) > 0.8 * 40 * len(first)
    assert abs(np.corrcoef(np.arange(len(first)), list(map(max, seconds)))[0, 1]) < 0.5


def test_a_budget_epoch_resumes_on_other_ranks(ds):
    before = [BudgetSampler(ds, "seconds", 40, rank=rank, num_replicas=4) for rank in range(4)]
    seen = flat(flat(itertools.islice(sampler, 3) for sampler in before))
    after = [BudgetSampler(ds, "seconds", 40, rank=rank, num_replicas=2) for rank in range(2)]
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    assert sorted(seen + flat(flat(after))) == list(range(203))


@pytest.mark.parametrize(
    ("tag", "budget", "words"),
    [("seconds", 10.95, "Raise the budget"), ("kind", 10, "not numeric"), ("seconds", 0, "budget is 0")],
)
def test_a_budget_that_cannot_be_kept_is_refused(ds, tag, budget, words):
    with pytest.raises(fc.UsageError, match=words):
        BudgetSampler(ds, tag, budget)
