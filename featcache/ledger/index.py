"""Merge the receipts into one manifest, if the cache is complete."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featcache.errors import BuildError, CacheError, CorruptError, UsageError
from featcache.format import layout, manifest
from featcache.format.manifest import Footer
from featcache.format.many_files import map_files
from featcache.format.plan import highest_plans, newest_digests
from featcache.format.receipt import Receipt, each_receipt
from featcache.ledger.front import front_of
from featcache.ledger.heartbeat import read_runs, show_runs
from featcache.ledger.ledger import Counts, Ledger, ledger_of
from featcache.ledger.merge.footer import footer_of
from featcache.ledger.merge.mixtures import refuse_mixtures, tell_of_mixed_forms, warn_of_other_listings
from featcache.ledger.merge.rows import write_rows
from featcache.ledger.receipts.summary import write_summary
from featcache.ledger.report import FailureBudget, Report, too_many_failures
from featcache.ledger.served import Served, digest_of, read_served
from featcache.ledger.shares import share_of
from featcache.progress import say
from featcache.storage import FileInfo, Store, open_store
from featcache.storage.local import writing
from featcache.units import show_command, show_count, show_duration, show_some


def index(
    out: str | os.PathLike[str],
    *,
    max_failures: str | int = 0,
    allow_partial: bool = False,
    wait: float = 0,
    storage_options: Mapping[str, object] | None = None,
) -> Report:
    """Write the manifest that `fc.open` reads, as `featcache index` does.

    Raises a BuildError if the cache is incomplete, after waiting up to `wait` seconds for its nodes.
    """
    store, budget = open_store(out, storage_options), FailureBudget.parse(max_failures)
    if not isinstance(wait, (int, float)) or not wait >= 0:
        raise UsageError(f"--wait is {wait!r}. Give a number of seconds.")
    ledger = _awaited(store, wait) if wait else None
    layout.require_cache(store)
    return _index_afresh(store, ledger, budget, allow_partial)


def _awaited(store: Store, wait: float) -> Ledger:
    started, told = time.monotonic(), 0.0
    receipts: Sequence[Receipt] = []
    while True:
        round_started = time.monotonic()
        left = started + wait - round_started
        try:
            layout.require_cache(store)
            # A live node may still retry a failure. It is asked first, so that its last receipts are not missed.
            live = left > 0 and any(run.is_live for run in read_runs(store))
            ledger = Ledger.read(store, known=receipts)
            receipts = ledger.all_receipts
            counts = ledger.counts()
            if left <= 0 or not (counts.unfinished or live):
                return ledger
            state = f"{counts.unfinished:,} of {show_count(counts.inputs, 'input')} unfinished"
        except CacheError:
            if left <= 0:
                raise
            state = "no node has started"
        if round_started >= told:
            say(f"Waiting up to {show_duration(left)}: {state}.")
            told = round_started + 60
        pause = max(0.25, min((round_started - started) / 20, 15), 3 * (time.monotonic() - round_started))
        time.sleep(min(pause, left))


def index_ledger(store: Store, ledger: Ledger, budget: FailureBudget) -> bool:
    """Index the cache as it is by now, of which `ledger` is an earlier view. Returns whether it is complete."""
    return _index_afresh(store, ledger, budget, allow_partial=False).complete


def index_front(store: Store, ledger: Ledger, budget: FailureBudget, limit: int) -> Report:
    """Index the first `limit` samples beside those that are served, unless that would serve fewer than now."""
    return _index_afresh(store, ledger, budget, allow_partial=True, limit=limit)


def _index_afresh(
    store: Store, ledger: Ledger | None, budget: FailureBudget, allow_partial: bool, limit: int | None = None
) -> Report:
    """Indexers may run at once. Each keeps the rows that are served, and looks again if another has written meanwhile.

    So the last to write has either seen all that the others saw, or notices their files afterwards.
    """
    served_before = 0
    while True:
        before = store.entries(layout.MANIFESTS)
        plans = highest_plans(store)
        ledger = _caught_up(store, ledger)
        served_before = served_before or (ledger.served.footer.rows if ledger.served else 0)
        write_summary(store, ledger.all_receipts)
        shown = ledger if limit is None else _front(store, ledger, budget, limit)
        counts = shown.counts()
        allowed = budget.allows(counts, counts.inputs) and (shown is ledger or not ledger.counts().failures)
        if counts.unfinished and not allow_partial:
            raise BuildError(_unfinished(store, ledger, counts))
        if not allowed and not allow_partial:
            raise BuildError(too_many_failures(ledger, counts, budget, store))
        refuse_mixtures(store, ledger)
        warn_of_other_listings(ledger)
        is_complete = allowed and not counts.unfinished
        report = Report(counts.samples, 0, counts.skipped, counts.failures, is_complete, partial=not is_complete)
        if limit and ledger.served and ledger.served.footer.rows > counts.samples:
            say(
                f"Warning: fc.open still serves the {show_count(ledger.served.footer.rows, 'sample')} of an earlier "
                "build, because --limit never makes a cache smaller. To read this build's samples, pass --limit "
                f"{ledger.served.footer.rows} or more, leave --limit out, or use another --out."
            )
            return replace(report, complete=False, partial=False)
        footer = footer_of(store, shown, counts.unfinished if allowed else int((~shown.done).sum()))
        _check_files(store, footer)
        if digest_of(ledger.served) == footer.digest and _is_sound(store, footer.digest):
            return report
        _write(store, shown, footer)
        if digest_of(read_served(store)) != digest_of(ledger.served):
            continue
        store.copy(layout.manifest_path(footer.digest), layout.MANIFEST)
        rivals = _written_since(store, before, footer.digest)
        newer = _newest(store, ledger, rivals)
        if newer:
            # The copy above may have replaced it. Put it back: if a build has begun since, nobody can index it again.
            store.copy(newer, layout.MANIFEST)
        elif highest_plans(store) == plans and not (rivals and report.complete):
            _tell_losses(shown, counts, served_before)
            tell_of_mixed_forms(shown, footer)
            return report


def _tell_losses(ledger: Ledger, counts: Counts, served_before: int) -> None:
    if counts.damaged_files:
        say(f"Damaged, with an unknown number of rows lost: {counts.damaged_files:,} of {counts.files:,} files.")
    if counts.failed_inputs:
        names = ledger.plan.show(ledger.failed.place[ledger.failed.of_input])
        say(f"Failed, and left out whole: {counts.failed_inputs:,} of {show_count(counts.inputs, 'input')} ({names}).")
    if counts.samples < served_before:
        say(
            f"The cache shrinks from {served_before:,} to {show_count(counts.samples, 'sample')}. If you did not mean "
            "that, build again with the earlier inputs and settings."
        )


def _front(store: Store, ledger: Ledger, budget: FailureBudget, limit: int) -> Ledger:
    """The ledger itself, where the limit cuts nothing off a complete cache."""
    front = front_of(ledger, limit)
    if not front.is_reached:
        raise BuildError(f"Another run changed {store.url} during this build. Run the build again.")
    is_whole = front.ledger.tried.all() and budget.allows(ledger.counts(), len(ledger.plan))
    return ledger if is_whole else front.ledger


def _caught_up(store: Store, ledger: Ledger | None) -> Ledger:
    """With every receipt, and of the newest plan."""
    if ledger is None:
        return Ledger.read(store)
    if ledger.focus is None and newest_digests(store) == {ledger.plan.digest}:
        return ledger.refreshed(store)
    fresh = Ledger.read(store, None, ledger.contexts, ledger.all_receipts)
    return fresh if fresh.plan.digest == ledger.plan.digest else fresh.with_contexts(None)


def _written_since(store: Store, before: list[FileInfo], own: str) -> list[str]:
    """The paths of other indexers' manifests."""
    names = {entry.name for entry in set(store.entries(layout.MANIFESTS)) - set(before)}
    digests = sorted(name.removesuffix(".parquet") for name in names)
    return [layout.manifest_path(digest) for digest in digests if layout.ID.fullmatch(digest) and digest != own]


