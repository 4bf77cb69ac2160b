"""Remove what nothing refers to."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from dataclasses import dataclass, field

import numpy as np

from featcache.errors import CorruptError, StorageError
from featcache.format import layout, manifest
from featcache.format.layout import MANIFESTS, PLANS, PROVENANCE, RECEIPTS, SHARDS
from featcache.format.plan import highest_plans
from featcache.format.provenance.reader import ProvenanceReader
from featcache.format.receipt import Receipt, list_receipts, path_of
from featcache.ledger.heartbeat import Run, read_runs
from featcache.ledger.ledger import Ledger
from featcache.storage import FileInfo, Store
from featcache.storage.local import TEMPORARY

_UNOWNED = 3600  # seconds after which a temporary file that names no run counts as abandoned


@dataclass
class Litter:
    """In the order of removal: a receipt goes before the shard that it promises."""

    live: list[Run]
    successors: list[Receipt] = field(default_factory=list)  # what must still be said once the receipts are gone
    receipts: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    later: set[str] = field(default_factory=set)  # of both, what stays until the successors are written
    size: int = 0
    spared: int = 0  # replaced manifests that a reader may still have open

    def remove(self, store: Store) -> None:
        """What needs no write goes first, since the disk may be full."""
        store.remove([path for path in self.receipts if path not in self.later])
        store.remove([path for path in self.paths if path not in self.later])
        paths = [path for path in self.paths if path in self.later]
        data = [path for path in paths if path.startswith(f"{SHARDS}/")]
        for successor in self.successors:
            try:
                successor.write(store)
            except StorageError:
                if not data:
                    raise
                # Make room by removing data that nothing serves. If this is cut short, receipts promise files that are
                # gone: `index` would refuse to serve those, and the next `clean` removes the receipts.
                store.remove(data)
                data = []
                successor.write(store)
        store.remove([path for path in self.receipts if path in self.later])
        store.remove(paths)


def find_litter(store: Store, older_than: float) -> Litter:
    layout.require_cache(store)
    if layout.copy_in(store):
        return _litter_of_copy(store)
    # Files first, then runs, then receipts: whoever wrote a listed file is live now, or has written its receipt.
    files_in = {
        folder: store.entries(folder)
        for folder in ("", SHARDS, RECEIPTS, MANIFESTS, PLANS, PROVENANCE, layout.PROGRESS, layout.SCANS)
    }
    sizes = {entry.name: entry.size for entry in store.entries(SHARDS, recursive=True)}
    has_claims = any(entry.name == layout.CLAIMS for entry in files_in[""])
    runs = read_runs(store)
    litter = Litter([run for run in runs if run.is_live])
    litter.paths += [layout.CLAIMS] if has_claims and not litter.live else []
    number, plans = highest_plans(store)
    ledger = Ledger.read(store) if plans and not litter.live else None  # a live run counts on every receipt it has read
    receipts = list(ledger.all_receipts) if ledger else []
    kept = {receipt.id for receipt in receipts} if ledger else set(list_receipts(store))
    served = _spare_manifests(store, files_in[MANIFESTS], older_than, litter)
    if ledger:
        kept -= _drop_receipts(ledger, receipts, served, litter)
        provenance = _unused_provenance(store, [receipt for receipt in receipts if receipt.id in kept], ledger)
        litter.paths += provenance
        litter.later.update(provenance)
        old = [entry for entry in files_in[PLANS] if entry.name.endswith(".plan") and entry.name < f"{number:06}"]
        old += [e for e in files_in[PLANS] if e.name.endswith(".selection") and e.modified < time.time() - older_than]
        litter.paths += [f"{PLANS}/{entry.name}" for entry in old]
        litter.paths += [run.path for run in runs[:-1] if run.updated < time.time() - older_than]
    kept |= {shard for shard, _ in served}

    for folder, entries in files_in.items():
        for entry in entries:
            owner = entry.name.removeprefix(TEMPORARY)[:24]
            if layout.ID.fullmatch(owner) and folder in (SHARDS, RECEIPTS):
                unused = entry.name.startswith(TEMPORARY) or (
                    folder == SHARDS and entry.name == owner and owner not in kept
                )
                unused = unused and not any(owner.startswith(run.id) for run in litter.live)
            else:
                unused = entry.name.startswith(TEMPORARY) and entry.modified < time.time() - _UNOWNED
            litter.paths += [f"{folder}/{entry.name}".lstrip("/")] if unused else []

    doomed = {*litter.paths, *litter.receipts}
    litter.size += sum(
        e.size for f, entries in files_in.items() for e in entries if not e.is_folder and f"{f}/{e.name}" in doomed
    )
    for name, size in sizes.items():
        shard, array, *_ = f"{name}/".split("/")
        litter.size += size if doomed & {f"{SHARDS}/{shard}", f"{SHARDS}/{shard}/{array}"} else 0
    return litter


def _litter_of_copy(store: Store) -> Litter:
    """Nothing in a copy becomes outdated. One that has not finished may be running, and leaves no heartbeat."""
    before = time.time() if store.names("", layout.MANIFEST) else time.time() - _UNOWNED
    litter = Litter([])
    for folder in ("", SHARDS, MANIFESTS, layout.COPY_NOTES):
        for entry in store.entries(folder):
            if entry.name.startswith(TEMPORARY) and entry.modified <= before:
                path = f"{folder}/{entry.name}".lstrip("/")
                litter.paths.append(path)
                litter.size += (
                    sum(e.size for e in store.entries(path, recursive=True)) if entry.is_folder else entry.size
                )
    return litter


def _unused_provenance(store: Store, receipts: list[Receipt], ledger: Ledger) -> list[str]:
    """That of producers which neither the plan nor any remaining receipt names."""
    named = {name for receipt in receipts for name in receipt.producers} | {each.id for each in ledger.plan.producers}
    reader = ProvenanceReader(store)
    reader.skim()
    known = reader.by_path()
    return [path for path, run in known.items() if run.producers and not named & {p.identity.id for p in run.producers}]


def _spare_manifests(store: Store, entries: list[FileInfo], older_than: float, litter: Litter) -> set[tuple[str, str]]:
    """The (shard, producer) pairs that the current manifest, and those replaced lately, serve."""
    footers = []
    with contextlib.suppress(FileNotFoundError):
        footers.append(manifest.read_footer(store, layout.MANIFEST)[0])
    current = [f"{footer.digest}.parquet" for footer in footers]
    files = [entry for entry in entries if entry.name.endswith(".parquet") and not entry.name.startswith(TEMPORARY)]
    files.sort(key=lambda entry: (entry.modified, entry.name in current))
    # Each was replaced when the next was written. One that is newer than the current one lost a race.
    last = files[-1].modified if files and current else time.time()
    for entry, replaced in zip(files, [later.modified for later in files[1:]] + [last]):
        if entry.name in current:
            continue
        if replaced <= time.time() - older_than or not older_than:
            litter.paths.append(f"{MANIFESTS}/{entry.name}")
            continue
        litter.spared += 1
        with contextlib.suppress(FileNotFoundError, CorruptError):  # then it serves nobody
            footers.append(manifest.read_footer(store, f"{MANIFESTS}/{entry.name}")[0])
    return {
        (footer.shard_ids[shard].tobytes().hex(), array.producer)
        for footer in footers
        for shard in range(len(footer.shard_ids))
        for array, _ in footer.files(shard)
    }


def _drop_receipts(ledger: Ledger, receipts: list[Receipt], served: set[tuple[str, str]], litter: Litter) -> set[str]:
    ids = [name.decode() for name in ledger.receipts.ids.tolist()]
    needed = set(served)
    for producer, pieces in zip(ledger.plan.producers, ledger.pieces):
        needed |= {(ids[n], producer.id) for n in np.unique(pieces.within(ledger.wanted).receipts)}
    counted = {ids[number] for number in np.unique(ledger.entries.receipt)}
    shards, voided = {shard for shard, _ in needed}, {tuple(void) for receipt in receipts for void in receipt.voids}
    dropped, voids = set(), []
    for receipt in receipts:
        if receipt.id in shards:  # it may still hold the arrays of a feature that was since rebuilt
            for array, _ in receipt.files():
                void = receipt.id, array.producer, 0, receipt.rows
                if void[:2] not in needed and void not in voided:
                    voids.append(void)
                    litter.paths.append(f"{SHARDS}/{receipt.id}/{array.name}")
                    litter.later.add(litter.paths[-1])
        elif receipt.arrays or not (receipt.id in counted or any(void[0] in shards for void in receipt.voids)):
            dropped.add(receipt.id)
            if receipt.id in counted or receipt.voids:
                litter.later |= {path_of(receipt.id), f"{SHARDS}/{receipt.id}"}
            if receipt.id in counted:  # its revisions, listings, skips and failures outlive its rows
                litter.successors.append(
                    dataclasses.replace(
                        receipt, id=layout.new_id(receipt.id[: layout.RUN]), spans=receipt.spans[:0], arrays=[]
                    )
                )
    litter.successors += [Receipt(layout.new_id(), [], voids=voids)] if voids else []
    # A void outlives the receipt that it corrects, even if this is cut short.
    litter.receipts = [path_of(r.id) for r in sorted(receipts, key=lambda r: bool(r.voids)) if r.id in dropped]
    return dropped
