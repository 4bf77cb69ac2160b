"""Merge the receipts into one manifest, if the cache is complete."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from featcache.errors import BuildError, CacheError, CorruptError, UsageError
from featcache.format import layout, manifest
from featcache.format.fingerprint import show_differences
from featcache.format.manifest import Footer
from featcache.format.provenance import read_all_provenance
from featcache.format.receipt import Receipt
from featcache.ledger.heartbeat import read_runs, show_runs
from featcache.ledger.history import history_of
from featcache.ledger.ledger import Counts, Ledger
from featcache.ledger.merge import Merge
from featcache.ledger.report import FailureBudget, Report, too_many_failures
from featcache.ledger.shares import share_of
from featcache.progress import say
from featcache.storage import Store, open_store
from featcache.storage.local import writing
from featcache.units import show_count, show_duration, show_some


def index(
    out: str | os.PathLike[str],
    *,
    max_failures: str | int = 0,
    allow_partial: bool = False,
    wait: float = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Write the manifest that `fc.open` reads, as `featcache index` does.

    Raises a BuildError if the cache is incomplete, after waiting up to `wait` seconds for its nodes.
    """
    store, budget = open_store(out, storage_options), FailureBudget.parse(max_failures)
    if not isinstance(wait, (int, float)) or not wait >= 0:
        raise UsageError(f"--wait is {wait!r}. Give a number of seconds.")
    ledger = _awaited(store, wait)
    counts = ledger.counts()
    complete = index_ledger(store, ledger, budget, allow_partial=allow_partial)
    return Report(counts.samples, 0, counts.skipped, counts.failures, complete)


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


def index_ledger(store: Store, ledger: Ledger, budget: FailureBudget, *, allow_partial: bool = False) -> bool:
    """Returns whether the cache is complete."""
    summarize(store, ledger)
    counts = ledger.counts()
    allowed = budget.allows(counts, counts.inputs)
    if counts.unfinished and not allow_partial:
        raise BuildError(_unfinished(store, ledger, counts))
    if not allowed and not allow_partial:
        raise BuildError(too_many_failures(ledger, counts, store))
    _refuse_mixtures(store, ledger)
    merge = Merge(store, ledger, counts.unfinished if allowed else int((~ledger.done).sum()))
    _check_files(store, merge.footer)
    if not _is_current(store, merge.footer.digest):
        _write(store, merge)
    return allowed and not counts.unfinished


def is_indexed(store: Store, ledger: Ledger) -> bool:
    """Whether `manifest.parquet` is this ledger's manifest. It takes a few requests."""
    try:
        served = manifest.read_footer(store, layout.MANIFEST)[0]
    except (FileNotFoundError, CorruptError):
        return False
    return not ledger.counts().unfinished and served.digest == Merge(store, ledger, 0).footer.digest


def summarize(store: Store, ledger: Ledger) -> None:
    """The place for whatever spares later commands the reading of this ledger's receipts."""


def _refuse_mixtures(store: Store, ledger: Ledger) -> None:
    """There is no job here to probe with, so this goes by the verdicts that the nodes have left."""
    provenance = read_all_provenance(store)
    for number, producer in enumerate(ledger.plan.producers):
        history = history_of(ledger, number, provenance)
        for one, other, reason in history.conflicts():
            raise BuildError(
                f"{store.url} mixes two kinds of result for {producer.label}: those of {history.whose(one)} and "
                f"of {history.whose(other)} differ in {reason}. Make the nodes alike, and build again with "
                "--rebuild; or with --keep, if both are right."
            )
        if uncompared := history.uncompared():
            say(
                f"Warning: the runs that built {producer.label} differ ({show_differences(uncompared)}), and none has "
                "compared their samples. Run `featcache build` once more, which does."
            )


def _unfinished(store: Store, ledger: Ledger, counts: Counts) -> str:
    places = np.flatnonzero(~ledger.tried)
    names = ledger.plan.show(places)
    runs = read_runs(store)
    whose = ""
    again = "for those ranks, or with any number of nodes"
    if runs and (nodes := runs[-1].num_nodes):
        ranks = np.unique(share_of(ledger.plan, 0, nodes).owners[places]).tolist()
        whose = f" They are the share of rank{'s' * (len(ranks) > 1)} {show_some(ranks, limit=40)} of {nodes}."
    elif runs:
        again = "again, on any number of nodes"
    if live := [run for run in runs if run.is_live]:
        whose += f" Still running: {show_runs(live, limit=40)}."
    return (
        f"{store.url} is incomplete: {counts.unfinished:,} of {show_count(counts.inputs, 'input')} are not built: "
        f"{names}.{whose} Run `featcache build` {again}; or pass --wait SECONDS to wait for them, or --allow-partial "
        "to index what exists."
    )


def _check_files(store: Store, footer: Footer) -> None:
    """Zarr would read a missing file as zeros."""
    files = [file for shard in range(len(footer.shard_ids)) for _, file in footer.files(shard)]

    def size_of(path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return store.stat(path).size
        return None

    if store.is_local:
        with ThreadPoolExecutor(8) as threads:  # on a network mount, each waits for the server
            parts = threads.map(lambda k: {file.path: size_of(file.path) for file in files[k::8]}, range(8))
            sizes = {path: size for part in parts for path, size in part.items()}
    else:
        sizes = {f"{layout.SHARDS}/{entry.name}": entry.size for entry in store.entries(layout.SHARDS, recursive=True)}
    wrong = [
        f"{store.where(file.path)} " + (f"has {size:,} bytes of {file.size:,}" if size is not None else "is missing")
        for file in files
        if (size := sizes.get(file.path)) != file.size
    ]
    if wrong:
        raise CorruptError(
            f"{show_some(wrong, limit=3)}. If the cache is being copied, let that finish. Otherwise run "
            f"`featcache verify {store.url} --repair`, then build again to recompute what was lost."
        )


def _is_current(store: Store, digest: str) -> bool:
    try:
        paths = layout.MANIFEST, layout.manifest_path(digest)
        if manifest.read_footer(store, layout.MANIFEST)[0].digest != digest:
            return False
        return all(manifest.check_manifest(store, path).digest == digest for path in paths)
    except (FileNotFoundError, CorruptError):
        return False


def _write(store: Store, merge: Merge) -> None:
    path = layout.manifest_path(merge.footer.digest)
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="featcache-") as scratch:
        staged = store.stage(layout.MANIFESTS, scratch)
        try:
            with writing(staged):
                merge.write(os.path.join(staged, os.path.basename(path)), scratch)
            store.publish(staged, layout.MANIFESTS)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    store.copy(path, layout.MANIFEST)
