"""The ledger and the revision rule, against a model that knows nothing of ranges or columns."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.builder.stored import row_at
from featcache.format.document import unpack_texts
from featcache.format.receipt import Entry
from featcache.ledger.ledger import ledger_of
from featcache.ledger.revisions import Reviser, revise
from featcache.ledger.shares import Share
from tests.ledger import model
from tests.ledger.histories import NAMES, TIMELESS, TOKENS, histories, manifests, mostly, plan_of, plans

many = settings(max_examples=300)
contexts = st.sampled_from([None, "", "other"])


def positions(ledger, spans, place):
    start, end = ledger.line[place : place + 2]
    return set(np.flatnonzero(spans.holds(np.arange(start, end))).tolist())


@many
@given(plans(), histories(), contexts, manifests())
def test_what_is_done_failed_and_left(plan, receipts, context, served):
    ledger = ledger_of(plan, receipts, None if context is None else [context], served)
    inputs = model.read(plan, receipts, context, served)
    for place, one in enumerate(inputs):
        assert (ledger.inputs.revision[place], ledger.inputs.origin[place]) == (one.revision, one.origin)
        assert (ledger.inputs.stale[place], ledger.done[place], ledger.tried[place]) == (one.stale, one.done, one.tried)
        assert positions(ledger, ledger.built, place) == one.built
        tags = ledger.tag_pieces.within(ledger.built)
        for at in one.built:
            found = row_at(tags, ledger.line[place] + at)
            assert (ledger.receipts[found.receipt].id, found.row) in one.tags[at]
        alone = np.arange(len(plan)) == place
        counts = ledger.counts(alone)
        assert (*counts[:4], counts.failures) == (1, not one.tried, len(one.built), len(one.skipped), len(one.failures))
        failures = list(ledger.failures(alone))
        assert len(failures) == len(one.failures)
        assert all((found.key, found.cause.line) in known for found, known in zip(failures, one.failures))


@many
@given(plans(), histories(), manifests())
def test_each_sample_has_one_row_that_truly_holds_it(plan, receipts, manifest):
    ledger, inputs = ledger_of(plan, receipts, None, manifest), model.read(plan, receipts, None, manifest)
    for producer, pieces in zip(plan.producers, ledger.pieces):
        served = [
            (point, (ledger.receipts[receipt].id, row + point - start))
            for start, end, receipt, row in zip(*pieces)
            for point in range(start, end)
        ]
        known = {
            ledger.line[place] + position: rows
            for place, one in enumerate(inputs)
            for position, rows in one.rows[producer.id].items()
        }
        assert [point for point, _ in served] == sorted(known)
        assert all(row in known[point] for point, row in served)


def four(strategy):
    return st.lists(strategy, min_size=4, max_size=4).map(lambda values: np.array(values, np.int64))


def opening_of(plan, receipts, tokens, owners, **flags):
    inputs = SimpleNamespace(change_tokens=tokens, sizes=plan.sizes, names=NAMES, timeless_token=TIMELESS)
    reviser = Reviser("", "", 0, 3, **flags)
    return revise(ledger_of(plan, receipts), inputs, Share(owners == 0, owners, None), reviser, []).opening


@many
@given(
    histories(),
    st.one_of(four(mostly(*TOKENS)), four(mostly(3 << 32, *TOKENS))),
    four(st.integers(0, 2)),
    st.sampled_from(["", "keep", "rebuild"]),
)
def test_which_inputs_get_a_new_revision(receipts, tokens, owners, flag):
    plan, flags = plan_of(NAMES, ["p", "q"]), {"keep": flag == "keep", "rebuild": flag == "rebuild"}
    expected = model.revise(model.read(plan, receipts), tokens.tolist(), owners.tolist(), 0, **flags)
    if expected is None:
        with pytest.raises(fc.BuildError, match="probably copied"):
            opening_of(plan, receipts, tokens, owners, **flags)
        return
    opening = opening_of(plan, receipts, tokens, owners, **flags)
    opened = dict(zip(unpack_texts(opening.names), map(Entry._make, opening.entries))) if opening else {}
    assert {NAMES.index(name): entry.revision for name, entry in opened.items()} == expected
    assert all(entry.change_token == tokens[NAMES.index(name)] and not entry.listed for name, entry in opened.items())
