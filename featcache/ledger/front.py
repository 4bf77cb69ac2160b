"""The front of a cache: its first samples, in the order that they have once it is complete."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from featcache.ledger.ledger import Ledger
from featcache.ledger.report import FailureBudget
from featcache.ledger.spans import Spans


class Front(NamedTuple):
    samples: int  # that are built, up to the limit or the first that is not tried
    is_reached: bool  # whether it has all that the limit asks for, or all that there are
    ledger: Ledger  # cut down to the front's samples and failures, and the samples that are served already


def front_of(ledger: Ledger, limit: int) -> Front:
    """Skipped and failed samples do not count."""
    gap = _first_untried(ledger)
    built = ledger.built & _up_to(gap)
    samples = min(limit, built.length)
    end = built.point_at(limit - 1) + 1 if samples == limit else gap

    shown = ledger.built & (_up_to(end) | ledger.kept)
    has_all = shown.counts_between(ledger.line) == ledger.built.counts_between(ledger.line)
    failed = ledger.failed
    cut = replace(
        ledger,
        built=shown,
        skipped=ledger.skipped & _up_to(end),
        failed=failed.at(np.where(failed.of_input, ledger.line[failed.place], failed.point) < end),
        done=ledger.done & has_all,
        tried=ledger.tried & has_all,
    )
    return Front(samples, samples == limit or bool(ledger.tried.all()), cut)


def spare_failures(budget: FailureBudget, limit: int, inputs: int) -> int:
    """The failures that the front may have. A percentage is of the whole cache, whose size can only be guessed."""
    return budget.most + math.floor(budget.fraction * max(limit, inputs) + 1e-9)


def _up_to(end: int) -> Spans:
    return Spans.between(0, end)


def _first_untried(ledger: Ledger) -> int:
    """The point on the line before which the order is known."""
    if ledger.tried.all():
        return ledger.line.item(-1)
    place = int(ledger.tried.argmin())
    entries = ledger.entries.at(ledger.entries.place == place)
    is_current = entries.retags == ledger.inputs.retags[place]
    if contexts := ledger.contexts:  # what other code has listed may not be what this would
        is_current &= ledger.receipts.having(lambda pattern: pattern.context in contexts)[entries.receipt]
    listed = ledger.line.item(place) + int(entries.listed[is_current].max(initial=0))
    failed = ledger.failed.at(~ledger.failed.of_input).points
    untried = ledger.wanted & ~(ledger.built | ledger.skipped | failed) & ~_up_to(ledger.line.item(place))
    return int(untried.starts.min(initial=listed))
