"""Wrong results that a recipe of release 1 stored, and that only the recipe can recognise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from featcache.format.plan import Plan


class Erratum(NamedTuple):
    wrong: str  # what was wrong, in whole sentences
    mended_by: Literal["rebuild", "prune"]  # no build goes on without this flag, not even under --keep


def erratum_in(job: object, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
    """Asks a recipe's `_erratum` about the cache's plan. `inputs` are this build's, as the job receives them."""
    find = getattr(job, "_erratum", None)
    return None if find is None else find(plan, inputs)
