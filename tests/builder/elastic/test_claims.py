"""Claims against sets of points, with four points to an input."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from featcache.builder.elastic import line, policy
from featcache.builder.elastic.board import Beat, Board, Claims, State
from featcache.builder.elastic.claimed import Claimed
from featcache.ledger.spans import Spans
from featcache.pool.tally import Tally
from featcache.storage import open_store
from featcache.worker.protocol import WHOLE, Work

INPUTS = 12
QUARTER = WHOLE // 4
masks = st.lists(st.booleans(), min_size=INPUTS, max_size=INPUTS).map(np.array)
quarters = st.sets(st.integers(0, 4 * INPUTS - 1))


def spans(points):
    return Spans.union(Spans.between(point * QUARTER, (point + 1) * QUARTER) for point in points)


def points(some):
    every = np.arange(4 * INPUTS)
    return set(every[some.holds(every * QUARTER)].tolist())


@given(masks, quarters, st.integers(1, 9), st.integers(0, 4), st.floats(0, 0.99), st.data())
def test_an_idle_node_claims_free_work_and_nothing_of_another_node(left, claimed, nodes, lead, position, data):
    splits = data.draw(st.booleans())
    claimed = claimed if splits else {point // 4 * 4 + k for point in claimed for k in range(4)}
    unclaimed = ~spans(claimed)
    free = line.of_inputs(left) & unclaimed
    crowd = policy.Crowd(nodes, data.draw(st.integers(1, nodes)), position)
    follows = data.draw(st.sampled_from([None, *spans(claimed).ends.tolist(), *range(0, INPUTS * WHOLE, WHOLE)]))
    claim = policy.choose(free, unclaimed, crowd, policy.Appetite(2, lead * WHOLE, follows), splits=splits)
    assert bool((claim & free).length) == bool(free.length)
    assert not (claim & spans(claimed)).length
    shared = {point // 4 for point in claimed}
    assert all(bound % WHOLE == 0 or bound // WHOLE in shared for bound in [*claim.starts, *claim.ends])


@given(masks, quarters, st.lists(st.tuples(st.sampled_from(["take", "back", "release"]), st.integers(1, 5))))
def test_claimed_work_is_taken_or_released_exactly_once(left, claim, steps):
    wanted = {point for point in claim if left[point // 4]}
    claimed = Claimed(
        left, Tally(np.ones(INPUTS)), lambda place: Work(place, "", None, False, 0, 0, 0, 0), lambda: None
    )
    claimed.add(spans(claim), line.of_inputs(left))
    taken, released = [], []
    for step, count in steps:
        if step == "take":
            taken += claimed.take(count, is_new=False)
        elif step == "back":
            claimed.give_back(taken[-count:])
            del taken[-count:]
        else:
            released += points(claimed.release(count))
    while len(claimed):
        taken += claimed.take(3, is_new=False)
    done = [point for unit in taken for point in points(line.of_units([unit]))]
    assert sorted(done + released) == sorted(wanted)
    assert points(claimed.held) & wanted == set(done)


def test_a_slow_node_gives_up_most_and_takes_nothing_from_a_fast_one():
    slow, fast = Beat(starved=2, step=10, longest=10), Beat(starved=2, step=1, longest=1)
    assert policy.units_to_release(110, slow, 2, [fast]) == 100
    assert policy.units_to_release(1, fast, 2, [slow]) == 0
    assert policy.units_to_release(1, fast, 64, [fast]) == 1
    assert (policy.should_yield(slow, [fast]), policy.should_yield(fast, [slow, fast])) == (True, False)
    assert policy.is_overdue(0.1, slow, [fast])
    assert [policy.is_overdue(age, fast, [fast]) for age in (0.1, 2.5, 3.5)] == [False, False, True]


def test_the_board_trusts_no_file_time_and_passes_over_strangers(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("featcache.builder.elastic.board.time.monotonic", lambda: now[0])
    store = open_store(tmp_path)
    beat = Beat(State.SETTLED, 3, 1000, 2.0, 0.25, 0.5)
    one, other = (Board(store, "plan", run * 8, lambda: beat) for run in "ab")
    one.beat()
    one.post(Claims(spans({0, 1, 9}), spans({20})))
    (tmp_path / "claims/plan/.DS_Store").touch()

    def seen_at(seconds):
        now[0] = seconds
        other.look()
        return other.peers["a" * 8]

    peer = seen_at(1e9)
    assert (peer.beat, points(peer.claims.held), points(peer.claims.offered)) == (beat, {0, 1, 9}, {20})
    assert not seen_at(1e9 + 10).is_gone
    assert seen_at(1e9 + 12).is_gone
    one.beat()
    assert not seen_at(1e9 + 15).is_gone
    one.leave()
    assert seen_at(1e9 + 15).is_gone
