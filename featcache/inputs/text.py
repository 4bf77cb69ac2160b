"""Text files as people save them: gzipped or not, in UTF-8, 16 or 32, with a byte order mark or without."""

from __future__ import annotations

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from featcache.errors import Error
from featcache.inputs.content import GZIP
from featcache.inputs.filesystem import public
from featcache.inputs.reading import open_bytes

UTF_8 = "utf-8-sig"
_TELLING = 512  # bytes at a text's start that decide its encoding
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(data: bytes, *, may_hold_nul: bool = False) -> str:
    """The encoding of a text, or of its start. `may_hold_nul` is for text such as `find -print0` writes."""
    for bom, encoding in _BOMS.items():
        if data.startswith(bom):
            return encoding
    # Without a mark, UTF-16 shows by its zeros: one of each ASCII character's two bytes.
    if not may_hold_nul and 0 in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    if len(data) % 2 == 0:
        even, odd = data[0:_TELLING:2], data[1:_TELLING:2]
        if odd.count(0) > len(odd) / 2 and even.count(0) < len(even) / 8:
            return "utf-16-le"
        if even.count(0) > len(even) / 2 and odd.count(0) < len(odd) / 8:
            return "utf-16-be"
    return UTF_8


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """A local file or a URL, with any line ends.

    Bytes that are not UTF-8 come through as lone surrogates, so that `check_text` can name their line.
    """
    try:
        with open_bytes(path) as raw:
            data = gzip.GzipFile(fileobj=raw) if _start_of(raw).startswith(GZIP) else raw
            with io.TextIOWrapper(data, encoding_of(_start_of(data)), "surrogateescape") as text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise Error(f"{public(path)} is cut off or damaged ({error}). Copy it again.") from None


def _start_of(file: BinaryIO | gzip.GzipFile) -> bytes:
    start = file.read(_TELLING)
    file.seek(0)
    return start


def check_text(text: str, where: str) -> None:
    """Refuse a piece of what `open_text` gave, if it is no text after all."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Error(f"{where} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise Error(f"{where} is binary data, not text.")
