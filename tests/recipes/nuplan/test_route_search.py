"""The search between roadblocks, against one that follows planTF's rule to the letter and takes exponential time."""

from hypothesis import given
from hypothesis import strategies as st

from featcache.recipes.nuplan.features.route import _search

BLOCKS = st.integers(0, 7)


def to_the_letter(edges, start, goals, longest):
    """Breadth-first with no visited set. At each depth, a block's latest parent wins."""
    level, parents = [start], {}
    for depth in range(longest):
        for block in level:
            if block in goals:
                path = [block]
                for earlier in range(depth, 0, -1):
                    path.insert(0, parents[path[0], earlier])
                return path
        steps = [(block, child) for block in level for child in edges.get(block, ())]
        parents.update({(child, depth + 1): block for block, child in steps})
        level = [child for _, child in steps]
    return []


@given(
    st.lists(st.lists(BLOCKS, max_size=3, unique=True), min_size=8, max_size=8),
    st.sets(st.integers(1, 7), min_size=1, max_size=2),
    st.integers(1, 6),
)
def test_it_finds_the_same_path(children, goals, longest):
    edges = dict(enumerate(children))
    assert _search(edges, 0, goals, longest) == to_the_letter(edges, 0, goals, longest)


def test_a_parent_that_is_queued_twice_counts_at_its_later_place():
    edges = {0: [1, 2], 1: [3, 4], 2: [3], 3: [5], 4: [5]}
    assert _search(edges, 0, [5], 4) == [0, 2, 3, 5]


def test_a_search_that_fails_ends_soon():
    assert _search({block: list(range(9)) for block in range(9)}, 0, [99], 30) == []
