"""What the recipes share: finding and reading files, on disk or at a URL, and cutting long ones into parts."""

from __future__ import annotations

import codecs
import gzip
import importlib.util
import io
import itertools
import os
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any, Callable, Generic, TypeVar, Union, cast

import featcache as fc

T = TypeVar("T")
Part = Union[str, tuple[str, int]]  # a whole file, or a file and the number of one of its parts


def require(extra: str, *modules: str) -> None:
    """Refuse to start without an optional library, rather than fail in every worker."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise fc.UsageError(
            f'This needs {" and ".join(missing)}. In featcache\'s folder, run: pip install ".[{extra}]"'
        )


def is_url(path: str) -> bool:
    return "://" in path


def filesystem(url: str) -> Any:
    return _connect(url.partition("://")[0], os.getpid())


@cache
def _connect(protocol: str, process: int) -> Any:
    """One filesystem for each process, since a connection does not survive a fork."""
    import fsspec

    return fsspec.filesystem(protocol, skip_instance_cache=True, use_listings_cache=False)


def files_below(path: str) -> list[str]:
    """The file `path`, or all the files below the folder `path`, sorted. Hidden folders and `._*` are left out."""
    if is_url(path):
        remote = filesystem(path)
        found = [remote.unstrip_protocol(name) for name in remote.find(path)]
        found = [name for name in found if "/." not in os.path.dirname(name)[len(path.rstrip("/")) :]]
    else:
        found = list(_walk(path, set())) if os.path.isdir(path) else [path]
    return sorted(name for name in found if not os.path.basename(name).startswith("._"))


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    # Datasets are often put together from links to folders, so follow them, each once.
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif not entry.name.startswith("."):
            if entry.is_symlink():
                target = os.path.realpath(entry.path)
                if target in seen or os.path.join(os.path.realpath(folder), "").startswith(os.path.join(target, "")):
                    continue
                seen.add(target)
            yield from _walk(entry.path, seen)


def find(path: str, *choices: tuple[str, ...]) -> list[str]:
    """A file itself; or, below a folder, the files that end in the first choice of suffixes that any file has."""
    if filesystem(path).isfile(path) if is_url(path) else not os.path.isdir(path):
        return [path]
    files = [file for file in files_below(path) if not os.path.basename(file).startswith(".")]
    for suffixes in choices:
        if found := [file for file in files if file.lower().endswith(suffixes)]:
            return found
    return []


def open_bytes(path: str) -> IO[bytes]:
    """A local file or a URL, to read."""
    return cast(IO[bytes], filesystem(path).open(path, "rb")) if is_url(path) else open(path, "rb")


def read_if_there(path: str) -> bytes | None:
    try:
        if is_url(path):
            return bytes(filesystem(path).cat_file(path))
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except FileNotFoundError:
        return None


def read(path: str, what: str) -> bytes:
    """A file's bytes. `what` says what the file is, for the error if it is missing."""
    data = read_if_there(path)
    if data is None:
        raise fc.Error(f"{path} is missing: it is {what}. Copy or unpack the dataset again.")
    return data


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """A text file, gzipped or not, in UTF-8, 16 or 32, with any line ends.

    Bytes that are not UTF-8 come through as lone surrogates, so that `check_text` can name their line.
    """
    try:
        with open_bytes(path) as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if _peek(raw).startswith(b"\x1f\x8b") else raw
            with io.TextIOWrapper(data, encoding_of(_peek(data)), "surrogateescape") as text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise fc.Error(f"{path} is cut off or damaged ({error}). Copy it again.") from None


def _peek(file: IO[bytes]) -> bytes:
    head = file.read(4)
    file.seek(0)
    return head


def encoding_of(head: bytes) -> str:
    """The Unicode encoding that a text's first four bytes show, with a mark or without."""
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(head.find(b"\0"), "utf-8-sig")


def check_text(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise fc.Error(f"{where} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise fc.Error(f"{where} is binary data, not text.")


class Parts(Generic[T]):
    """Cuts the entries of a long file into inputs of `size` entries, which spread over nodes and workers.

    A gzipped file cannot be entered in the middle. So a worker keeps its place between two parts,
    and passes through the file once, however many of them it is given.
    """

    def __init__(self, entries: Callable[[str], Generator[T, None, None]], size: int) -> None:
        self.entries, self.size = entries, size
        self.path, self.position = "", 0
        self.stream: Iterator[T] = iter(())

    def inputs(self, path: str) -> list[Part]:
        """The path of a short file, or a `(path, part)` for each part of a long one."""
        count = -(-sum(1 for _ in self.entries(path)) // self.size)
        return [(path, part) for part in range(count)] if count > 1 else [path]

    def read(self, item: Part) -> Iterator[T]:
        """The entries of one of the `inputs`."""
        if isinstance(item, str):
            return self.entries(item)
        path, part = item
        start = part * self.size
        if path != self.path or start < self.position:
            self.stream, self.position = self.entries(path), 0
        self.path = ""  # after an error the stream is spent, and the next part must start again
        found = list(itertools.islice(self.stream, start - self.position, start - self.position + self.size))
        self.path, self.position = path, start + self.size
        return iter(found)
