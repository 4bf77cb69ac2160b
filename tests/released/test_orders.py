"""A run that release 1 began goes on with the same samples in the same order. If one of these fails, mend the code."""

import json

import pytest

from tests.released import cases

pytest.importorskip("torch")

ORDERS = json.loads((cases.STORED / "orders.json").read_text())
STATES = json.loads((cases.STORED / "states.json").read_text())
MAKERS = {"sampler": cases.sampler_of, "loader": cases.loader_of}


@pytest.mark.parametrize("name", ORDERS)
def test_a_sampler_gives_the_released_order(name):
    for stored in ORDERS[name]:
        assert cases.order_of(name, stored["epoch"], stored["ranks"]) == stored["order"]


@pytest.mark.parametrize("case", STATES)
def test_a_released_state_gives_the_rest_of_its_epoch_on_any_number_of_ranks(case):
    kind, name = case.split()
    for ranks, rest in enumerate(STATES[case]["rests"], start=1):
        assert cases.rest_of(MAKERS[kind], name, STATES[case]["state"], ranks) == rest


@pytest.mark.parametrize("case", STATES)
def test_a_state_still_says_what_the_released_one_did(case):
    kind, name = case.split()
    assert cases.state_of(MAKERS[kind], name).items() >= STATES[case]["state"].items()
