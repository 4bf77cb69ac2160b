"""The schema of what is written to one array."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from featcache.format.chunks.values import DTYPES, Path, Structure, walk
from featcache.format.schema import EMPTY_LIST, NUMERIC, Leaf, Schema, merge

_KINDS = {"numbers": "list", "bigint": "int"}


def _number_lists(structure: Structure, steps: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """Lists such as [0, 1.5], which are stored number by number, yet are lists of numbers. Steps are as in `walk`."""
    if structure[0] not in ("dict", "list", "tuple"):
        return
    children = structure[-1]
    kinds = {child[0] for child in children}
    if structure[0] == "list" and len(kinds) > 1 and kinds <= {"bool", "int", "float"}:
        yield steps, Leaf(NUMERIC, "float64" if "float" in kinds else "int64", (len(children),), (len(children),))
        return
    for place, child in enumerate(children):
        yield from _number_lists(child, (*steps, structure[1][place] if structure[0] == "dict" else (place,)))


def _place_and_form(found: tuple[Path, Structure]) -> tuple[Path, Path, Structure]:
    """The steps to a node's parent; its own step, if any, with None for a place in a list; and the node."""
    steps, node = found
    return steps[:-1], (None,) if steps and isinstance(steps[-1], tuple) else steps[-1:], node


class Survey:
    """Gathers the schema of the values written to one array, and each feature's uncompressed bytes."""

    def __init__(self) -> None:
        self.schema: Schema = {}
        self.sizes: dict[str, int] = {}

    def add(self, structure: Structure, shapes: ArrayLike, counts: list[int]) -> None:
        """Take in values of one structure, a dict of features: their arrays' shapes end to end, each so many times."""
        axes = np.asarray(shapes, np.int64).reshape(len(counts), -1)
        weights = np.array(counts, np.int64)
        at = 0
        lists = dict(_number_lists(structure))
        # A list of like arrays is taken in at once, since each of its lengths is another structure.
        for (parent, last, node), alike in groupby(walk(structure), _place_and_form):
            if not (parent or last):
                continue
            path: Path = (*(None if isinstance(step, tuple) else step for step in parent), *last)
            if node[0] in ("dict", "list", "tuple", "none"):
                leaf = {"none": Leaf("none", "", (), ()), "list": EMPTY_LIST}.get(node[0])
                merge(self.schema, [(path, leaf or Leaf("mixed", "", None, None))])
                continue
            kind: str = node[0]
            dtype, rank = node[1:]
            count = len(list(alike))
            own = axes[:, at : at + count * rank].reshape(len(axes), count, rank)
            at += count * rank
            if parent in lists:
                merge(self.schema, [(path[:-1], lists[parent])])
            else:
                low, high = tuple(own.min((0, 1)).tolist()), tuple(own.max((0, 1)).tolist())
                merge(self.schema, [(path, Leaf(_KINDS.get(kind, kind), dtype, low, high))])
            size = int(own.prod(2).sum(1) @ weights) * DTYPES[dtype].itemsize
            feature = path[0]
            self.sizes[feature] = self.sizes.get(feature, 0) + size
