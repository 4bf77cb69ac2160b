"""A dry run: what a build will need, from a few trial samples that a real worker builds into a scratch folder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Optional

import numpy as np

from featcache.builder.options import Options
from featcache.builder.placement import find_placement
from featcache.builder.planning import Planning, start
from featcache.causes import Cause
from featcache.format import layout
from featcache.format.document import unpack_texts
from featcache.format.plan import save_selection
from featcache.format.receipt import Entry, read_receipts
from featcache.job.api import Job
from featcache.ledger.spans import Ints
from featcache.pool.backlog import Backlog
from featcache.pool.supervisor import Supervisor
from featcache.storage import LocalStore
from featcache.worker.protocol import Work

_TRIAL_SECONDS = 10.0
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
    left = np.flatnonzero(~planning.ledger.done)
    if not len(left):
        return None
    store = LocalStore(os.path.join(planning.pool.scratch, "trial"))
    layout.create(store)
    trial = _run_trial(planning, left, store)
    receipts, attempts = read_receipts(store), max(1, sum(trial.status[:3]))
    entries = [Entry(*entry) for receipt in receipts for entry in receipt.entries.tolist()]
    closed = [entry for entry in entries if entry.closed]
    seen = closed or entries

    # How many inputs like the trial's are left: by their bytes, where those seem to matter.
    size, listed, count = sum(e.size for e in seen), sum(e.listed for e in seen), max(1, len(seen))
    by_size = size > 0 and len({entry.listed for entry in seen}) > 1
    inputs = planning.plan.sizes[left].sum() / size * count if by_size else len(left)
    known = planning.listed
    samples = known.counts[left].sum() if known else listed / count * inputs
    counts = planning.ledger.counts(~planning.ledger.done)
    samples = max(float(samples - counts.samples - counts.skipped), 1)

    # An input's first sample bears the cost of opening it, and the worker's very first that of its imports too.
    warm_up, firsts, others = trial.seconds
    opened = len({name for receipt in receipts for name in unpack_texts(receipt.names)})
    each_input = firsts / (opened - 1) if opened > 1 else warm_up + firsts
    seconds = each_input * inputs + others / max(1, attempts - opened) * max(0, samples - len(left))

    stored = sum(written.size for receipt in receipts for written in receipt.arrays) / attempts
    need = max(trial.policy.need, trial.peak)
    memory = trial.base, need, trial.policy.fitting(trial.base, need)
    rows = sum(receipt.rows for receipt in receipts)
    return Estimate(rows, trial.first_failure, samples, seconds, stored * samples, *memory, not (closed or known))


def _run_trial(planning: Planning, left: Ints, store: LocalStore) -> Supervisor:
    """About a hundredth of the work, from all over the plan, and no more than fits in a few seconds."""
    count = min(len(left), max(3, min(len(left) // 100, 200)))
    places = np.random.default_rng(0).permutation(left[np.linspace(0, len(left) - 1, count).round().astype(int)])
    total = int(planning.listed.counts.sum()) if planning.listed else 1 << 40
    most = max(3, min(total // (100 * count), 64), 2 * planning.stages.batch_size)

    def trial_work(place: int) -> Work:
        work = planning.work(place)
        if not planning.stages.lists_cheaply:
            return work
        bounds = work.chosen or [0, most]
        positions = [p for start, end in zip(bounds[::2], bounds[1::2][:most]) for p in range(start, end)[:most]]
        chosen = [bound for position in positions[:most] for bound in (position, position + 1)]
        return work._replace(chosen=chosen, checkpoint=(0, 0, 0), held=None)

    def watch(supervisor: Supervisor) -> None:
        spent = time.monotonic() - started - (supervisor.setup_seconds or 0)
        if spent > (_TRIAL_SECONDS if sum(supervisor.status[:3]) else _LONGEST):
            supervisor.stop()

    backlog, limits = Backlog(places, planning.weights, trial_work), replace(planning.limits, workers=1)
    trial = Supervisor(planning.pool, planning.terms(store), backlog, limits, watch)
    started = time.monotonic()
    trial.run()
    return trial
