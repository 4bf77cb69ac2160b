"""Which node builds which input."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from featcache.ledger.shares import owners

weights = st.lists(st.integers(1, 1000), min_size=1, max_size=200)


@given(weights, st.integers(1, 12))
def test_few_inputs_go_heaviest_first_to_the_node_with_least(sizes, nodes):
    sizes = sizes[: 16 * nodes]
    loads, expected = dict.fromkeys(range(nodes), 0), {}
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        expected[place] = min(loads, key=loads.get)
        loads[expected[place]] += sizes[place]
    assert dict(enumerate(owners(np.array(sizes, float), nodes).tolist())) == expected


@given(weights, st.integers(1, 12), st.integers(1, 20))
def test_every_input_has_one_node_and_the_loads_are_even(sizes, nodes, times):
    sizes = np.array(sizes * times, float)
    ranks = owners(sizes, nodes)
    assert len(ranks) == len(sizes) and set(ranks.tolist()) <= set(range(nodes))
    loads = np.bincount(ranks, sizes, nodes)
    assert loads.max() - loads.min() <= sizes.max() + sizes.sum() / (16 * nodes) + 1e-6
    assert np.count_nonzero(np.diff(ranks)) < 16 * nodes  # neighbours stay together
