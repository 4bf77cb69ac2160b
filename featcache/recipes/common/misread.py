"""Finds the caches in which the first release took other data for a recipe's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import featcache as fc
from featcache.format.plan import Plan
from featcache.inputs.filesystem import public
from featcache.job.release1.errata import Erratum

LOOKED_AT = 32  # inputs of each batch. One program wrote a whole batch, so a few of its inputs are enough.


def misread_among(
    plan: Plan,
    inputs: Sequence[object],
    *,
    added_setting: str,
    fault_of: Callable[[str], str | None],
    batch_of: Callable[[str], object] = lambda path: None,
) -> Erratum | None:
    """`fault_of` says what the first release got wrong in an input, in whole sentences.

    A plan that has `added_setting` was made since the fault was corrected. `batch_of` gives equal values for the
    inputs that one program wrote.
    """
    if any(added_setting in producer.settings for producer in plan.producers):
        return None
    planned = set(plan.names.to_pylist())
    batches = defaultdict(list)
    for path in map(str, inputs):
        parts = public(path).split("/")
        if any("/".join(parts[start:]) in planned for start in range(len(parts))):
            batches[batch_of(path)].append(path)
    for paths in batches.values():
        for path in paths[:: -(-len(paths) // LOOKED_AT)]:
            try:
                fault = fault_of(path)
            except (fc.Error, OSError):  # the first release could not read it either
                continue
            if fault:
                return Erratum(fault, mended_by="rebuild")
    return None
