"""The values of `Content-Encoding` that stand for compression."""

from __future__ import annotations

# With pyarrow's name for each. Its gzip reads zlib's format too, which is what HTTP calls deflate.
CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
_SUFFIXES = {"gzip": (".gz", ".tgz", ".gzip", ".svgz"), "brotli": (".br",), "zstd": (".zst", ".zstd")}


def encodings_in(header: str | None) -> list[str]:
    """In the order in which they were applied. Others, such as `aws-chunked` or a mistaken `utf-8`, change no byte."""
    return [name for name in map(str.strip, (header or "").lower().split(",")) if name in CODECS]


def is_named_for(name: str, encoding: str) -> bool:
    """Whether a file's name says that it is compressed like that."""
    return name.lower().endswith(_SUFFIXES[CODECS[encoding]])
