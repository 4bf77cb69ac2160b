"""A shard's arrays: how each is described, to Zarr and to the manifest, and how its chunks decode."""

from __future__ import annotations

import json
import math
import re
import struct
from typing import Any, Callable, NamedTuple, Optional

import numpy as np

from featcache.format import forms
from featcache.format.chunks import record
from featcache.format.chunks.chunk_file import CHECKSUM, Chunk, ChunkFile, Damage
from featcache.format.chunks.codec import CODECS, Codec, decompress
from featcache.format.chunks.values import DTYPES, MAX_RECORD, converter, is_leaf
from featcache.format.layout import SHARDS

SAFE_NAME = re.compile(r"(?!__)[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
GROUP = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}}).encode()
_NUMBER_CODES = {"bool": "?", "int": "q", "float": "d"}  # struct's
ARRAY_FORM: forms.Form = (str, str, forms.maybe(str), str, str, [forms.count], (frozenset(CODECS), forms.count))


class Array(NamedTuple):
    """One array of a shard: typed, with one feature of one shape, or else of records."""

    name: str  # of its folder
    producer: str  # the id of the code and settings that computed it
    feature: Optional[str]  # None where each record packs all the producer's features
    kind: str  # a leaf's kind, or "record"
    dtype: str
    shape: tuple[int, ...]
    codec: Codec

    @classmethod
    def from_json(cls, row: list[Any]) -> Array:
        name, producer, feature, kind, dtype, shape, codec = row
        array = cls(name, producer, feature, kind, dtype, tuple(shape), Codec(*codec))
        sound = not shape if kind == "record" else feature is not None and is_leaf(kind, dtype, len(shape))
        if not sound or not SAFE_NAME.fullmatch(name) or not 0 < array.chunk_limit <= MAX_RECORD + record.PREFIX:
            raise ValueError(f"impossible array {name!r}")
        return array

    @property
    def chunk_limit(self) -> int:
        """The most bytes that one sample's chunk decompresses to."""
        if self.kind == "record":
            return MAX_RECORD + record.PREFIX
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def file_name(self) -> str:
        return f"{self.name}/c" + ".0" * (1 + len(self.shape))

    def file(self, shard: str, size: int, rows: int) -> ChunkFile:
        return ChunkFile(f"{SHARDS}/{shard}/{self.file_name}", size, rows)

    def metadata(self, rows: int) -> bytes:
        """The array's zarr.json."""
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        crc = {"name": "crc32c"}
        typed = self.kind != "record"
        sharding = {
            "chunk_shape": [1, *self.shape],
            "codecs": [plain if typed else {"name": "vlen-bytes", "configuration": {}}, *self.codec.zarr(), crc],
            "index_codecs": [plain, crc],
            "index_location": "end",
        }
        attributes = {"producer": self.producer, "feature": self.feature, "kind": self.kind}
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *self.shape],
            "data_type": DTYPES[self.dtype].name if typed else "bytes",
            "fill_value": DTYPES[self.dtype].type(0).item() if typed else "",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows, *self.shape]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": attributes | ({"dtype": self.dtype} if typed else {}),
        }
        return json.dumps(document).encode()

    def decoder(self, tensors: bool) -> Callable[[Chunk, dict[str, object]], None]:
        """What puts the features in a verified chunk into a sample."""
        compressed = self.codec.name != "none"
        limit = self.chunk_limit
        if self.kind == "record":

            def decode_record(chunk: Chunk, sample: dict[str, object]) -> None:
                sample.update(record.decode_features(decompress(chunk, limit) if compressed else chunk, tensors))

            return decode_record

        feature = self.feature or ""
        shape = self.shape
        dtype = DTYPES[self.dtype]
        convert = converter(self.kind, self.dtype, tensors)
        length = limit + CHECKSUM

        if self.kind in _NUMBER_CODES and not compressed:
            unpack: Callable[..., tuple[float]] = struct.Struct(f"<{_NUMBER_CODES[self.kind]}{CHECKSUM}x").unpack

            def decode_number(chunk: Chunk, sample: dict[str, object]) -> None:
                if len(chunk) != length:
                    raise Damage("holds a chunk of the wrong size")
                (sample[feature],) = unpack(chunk)

            return decode_number

        def decode_typed(chunk: Chunk, sample: dict[str, object]) -> None:
            if compressed:
                array = decompress(chunk, limit, np.empty(shape, dtype))
            elif len(chunk) == length:
                array = np.ndarray(shape, dtype, chunk)
            else:
                raise Damage("holds a chunk of the wrong size")
            sample[feature] = convert(array) if convert else array

        return decode_typed