def _newest(store: Store, ledger: Ledger, paths: list[str]) -> str | None:
    """Of some manifests, the complete one that draws on most receipts which this ledger had not seen, if any does."""
    unseen = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError, CorruptError):
            rival = Served(*manifest.read_footer(store, path))
            count = int((~ledger.all_receipts.places_of(rival.receipt_ids)[1]).sum())
            if count and not rival.footer.unfinished:
                unseen[path] = count
    return max(unseen, key=unseen.__getitem__, default=None)


def is_indexed(store: Store, ledger: Ledger) -> bool:
    """Whether `manifest.parquet` is this ledger's manifest, though it may serve other copies of some samples.

    It takes a few requests, and one for each such copy that the ledger has not seen.
    """
    served = None if ledger.counts().unfinished else read_served(store)
    if served is None or served.footer.unfinished or served.footer.rows != ledger.counts().samples:
        return False
    unseen = served.receipt_ids[~ledger.all_receipts.places_of(served.receipt_ids)[1]]
    if len(unseen) or digest_of(served) != digest_of(ledger.served):
        receipts = ledger.all_receipts.plus(each_receipt(store, [name.decode() for name in unseen.tolist()]))
        ledger = ledger_of(ledger.plan, receipts, ledger.contexts, served)
    return not ledger.counts().unfinished and served.footer.digest == footer_of(store, ledger, 0).digest


