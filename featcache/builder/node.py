"""One node of a build: its job, its options and its pool of workers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Optional

from featcache import machine
from featcache.builder.options import Options
from featcache.builder.placement import Placement
from featcache.causes import users_code
from featcache.format import layout
from featcache.format.plan import highest_plans, read_plan
from featcache.format.provenance import Provenance, Result
from featcache.format.provenance.reader import ProvenanceReader
from featcache.inputs.download import fsspec_defaults
from featcache.job.api import Job
from featcache.job.blocks import RowInputs
from featcache.job.fingerprint.reach import Reaches, reaches_of
from featcache.job.generators import seeded_states
from featcache.job.identity import spares_among
from featcache.job.stages import Stages
from featcache.pool.crew import Limits
from featcache.pool.processes import Pool
from featcache.progress import say
from featcache.storage import Store, is_remote, open_store
from featcache.units import parse_size

if TYPE_CHECKING:
    from featcache.inputs.rows.source import RowSource

_SAFE_FRACTION = 0.85  # of the memory that is really free; the rest is for the page cache and for other people
_LATEST_RUNS = 8


@dataclass(frozen=True)
class Node:
    stages: Stages
    options: Options
    placement: Placement
    store: Optional[Store]  # None in a dry run without --out
    cache_format: int  # of the cache that was in the store already; 0 if there was none
    pool: Pool
    run: str  # begins the id of each receipt that it writes
    given: object  # the inputs, as the caller or the job gave them,
    rows: Optional[RowSource]  # and their source, if they are rows
    reaches: Reaches
    seeded_states: Mapping[str, bytes]  # of the global generators, as the caller or the job's import left them

    @property
    def protocols(self) -> list[str]:
        given = self.given if isinstance(self.given, RowInputs) else self.options.inputs
        return protocols_among(given, self.options, self.store)

    @cached_property
    def _provenance(self) -> ProvenanceReader | None:
        return ProvenanceReader(self.store) if self.store else None

    def provenance(self, *, in_full: bool = False) -> list[Provenance]:
        """Of all runs so far. One node of many leaves most unread, unless all nodes must come to one decision."""
        reader, placement = self._provenance, self.placement
        if reader is None:
            return []
        reader.skim()
        skimmed = reader.runs()
        results = {verdict.result for run in skimmed for own in run.producers for verdict in own.verdicts}
        is_deciding = self.options.rebuild or self.options.keep or results & {Result.DIFFERS, Result.KEPT}
        if in_full or is_deciding or placement.recorded_nodes == 1:
            reader.read()
        elif placement.is_elastic:  # no rank tells which runs were this node's, and what those probed
            latest = {self.run, *(run.run for run in skimmed[-_LATEST_RUNS:])}
            reader.read(lambda run, _: run in latest)
        else:
            reader.read(lambda run, rank: run == self.run or rank == placement.rank)
        return reader.runs()

    def provenance_with(self, runs: Collection[str]) -> list[Provenance]:
        """As it was at the last look, but with that of these runs read."""
        if self._provenance is None:
            return []
        self._provenance.read(lambda run, _: run in runs)
        return self._provenance.runs()

    @cached_property
    def limits(self) -> Limits:
        options = self.options
        sharers = self.placement.local_processes
        # The other ranks on this machine need not take part in an elastic build, and their memory may lie unused.
        most = self._memory(1) if self.placement.is_elastic and sharers > 1 else 0
        workers = machine.usable_cores(sharers) if options.workers is None else max(1, int(options.workers))
        return Limits(workers, self._memory(sharers), options.timeout, most)

    def _memory(self, sharers: int) -> int:
        if self.options.max_memory is None:
            return int(_SAFE_FRACTION * machine.usable_memory(sharers))
        return parse_size(self.options.max_memory, "--max-memory", machine.memory_limit(sharers))


def _pool_for(stages: Stages, options: Options) -> Pool:
    if options.workers != 0:
        return Pool(stages, owns_process=options.owns_process)
    from featcache.pool.inline.pool import InlinePool  # most builds need none of it

    for flag, value in ("--max-memory", options.max_memory), ("--timeout", options.timeout):
        if value is not None:
            say(f"Warning: {flag} has no effect with --workers 0, where there is no worker process to replace.")
    return InlinePool(stages, owns_process=options.owns_process)


@contextmanager
def start_node(job: Job, options: Options, placement: Placement) -> Iterator[Node]:
    """The pool starts when this process has imported all that workers need, and has no thread or connection yet."""
    with users_code("The job failed while naming its features."):
        stages = Stages(job)
    states = seeded_states() if options.seeded_states is None else options.seeded_states
    store = open_store(options.out, options.storage_options) if options.needs_out else None  # type: ignore[arg-type]
    with _pool_for(stages, options) as pool:
        if refresh := getattr(job, "_refresh_contents", None):  # a recipe's files may be newer than its instance
            refresh()
        run = layout.new_id()[: layout.RUN]
        cache_format = layout.check_out(store) if store else 0
        if store and cache_format and stages.spares:
            for name in highest_plans(store)[1][:1]:
                stages.take_up(spares_among(read_plan(store, name).producers, stages, rebuild=options.rebuild))
        reaches = reaches_of(stages)
        if pool.is_inline:
            reaches = reaches._replace(producers=[reach.with_own_hash_seed() for reach in reaches.producers])
        pool.load(reaches.sources, reaches.bindings)
        given = _given_inputs(job, options, store)
        rows = None
        if isinstance(given, RowInputs):
            from featcache.builder.by_rows.finding import take_rows  # most builds need none of it

            rows, reaches = take_rows(given, options, pool, reaches)
        yield Node(stages, options, placement, store, cache_format, pool, run, given, rows, reaches, states)


def _given_inputs(job: Job, options: Options, store: Store | None) -> object:
    if options.inputs is not None:
        return options.inputs
    protocols = protocols_among(None, options, store)
    with fsspec_defaults(options.storage_options, protocols), users_code("The job failed while finding its inputs."):
        return job.inputs()


def protocols_among(given: object, options: Options, store: Store | None) -> list[str]:
    """A URL for each protocol that the build was given, which its storage options are therefore for."""
    given = given.words if isinstance(given, RowInputs) else given
    words = list(given[:100]) if isinstance(given, (list, tuple)) else [given]
    words += [options.root, store.url if store else None]
    urls = [word.lstrip("@") for word in words if isinstance(word, str)]
    return [url.partition("://")[0] + "://" for url in urls if is_remote(url)]
