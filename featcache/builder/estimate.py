"""A dry run: what a build will need, from a few trial samples that a real worker builds into a scratch folder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Optional

import numpy as np

from featcache.builder.backlog import Backlog
from featcache.builder.causes import Cause
from featcache.builder.job import Job
from featcache.builder.launcher import find_placement
from featcache.builder.options import Options
from featcache.builder.planning import Planning, start
from featcache.builder.spans import Ints
from featcache.builder.supervisor import Limits, Supervisor
from featcache.builder.work import Work
from featcache.format import layout
from featcache.format.plan import save_selection
from featcache.format.receipt import Entry, read_receipts
from featcache.storage import LocalStore

TRIAL_INPUTS, TRIAL_SAMPLES, TRIAL_SECONDS = 5, 8, 10.0  # the samples are for each input
_LISTED, _LISTING_SECONDS = 100_000, 120.0  # up to which samples are counted, where no selection needs them all
_LONGEST = 120.0  # seconds to wait for a first sample


class Estimate(NamedTuple):
    trials: int  # samples
    failure: Optional[Cause]
    samples: float  # left to build
    seconds: float  # for one worker
    size: float
    base: int  # bytes of memory without the workers,
    need: int  # and for each
    fitting: int
    is_floor: bool  # no trial input was listed to its end, so there may be far more


@contextmanager
def dry_run(job: Job, options: Options, *, save: bool) -> Iterator[Planning]:
    """The planning of all nodes' shares together. With `save`, its selection is kept for them."""
    # Only the count matters here, so it may come without a rank.
    counted = options.num_nodes is not None or "NUM_NODES" in os.environ
    placement = find_placement(0 if counted and options.node_rank is None else options.node_rank, options.num_nodes)
    with start(job, options, placement) as planning:
        stages, store, inputs = planning.stages, planning.store, planning.inputs
        selection = planning.select() if stages.selects else None
        planning.settle(selection)
        planning.claim(np.ones(len(planning.plan), bool))
        if save and selection and store:
            layout.create(store)
            save_selection(store, planning.basis, selection)
        if not selection and planning.splits and len(inputs.sizes) <= _LISTED and not inputs.remote.any():
            planning.select(patience=_LISTING_SECONDS)
        yield planning


def estimate(planning: Planning) -> Estimate | None:
    """Of all that is left, on any node. None where that is nothing."""
    ledger, stages = planning.ledger, planning.stages
    left = np.flatnonzero(~ledger.done)
    if not len(left):
        return None
    places = left[np.unique(np.linspace(0, len(left) - 1, TRIAL_INPUTS).round().astype(int))]
    most = max(TRIAL_SAMPLES, 2 * stages.batch_size)

    def trial_work(place: int) -> Work:
        work = planning.work(place)
        if not stages.lists_cheaply:
            return work
        bounds = work.chosen or [0, 1 << 40]
        firsts = [
            p for start, end in zip(bounds[::2], bounds[1::2][:most]) for p in range(start, min(end, start + most))
        ]
        return work._replace(chosen=[bound for position in firsts[:most] for bound in (position, position + 1)])

    def watch(supervisor: Supervisor) -> None:
        status = supervisor.status
        if time.monotonic() - started - (supervisor.setup_seconds or 0) > (
            TRIAL_SECONDS if status.computed + status.failed else _LONGEST
        ):
            supervisor.stop()

    store = LocalStore(os.path.join(planning.pool.scratch, f"trial-{time.monotonic_ns()}"))
    limits = Limits(1, planning.limits.memory, planning.limits.timeout)
    trial = Supervisor(
        planning.pool, planning.terms(store), Backlog(places, planning.weights, trial_work), limits, watch
    )
    started = time.monotonic()
    trial.run()

    receipts = read_receipts(store)
    rows, size = sum(r.rows for r in receipts), sum(written.size for r in receipts for written in r.arrays)
    attempts = max(1, sum(trial.status[:3]))
    samples, share, is_floor = _extrapolate(planning, left, [Entry(*e) for r in receipts for e in r.entries.tolist()])
    listing, computing = trial.seconds
    seconds = (
        (listing * share + computing * samples / attempts)
        if stages.lists_cheaply
        else (listing + computing) * samples / attempts
    )
    need = max(trial.policy.need, trial.peak)
    fitting = trial.policy.fitting(trial.base, need)
    return Estimate(
        rows, trial.first_failure, samples, seconds, size * samples / attempts, trial.base, need, fitting, is_floor
    )


def _extrapolate(planning: Planning, left: Ints, entries: list[Entry]) -> tuple[float, float, bool]:
    """The samples left, how many times the trial's inputs that is, and whether it is only a lower bound."""
    closed = [entry for entry in entries if entry.closed]
    seen = closed or entries
    listed, size = sum(entry.listed for entry in seen), sum(entry.size for entry in seen)
    by_size = size > 0 and len({entry.listed for entry in seen}) > 1
    share = planning.plan.sizes[left].sum() / size if by_size else len(left) / max(1, len(seen))
    selection, built = planning.listed, planning.ledger.counts(~planning.ledger.done).attempts
    samples = selection.counts[left].sum() if selection else listed * share
    return max(float(samples - built), planning.ledger.counts().failures, 1), float(share), not (closed or selection)
