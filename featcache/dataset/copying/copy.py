"""One copy from start to end: claim the folder, write the pieces that it lacks, and then the manifest."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from featcache.dataset import stored
from featcache.dataset.chain import Restorer
from featcache.dataset.copying.view import ViewCopier
from featcache.dataset.copying.whole import WholeCopier, whole_reader
from featcache.dataset.dataset import Dataset
from featcache.dataset.dataset import open as open_cache
from featcache.errors import CorruptError, StorageError, UsageError
from featcache.format import layout, manifest
from featcache.format.copy_note import CopyNote, read_notes
from featcache.format.manifest import Footer
from featcache.machine import usable_cores
from featcache.progress import Progress, Status, say
from featcache.storage import Store, open_store
from featcache.storage.local import TEMPORARY, writing
from featcache.units import show_some


class Copier(Protocol):
    name: str  # a digest of all that the copy is to hold
    pieces: dict[str, int]  # each piece's number of rows, by its name

    def write_piece(self, piece: str, store: Store, scratch: str) -> CopyNote: ...
    def footer(self, notes: dict[str, CopyNote]) -> Footer: ...
    def write_manifest(self, file: str, footer: Footer) -> None: ...


def copy(
    view: Dataset,
    out: str | os.PathLike[str],
    *,
    workers: int | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Dataset:
    """Write a view's stored features, keys and tags as a new cache, and open that.

    `out` is a new or empty folder, or one where the same copy was begun, which then goes on. `workers` is the number
    of threads, and `storage_options` are those of `out`.
    """
    if not isinstance(view, Dataset):
        raise UsageError(f"fc.copy takes a Dataset or a view, as in fc.copy(fc.open(path), out); got {view!r:.100}.")
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"workers takes a number of threads, 1 or more; got {workers!r}.")
    store = open_store(out, storage_options)
    whole = whole_reader(view)
    copier: Copier = WholeCopier(whole) if whole else ViewCopier(view)
    if transforms := stored.transforms(view):
        advice = "Pass the same transform= when you open the copy."
        if all(isinstance(each, Restorer) for each in transforms):
            advice = "The copy gives each of fc.cache's items as a dict of arrays."
        warnings.warn(
            f"fc.copy writes the stored values, and not what the transform makes of them. {advice}", stacklevel=2
        )
    _check_out(store, copier)
    with (
        _one_at_a_time(store),
        writing(tempfile.gettempdir()),
        tempfile.TemporaryDirectory("", "featcache-") as scratch,
    ):
        if not _check_out(store, copier):
            layout.create(store, copy=copier.name)
        notes = _write_pieces(store, copier, len(view), workers or _default_workers(store, view), scratch)
        _write_manifest(store, copier, copier.footer(notes), scratch)
    return open_cache(out, storage_options=storage_options)


def _default_workers(store: Store, view: Dataset) -> int:
    """More than the cores, since each waits for the disk or the network part of the time."""
    is_local = store.is_local and all(source.store.is_local for source in view._chain.sources)
    return min(max(4, usable_cores()), 16) if is_local else 8


def _check_out(store: Store, copier: Copier) -> bool:
    """Whether this copy was begun there. If not, the folder must be empty."""
    if store.is_local and os.path.isfile(store.url):
        raise UsageError(f"{store.url} is a file. Copy to a new or empty folder.")
    others = layout.strangers([entry.name for entry in store.entries()])
    begun = layout.copy_in(store)
    if begun == copier.name or not (others or begun):
        return bool(begun)
    holds = "a copy of other samples, features or tags" if begun else show_some(others)
    raise UsageError(f"{store.url} holds {holds}. Copy to a new or empty folder, or remove it. Nothing was changed.")


@contextmanager
def _one_at_a_time(store: Store) -> Iterator[None]:
    """The ranks of a node may all stage one cache. Without locks they write the same files, which is safe too."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            if store.is_local:
                import fcntl

                os.makedirs(store.url, exist_ok=True)
                folder = os.open(store.url, os.O_RDONLY)
                stack.callback(os.close, folder)
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    say(f"Waiting for another process that is copying to {store.url}.")
                    fcntl.flock(folder, fcntl.LOCK_EX)
                if layout.copy_in(store):
                    _remove_leavings(store)
        yield


def _remove_leavings(store: Store) -> None:
    """Remove the temporary files of a copy that was killed."""
    folders = (layout.SHARDS, layout.COPY_NOTES, layout.MANIFESTS)
    store.remove([f"{folder}/{name}" for folder in folders for name in store.names(folder, TEMPORARY)])


def _write_pieces(store: Store, copier: Copier, samples: int, workers: int, scratch: str) -> dict[str, CopyNote]:
    """Write the pieces that are missing, and return all notes. An old note counts only if its files are there."""
    notes = read_notes(store)
    sizes = _file_sizes(store) if notes else {}
    notes = {name: note for name, note in notes.items() if note.file_sizes().items() <= sizes.items()}
    left = [piece for piece in copier.pieces if piece not in notes]
    if left and notes:
        say(f"Resuming the copy in {store.url}: {len(left):,} of {len(copier.pieces):,} pieces are left.")

    def write(piece: str) -> int:
        notes[piece] = copier.write_piece(piece, store, scratch)
        notes[piece].write(store, piece)
        return copier.pieces[piece]

    total = sum(copier.pieces[piece] for piece in left)
    share = samples / max(sum(copier.pieces.values()), 1)  # of a sample, in each row of a piece
    done = 0
    threads = ThreadPoolExecutor(workers)
    try:
        with Progress("Copying") as progress:
            for future in as_completed([threads.submit(write, piece) for piece in left]):
                done += future.result()
                progress.show(Status(round(done * share), 0, 0, done / total, 0, 0))
    finally:
        threads.shutdown(cancel_futures=True)
    return notes


def _file_sizes(store: Store) -> dict[str, int]:
    return {f"{layout.SHARDS}/{entry.name}": entry.size for entry in store.entries(layout.SHARDS, recursive=True)}


def _write_manifest(store: Store, copier: Copier, footer: Footer, scratch: str) -> None:
    sizes = _file_sizes(store)
    if wrong := [store.where(path) for path, size in footer.file_sizes().items() if sizes.get(path) != size]:
        raise StorageError(
            f"These copied files are missing or have the wrong size: {show_some(wrong, limit=3)}. "
            "Run the same copy again."
        )
    path = layout.manifest_path(footer.digest)
    with suppress(FileNotFoundError, CorruptError):
        if all(manifest.check_manifest(store, each).digest == footer.digest for each in (layout.MANIFEST, path)):
            return
    staged = store.stage(layout.MANIFESTS, scratch)
    try:
        with writing(staged):
            copier.write_manifest(os.path.join(staged, os.path.basename(path)), footer)
        store.publish(staged, layout.MANIFESTS)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    store.copy(path, layout.MANIFEST)
