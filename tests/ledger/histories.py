"""Random plans and receipts, small enough that revisions, listings and rows collide all the time."""

import numpy as np
from hypothesis import strategies as st

from featcache.format import document
from featcache.format.chunks.codec import Codec
from featcache.format.encoding.array_writer import Written
from featcache.format.plan import UNLISTED, Identity, Plan, Selection
from featcache.format.receipt import LISTING, UNKNOWN, Entry, Outcome, Receipt, table
from featcache.format.shard import Array
from featcache.ledger.served import Stretches

NAMES = ["a", "b", "c", "d"]
SIZE = 10
TIMELESS = 9 << 32
TOKENS = [1 << 32, (1 << 32) + 1, 2 << 32, 0, TIMELESS]  # a file; with other companions; with another time; an item


def mostly(usual, *others):
    return st.sampled_from([usual] * 4 * len(others) + list(others))


def plan_of(names, producers, selection=None):
    identities = [Identity(producer, "", {}, [], producer) for producer in producers]
    return Plan("job", identities, document.pack_texts(names), np.full(len(names), SIZE, np.int64), selection)


@st.composite
def plans(draw):
    names = draw(st.permutations(NAMES))[: draw(st.integers(1, 3))]
    selection = None
    if draw(mostly(False, True)):
        chosen = [sorted(draw(st.sets(st.integers(0, 3)))) for _ in names]
        selection = Selection(
            np.array([len(some) for some in chosen], np.int64),
            np.array([position for some in chosen for position in some], np.uint32),
            np.array([draw(mostly(3, 2, UNLISTED)) for _ in names], np.int64),
        )
    return plan_of(names, draw(st.sampled_from([["p"], ["p", "q"]])), selection)


@st.composite
def entries(draw):
    listed = draw(mostly(3, 0, 1, 2, 4))
    stamp = draw(mostly(0, 1, 2)), draw(st.sampled_from([0, 0, 1, 2])), draw(mostly(SIZE, 11)), draw(mostly(*TOKENS))
    closed = draw(mostly(1, 0) if listed == 3 else mostly(0, 1))
    retags = draw(mostly(0, 1, 2))
    pairing = draw(mostly(listed, UNKNOWN, 50))
    return Entry(*stamp, listed, listed + draw(mostly(0, 100)), closed, pairing, retags)


@st.composite
def receipts(draw, name):
    producers = draw(mostly(["p", "q"], ["p"], ["old", "q"], ["old"]))
    names = draw(st.lists(st.sampled_from(NAMES), max_size=4))
    said = [draw(entries()) for _ in names]
    spans, outcomes = [], []
    for number, entry in enumerate(said):
        for position in [LISTING, *range(entry.listed)]:
            fate = draw(mostly("none", "failed") if position == LISTING else mostly("row", "none", "skipped", "failed"))
            if fate == "row" and spans and spans[-1][0] == number and sum(spans[-1][1:]) == position:
                spans[-1][2] += 1
            elif fate == "row":
                spans.append([number, position, 1])
            elif fate != "none":
                producer = draw(st.integers(-1, len(producers) - 1))
                outcomes.append(Outcome(number, position, producer, fate == "failed", len(outcomes)))
    stored = draw(mostly(producers, producers[:1], [])) if spans else []
    return Receipt(
        name,
        producers,
        draw(mostly("", "other")),
        document.pack_texts(names),
        table(said, len(Entry._fields)),
        table(spans, 3),
        [Written(Array(each, each, each, "record", "", (), Codec()), 1000, {}, {}) for each in stored],
        outcomes=table(outcomes, len(Outcome._fields)),
        causes=[(f"cause {name} {number}", "") for number in range(len(outcomes))],
        failed_keys=[f"key {name} {number}" for number, outcome in enumerate(outcomes) if outcome.failed],
    )


@st.composite
def histories(draw):
    """Receipts in any order, with perhaps one that gives up some rows."""
    found = [draw(receipts(f"r{number}")) for number in range(draw(st.integers(0, 4)))]
    void = st.tuples(st.sampled_from(["r0", "r1"]), st.sampled_from("pq"), st.integers(0, 2), st.integers(2, 5))
    return draw(st.permutations([*found, Receipt("void", [], voids=draw(st.lists(void, max_size=2)))]))


class Manifest(frozenset):
    """In place of a `Served`: any (shard, producer, row), where no producer stands for replaced tags."""

    def rows_of(self, producer, receipts):
        starts = [
            start + row
            for start, receipt in zip(receipts.row_bounds, receipts)
            for row in range(receipt.rows)
            if (receipt.id, producer, row) in self
        ]
        starts = np.array(starts, np.int64)
        return Stretches(starts, starts + 1, starts)

    def replaced_tags(self, receipts):
        return self.rows_of(None, receipts)


@st.composite
def manifests(draw):
    shards = draw(st.sets(st.sampled_from(["r0", "r1", "r2", "r3"]), max_size=2))
    producers, first = draw(mostly(["p", "q", None], ["p"])), draw(mostly(0, 1))
    return Manifest((shard, producer, row) for shard in shards for producer in producers for row in range(first, 16))
