"""The content of a remote file, which may be stored compressed under a `Content-Encoding`, as `gsutil cp -z` does."""

from __future__ import annotations

import io
import shutil
import tempfile
import zlib
from typing import BinaryIO

from featcache.errors import StorageError
from featcache.storage import Store
from featcache.storage.encodings import CODECS, is_named_for

GZIP = b"\x1f\x8b"  # how such a file starts
_IN_MEMORY = 8 << 20  # bytes


def read_content(store: Store) -> bytes:
    """All of the file that is at a store's own URL."""
    content = io.BytesIO()
    save_content(store, "", content)
    return content.getvalue()


def save_content(store: Store, path: str, file: BinaryIO, scratch: str | None = None) -> None:
    """Fill an empty file, which must be readable too, with what the remote file's name promises."""
    where = store.where(path)
    encodings = store.save(path, file)
    for place, encoding in reversed(list(enumerate(encodings))):
        file.seek(0)
        if encoding.endswith("gzip") and file.read(2) != GZIP:  # the label is wrong
            continue
        # Servers often label `a.tar.gz` as encoded. It is to stay a gzip file, unless it was compressed twice.
        if place == 0 and is_named_for(where, encoding) and not _holds_gzip(file):
            continue
        _unpack(file, encoding, where, scratch)


def _holds_gzip(file: BinaryIO) -> bool:
    file.seek(0)
    try:
        return zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(file.read(1 << 17), 2) == GZIP
    except zlib.error:
        return False


def _unpack(file: BinaryIO, encoding: str, where: str, scratch: str | None) -> None:
    import pyarrow as pa

    with tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=scratch) as packed:
        file.seek(0)
        shutil.copyfileobj(file, packed)
        packed.seek(0)
        file.seek(0)
        file.truncate()
        with pa.CompressedInputStream(packed, CODECS[encoding]) as stream:
            while True:
                try:
                    block = stream.read(1 << 20)
                except (OSError, pa.ArrowException) as error:
                    raise StorageError(
                        f"{where} is stored with Content-Encoding: {encoding}, but is cut off or damaged ({error}). "
                        "Upload it again."
                    ) from None
                if not block:
                    return
                file.write(block)
