"""From a job and its inputs to a plan, this node's share of it, and what is left of that. It writes nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache import machine
from featcache.builder.options import Options
from featcache.builder.placement import Placement
from featcache.causes import cause_of
from featcache.errors import BuildError, Error, UsageError
from featcache.format import document, layout
from featcache.format.plan import Identity, Plan, Selection, highest_plans, read_plan, saved_selection
from featcache.format.receipt import Entry, Receipt, read_receipts
from featcache.inputs.download import fsspec_defaults
from featcache.inputs.find import Inputs, find_inputs
from featcache.job import identity
from featcache.job.api import Job
from featcache.job.stages import Stages, overrides
from featcache.ledger import shares
from featcache.ledger.ledger import Ledger, Mask, places_in
from featcache.ledger.spans import Ints
from featcache.pool.backlog import Backlog
from featcache.pool.processes import Pool
from featcache.pool.supervisor import Limits, Supervisor
from featcache.progress import Progress, say
from featcache.storage import Store, is_remote, open_store
from featcache.units import parse_size, show_count, show_some
from featcache.worker.protocol import Terms, Work

if TYPE_CHECKING:
    import pyarrow as pa

_SAFE_SHARE = 0.85  # of the memory that is really free; the rest is for the page cache and for other people


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Shows an exception in the job's own code with its traceback, and without ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise BuildError(f"The job failed while {doing}.\n{cause_of(error).text}") from None


@contextmanager
def start(job: Job, options: Options, placement: Placement) -> Iterator[Planning]:
    """The pool starts when this process has imported all that workers need, and has no thread or connection yet."""
    with users_code("naming its features"):
        stages = Stages(job)
    store = None if options.typed and options.out is None else open_store(options.out, options.storage_options)
    with Pool(stages, clean=options.typed) as pool:
        yield Planning(stages, options, placement, store, pool)


class Planning:
    def __init__(self, stages: Stages, options: Options, placement: Placement, store: Store | None, pool: Pool) -> None:
        self.stages, self.options, self.placement, self.store, self.pool = stages, options, placement, store, pool
        self.run = layout.new_id()[: layout.RUN]
        self.exists = store is not None and layout.check_out(store)
        self.context = identity.context_of(stages)
        # Where listing is the work, a changed path must not start it all again unasked.
        self.relists_under = self.context if stages.lists_cheaply or options.rebuild else None
        self.inputs = self._find_inputs()
        self.texts = document.pack_texts(self.inputs.names)
        self.number, names = highest_plans(store) if store and self.exists else (0, [])
        self._earlier = [read_plan(store, name) for name in names if store]
        self.producers = self._check_against_earlier()
        self.listed: Selection | None = None  # where the inputs were listed here: the samples to build,
        self.chosen: pa.Table | None = None  # and their keys and tags

    def _find_inputs(self) -> Inputs:
        options, out = self.options, self.store.url if self.store else self.pool.scratch
        words = options.inputs[:100] if isinstance(options.inputs, (list, tuple)) else [options.inputs]
        urls = [word.lstrip("@") for word in [*words, options.root, out] if isinstance(word, str)]
        self._urls = [url.partition("://")[0] + "://" for url in urls if is_remote(url)]
        with fsspec_defaults(options.storage_options, self._urls), users_code("finding its inputs"):
            given = options.inputs, options.root, options.storage_options
            return find_inputs(self.stages.job, *given, out=out, typed=options.typed)

    def _check_against_earlier(self) -> list[Identity]:
        options, fresh = self.options, identity.identities(self.stages)
        settled, url = fresh, self.store.url if self.store else ""
        for earlier in self._earlier:
            try:
                flags = {"keep": options.keep, "rebuild": options.rebuild, "prune": options.prune}
                settled = identity.reconcile(earlier.producers, fresh, **flags)
            except BuildError as error:
                jobs = "" if earlier.job == self.stages.name else f" (by {earlier.job}, and this is {self.stages.name})"
                raise BuildError(f"{url} holds a different job{jobs}: {error} Nothing was changed.") from None
            if options.prune or all(np.array_equal(earlier.texts[part], self.texts[part]) for part in self.texts):
                continue
            gone = np.flatnonzero(places_in(Plan("", [], self.texts, self.inputs.sizes, None), earlier.texts) < 0)
            if len(gone):
                raise BuildError(
                    f"{url} holds {show_count(len(gone), 'input')} that this build was not given: "
                    f"{earlier.show(gone)}. To add inputs, give the old "
                    "ones too. If they are the same files under other names (such as "
                    f"{show_some(self.inputs.names[:1])}), pass the --root that the first build had. To drop them, "
                    "pass --prune. Nothing was changed."
                )
        return settled

    @cached_property
    def limits(self) -> Limits:
        options, sharers = self.options, self.placement.local_processes
        if options.max_memory is None:
            memory = int(_SAFE_SHARE * machine.usable_memory(sharers))
        else:
            memory = parse_size(options.max_memory, "--max-memory", machine.memory_limit(sharers))
        return Limits(int(options.workers or machine.usable_cores(sharers)), memory, options.timeout)

    def terms(self, store: Store | None) -> Terms:
        options, producers = self.options, {producer.name: producer.id for producer in self.producers}
        remote = [self.inputs.values[place] for place in np.flatnonzero(self.inputs.remote)[:1]]
        urls = self._urls + [value[0] if isinstance(value, tuple) else value for value in remote]
        size, storage = parse_size(options.shard_size, "--shard-size"), dict(options.storage_options or {})
        return Terms(store, self.run, producers, self.context, options.codec, size, storage, urls)

    @cached_property
    def basis(self) -> str:
        """Nodes that share it would make the same selection."""
        return document.digest(
            identity.choice_of(self.stages), *self.texts.values(), self.inputs.sizes, self.inputs.marks
        )

    def select(self, patience: float = math.inf) -> Selection | None:
        """List all inputs, and let the job choose. None where that would take more than `patience` seconds."""
        from featcache.builder.selection import Listings

        listings, weights = Listings(self.texts), self.inputs.sizes.astype(np.float64) + 1
        backlog = Backlog(np.arange(len(weights)), weights, self.fresh_work)
        started = time.monotonic()

        def watch(supervisor: Supervisor) -> None:
            status, spent = supervisor.status, time.monotonic() - started
            progress.show(status)
            if spent > patience * max(status.fraction, 0.25):
                supervisor.stop()

        with Progress("Listing") as progress:
            Supervisor(self.pool, self.terms(None), backlog, self.limits, watch, listings.add).run()
        if not backlog:
            self.listed, self.chosen = listings.select(self.stages.job if self.stages.selects else None)
        return self.listed

    def find_selection(self) -> Selection | None:
        if not self.stages.selects:
            return None
        if self.store and self.exists and (saved := saved_selection(self.store, self.basis, len(self.inputs.sizes))):
            say("Using the selection that `featcache plan --save` made.")
            return saved
        if self.placement.num_nodes > 1 and self.inputs.remote.any():
            raise UsageError(
                "This job selects among the samples of all inputs, so every node would download every input. First run "
                "`featcache plan --save` once, with the same job, --set, --inputs and --out; then start the nodes."
            )
        return self.select()

    def settle(self, selection: Selection | None) -> None:
        """Make the plan, and find what is done of it."""
        self.plan = Plan(self.stages.name, self.producers, self.texts, self.inputs.sizes, selection)
        self.is_new = [earlier.digest for earlier in self._earlier] != [self.plan.digest]
        self._earlier = []
        self.weights = shares.weights_of(self.plan)
        self.owners = shares.owners(self.weights, self.placement.num_nodes)
        self.receipts = read_receipts(self.store) if self.store and self.exists else []

    def claim(self, share: Mask) -> Receipt | None:
        """Look up a share. Returns the receipt to write first, if some of its inputs have new stamps."""
        ledger, marks = Ledger(self.plan, self.receipts, self.relists_under), self.inputs.marks
        changed = ~ledger.has_mark(marks) & (ledger.revision >= 0)
        kept = changed & self._copied(ledger, share)
        # Other nodes' inputs too, or `index` could serve those stale; but a node may have its own copy of the data.
        alike = np.isin(self.owners, self.owners[(ledger.revision >= 0) & ~changed])
        revised = ((changed | ledger.stale) & share | changed & alike) & ~kept
        opening, self.revised = None, int((revised & share).sum())
        contexts = {receipt.context for receipt in ledger.receipts if len(receipt.entries)}
        if self.relists_under is None and contexts and self.context not in contexts:
            say("A compare=False setting has changed. If it chooses samples, pass --rebuild to list the inputs again.")
        if len(places := np.flatnonzero(revised | kept)):
            entries = np.zeros((len(places), len(Entry._fields)), np.int64)
            origins = np.where(revised, self._origins, ledger.origin)
            entries[:, :4] = np.stack([ledger.revision + revised, origins, self.inputs.sizes, marks], 1)[places]
            names = document.pack_texts([self.inputs.names[place] for place in places.tolist()])
            ids = [producer.id for producer in self.producers]
            opening = Receipt(layout.new_id(self.run), ids, self.context, names, entries)
            self.receipts.append(opening)
            ledger = Ledger(self.plan, self.receipts, self.relists_under)
        self.ledger, self.share = ledger, share
        return opening

    def _copied(self, ledger: Ledger, share: Mask) -> Mask:
        """The inputs whose new times `--keep` is to accept. A mark's high bits are the input's own."""
        known = (ledger.revision >= 0) & (self.inputs.marks >> 32 != 0)
        touched: Mask = known & ~ledger.stale & ~ledger.has_mark(self.inputs.marks, 32)
        most = all(2 * (touched & part).sum() > (known & part).sum() for part in (share, known))
        if not most or touched.sum() < 2 or self.options.rebuild or self.options.keep:
            return touched if most and self.options.keep else np.zeros_like(touched)
        names = [self.inputs.names[place] for place in np.flatnonzero(touched)[:3]]
        raise BuildError(
            f"{touched.sum():,} of {show_count(int(known.sum()), 'input')} have new modification times but their old "
            f"sizes ({show_some(names, int(touched.sum()))}): the data was probably copied. Pass --keep if their "
            "content is the same, or --rebuild to compute them again. Nothing was changed."
        )

    @cached_property
    def _origins(self) -> Ints:
        origins: Ints = self.inputs.marks ^ (self.inputs.sizes << 20) ^ int(self.context[:15] or "0", 16)
        return origins

    @cached_property
    def _fetches(self) -> Any:
        return self.inputs.remote & bool(getattr(self.stages.job, "fetch", True))

    def fresh_work(self, place: int) -> Work:
        inputs = self.inputs
        stamp = 0, self._origins.item(place), inputs.sizes.item(place), inputs.marks.item(place)
        return Work(place, inputs.names[place], inputs.values[place], self._fetches.item(place), stamp)

    def work(self, place: int) -> Work:
        work, ledger, selection = self.fresh_work(place), self.ledger, self.plan.selection
        if ledger.revision.item(place) < 0 and not selection:
            return work
        stretch = ledger.line[place : place + 2].tolist()
        if selection:
            work = work._replace(chosen=ledger.wanted.bounds(*stretch), chosen_from=selection.listings.item(place))
        if ledger.revision.item(place) < 0:
            return work
        return work._replace(
            stamp=(ledger.revision.item(place), ledger.origin.item(place), *work.stamp[2:]),
            checkpoint=(ledger.listed.item(place), ledger.listing.item(place), int(ledger.closed.item(place))),
            held=[held.bounds(*stretch) for held in ledger.held],
        )

    @property
    def splits(self) -> bool:
        """Whether several workers may share an input. Each then lists all of it."""
        return self.stages.lists_cheaply and overrides(self.stages.job, "samples") and not self._fetches.any()

    def backlog(self) -> Backlog:
        places, workers = np.flatnonzero(self.share & ~self.ledger.done), self.limits.workers
        return Backlog(places, self.weights, self.work, workers if self.splits and 0 < len(places) < workers else 1)
