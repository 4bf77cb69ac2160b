"""All ranks of a build on a `concurrent.futures`-style executor, such as Dask's or submitit's."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable, Protocol

from featcache.builder.by_rows.finding import source_of
from featcache.builder.options import Options
from featcache.causes import users_code
from featcache.errors import Error, UsageError
from featcache.format.layout import new_id
from featcache.job.api import Job
from featcache.job.blocks import RowInputs
from featcache.job.callers_values import PickledValue, pack, unpack
from featcache.job.fingerprint.reach import BehindRows, reaches_of
from featcache.job.generators import seeded_states
from featcache.job.ship import dump_job, load_job
from featcache.job.stages import Stages
from featcache.ledger.report import Report
from featcache.pool.parcel import lost_values
from featcache.progress import say
from featcache.units import show_text

_SENT_BYTES = 64 << 20  # of one value, to each rank
_GRACE_SECONDS = 15.0  # for the elastic nodes that are running to see the end too, and report what they computed
_lock = threading.Lock()
_left: list[str] = []  # for each rank that runs in this process, the working folder to go back to


class Pending(Protocol):
    def result(self) -> Report | Error: ...
    def done(self) -> bool: ...
    def cancel(self) -> object: ...


class Submitter(Protocol):
    """What a `concurrent.futures`-style executor has."""

    @property
    def submit(self) -> Callable[..., Pending]: ...


def build_on(executor: Submitter, job: Job, options: Options, build_node: Callable[..., Report]) -> Report:
    from featcache.ledger.index import index

    if options.node_rank is not None or not isinstance(options.num_nodes, int) or options.num_nodes < 1:
        raise UsageError("With `executor`, set `num_nodes` to the number of ranks to run, and leave `node_rank` out.")
    inputs = list(options.inputs) if isinstance(options.inputs, Iterator) else options.inputs
    ranks = [
        dataclasses.replace(options, inputs=inputs, node_rank=rank, seeded_states=seeded_states())
        for rank in range(1 if options.limit else options.num_nodes)
    ]
    behind = source_of(inputs, options, "")[1] if isinstance(inputs, RowInputs) else BehindRows()
    with users_code("The job failed while naming its features."):
        values = pack(reaches_of(Stages(job), behind).bindings, most=_SENT_BYTES)
    # The id is there because Dask would answer from memory a call that it has seen before.
    shared = build_node, dump_job(job), values, os.getcwd(), new_id()
    futures = [executor.submit(_build_rank, rank, *shared) for rank in ranks]
    outcomes = _outcomes(futures, until_complete=options.elastic)
    reports = [outcome for outcome in outcomes if isinstance(outcome, Report)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if errors and not (options.elastic and reports):
        raise errors[0]
    for error in errors:
        say(f"A node failed, and the others did its work: {show_text(str(error) or type(error).__name__)}")
    if options.elastic or options.limit:
        report = reports[0]
    else:
        assert options.out is not None
        report = index(options.out, max_failures=options.max_failures, storage_options=options.storage_options)
    return dataclasses.replace(report, computed=min(report.samples, sum(report.computed for report in reports)))


def _outcomes(futures: list[Pending], *, until_complete: bool) -> list[Report | Exception]:
    """In the ranks' order. Once an elastic node has seen the cache complete, those still in a queue are cancelled."""
    if not until_complete:
        return [_outcome(future) for future in futures]
    outcomes: dict[int, Report | Exception] = {}
    deadline = math.inf
    while len(outcomes) < len(futures) and time.monotonic() < deadline:
        time.sleep(0.1)
        for rank, future in enumerate(futures):
            if rank not in outcomes and future.done():
                outcomes[rank] = _outcome(future)
                if isinstance(outcomes[rank], Report):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    for rank, future in enumerate(futures):
        if rank not in outcomes:
            future.cancel()
    return [outcomes[rank] for rank in sorted(outcomes)]


def _outcome(future: Pending) -> Report | Exception:
    try:
        return future.result()
    except Exception as error:  # the other ranks' work is worth waiting for
        return error


def _build_rank(
    options: Options, build_node: Callable[..., Report], job: bytes, values: list[PickledValue], folder: str, _: str
) -> Report | Error:
    """An error of ours is returned, since some executors would wrap it in one of their own."""
    try:
        with _standing_in(folder):
            loaded = load_job(job)
            if lost := unpack(values):
                say(lost_values(lost))
            return build_node(loaded, options, concludes=False)
    except Error as error:
        return error


@contextmanager
def _standing_in(folder: str) -> Iterator[None]:
    """Relative paths, in the job's settings too, mean what they meant to the caller."""
    with _lock:
        _left.append(os.getcwd())
        if os.path.isdir(folder):
            os.chdir(folder)
    try:
        yield
    finally:
        with _lock:
            os.chdir(_left.pop())  # the first one's is restored last
