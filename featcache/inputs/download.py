"""Remote inputs for a job: as a local copy for as long as a worker needs it, or through fsspec."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Union

from featcache.errors import StorageError
from featcache.inputs.content import save_content
from featcache.inputs.filesystem import public
from featcache.inputs.names import Item
from featcache.storage import Store, open_store
from featcache.storage.local import OUT_OF_FILES, explain

_BLOCK = 8 << 20  # bytes
_IN_FLIGHT = 32 << 20
_USUAL_PROTOCOLS = {"s3a": "s3", "gcs": "gs"}  # for those that have two names

FileInput = Union[str, tuple[str, Item]]  # a path, or a path and a part of what lies there


class _Copy(NamedTuple):
    size: int
    local: str


def usual_spelling(url: str) -> str:
    protocol, separator, rest = url.partition("://")
    return _USUAL_PROTOCOLS.get(protocol, protocol) + separator + rest


@contextmanager
def fsspec_defaults(storage_options: Mapping[str, object] | None, urls: Iterable[str]) -> Iterator[None]:
    """Lets a job's own `fsspec.open(url)` use the build's options, for the protocols of these URLs."""
    protocols = {url.partition("://")[0] for url in urls} if storage_options else set()
    if not protocols:
        yield
        return
    from fsspec.config import conf

    before = dict(conf)
    conf.update({protocol: {**conf.get(protocol, {}), **(storage_options or {})} for protocol in protocols})
    try:
        yield
    finally:
        conf.clear()
        conf.update(before)


def options_in_force(url: str) -> dict[str, object]:
    """The options that `fsspec_defaults`, or the user's own fsspec settings, give for a URL.

    fsspec would apply them unasked, but a Store must know them: to hide them, and to share no client of other options.
    """
    from fsspec.config import conf

    options = {}
    for protocol, some in conf.items():
        if usual_spelling(url).startswith(usual_spelling(f"{protocol}://")):
            options.update(some)
    return options


@contextmanager
def fetched(value: FileInput, scratch: str, storage_options: Mapping[str, object] | None) -> Iterator[FileInput]:
    """The file, folder or `(path, part)` at a URL, copied below `scratch` with its base name, and removed after."""
    url = value[0] if isinstance(value, tuple) else value
    store = open_store(url, storage_options)
    folder = None
    try:
        try:
            os.makedirs(scratch, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="input-", dir=scratch)
            local = _below(folder, public(url).rpartition("/")[2] or "input", url)
            top = store.stat("")
            files = store.entries(recursive=True) if top.is_folder else [top._replace(name="")]
            places = {file.name: _below(local, file.name, url) if file.name else local for file in files}
            plain = {file.name: _Copy(file.size, places[file.name]) for file in files if not file.is_encoded}
            longer = _download(store, plain)
            for file in files:
                if file.is_encoded or file.name in longer:
                    os.makedirs(os.path.dirname(places[file.name]), exist_ok=True)
                    with open(places[file.name], "w+b") as copy:
                        save_content(store, file.name, copy, scratch=folder)
            for file in files:  # blocks of two versions would make a file that never was
                may_mix = file.size > _BLOCK or file.name in longer
                if may_mix and store.stat(file.name).change_token != file.change_token:
                    raise _changed(store, file.name)
        except FileNotFoundError:
            raise StorageError(f"{public(url)} is gone since the inputs were listed. Run the build again.") from None
        except OSError as error:
            if error.errno in OUT_OF_FILES:
                raise explain(error, scratch) from None
            raise StorageError(
                f"Could not copy {public(url)} to {scratch}: {error.strerror or error}. Free some space there, or set "
                "TMPDIR to a folder with room for one input per worker."
            ) from None
        yield (local, value[1]) if isinstance(value, tuple) else local
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _below(folder: str, name: str, url: str) -> str:
    """An object's name is data: one with `..` in it must not choose a place outside the scratch folder."""
    path = os.path.normpath(os.path.join(folder, name))
    if not path.startswith(os.path.join(os.path.normpath(folder), "")):
        raise StorageError(f"{public(url)} holds an object named {name!r}, which cannot be a local file. Rename it.")
    return path


def _download(store: Store, files: Mapping[str, _Copy]) -> set[str]:
    """Copy each name to its local path. A few blocks, or many small files, are in flight at once.

    Returns those that are longer than they were listed, as when a server unpacks them. Their copies are of no use.
    """
    blocks: list[tuple[str, int, int | None]] = []
    held = 0
    longer = set()

    def flush() -> None:
        for (name, start, end), data in zip(blocks, store.read_ranges(blocks)):
            expected = (files[name].size if end is None else end) - start
            if len(data) < expected:
                raise _changed(store, name)
            if len(data) > expected:
                longer.add(name)
            os.makedirs(os.path.dirname(files[name].local), exist_ok=True)
            with open(files[name].local, "ab") as file:
                file.write(data)
        blocks.clear()

    for name, (size, _) in files.items():
        for start in range(0, size or 1, _BLOCK):
            # The last block is asked for with no end, so that nothing beyond the listed size can be missed.
            blocks.append((name, start, start + _BLOCK if start + _BLOCK < size else None))
            held += min(_BLOCK, size - start)
            if held >= _IN_FLIGHT:
                flush()
                held = 0
    flush()
    return longer


def _changed(store: Store, name: str) -> StorageError:
    return StorageError(f"{store.where(name)} changed while it was being fetched. Run the build again.")