def _unfinished(store: Store, ledger: Ledger, counts: Counts) -> str:
    places = np.flatnonzero(~ledger.tried)
    names = ledger.plan.show(places)
    runs = read_runs(store)
    whose = ""
    where = "on any number of nodes"
    without_limit = ""
    if runs and (nodes := runs[-1].num_nodes):
        ranks = np.unique(share_of(ledger.plan, 0, nodes).owners[places]).tolist()
        whose = f" They are the share of rank{'s' * (len(ranks) > 1)} {show_some(ranks, limit=40)} of {nodes}."
        where = "on those ranks or on any number of nodes"
    if live := [run for run in runs if run.is_live]:
        whose += f" Still running: {show_runs(live, limit=40)}."
    if ledger.served and ledger.served.footer.unfinished:
        whose += f" fc.open serves a partial manifest, of {show_count(ledger.served.footer.rows, 'sample')}."
        without_limit = " with no --limit"
    return (
        f"{store.url} is incomplete: {counts.unfinished:,} of {show_count(counts.inputs, 'input')} are not built: "
        f"{names}.{whose} Run `featcache build` again{without_limit}, {where}. Or pass --wait SECONDS to wait for "
        "the nodes, or --allow-partial to index what exists."
    )


def _check_files(store: Store, footer: Footer) -> None:
    """Zarr would read a missing file as zeros."""
    expected = footer.file_sizes()
    paths = list(expected)

    def size_of(path: str) -> int | None:
        try:
            return store.stat(path).size
        except FileNotFoundError:
            return None

    if store.is_local:
        sizes = dict(zip(paths, map_files(store, size_of, paths)))
    else:
        sizes = {f"{layout.SHARDS}/{entry.name}": entry.size for entry in store.entries(layout.SHARDS, recursive=True)}
    wrong = [
        f"{store.where(path)} " + (f"has {size:,} bytes instead of {wanted:,}" if size is not None else "is missing")
        for path, wanted in expected.items()
        if (size := sizes.get(path)) != wanted
    ]
    if wrong:
        raise CorruptError(
            f"{show_some(wrong, limit=3)}. If the cache is being copied, let that finish. Otherwise run "
            f"`{show_command('verify', store.url, '--repair')}`, then build again to recompute what was lost."
        )


def _is_sound(store: Store, digest: str) -> bool:
    try:
        paths = layout.MANIFEST, layout.manifest_path(digest)
        return all(manifest.check_manifest(store, path).digest == digest for path in paths)
    except (FileNotFoundError, CorruptError):
        return False


def _write(store: Store, ledger: Ledger, footer: Footer) -> None:
    name = os.path.basename(layout.manifest_path(footer.digest))
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="featcache-") as scratch:
        staged = store.stage(layout.MANIFESTS, scratch)
        try:
            with writing(staged):
                write_rows(store, ledger, footer, os.path.join(staged, name), scratch)
            store.publish(staged, layout.MANIFESTS)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
