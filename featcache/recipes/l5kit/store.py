"""Reads the tables of an l5kit store: Zarr v2 arrays of records, which zarr 3 cannot open."""

from __future__ import annotations

import json

import numcodecs
import numpy as np
from numcodecs.compat import ensure_contiguous_ndarray

import featcache as fc
from featcache.recipes.common.dataset_files import read
from featcache.recipes.common.geometry import Array

FIELDS = {
    "scenes": ("frame_index_interval",),
    "frames": ("timestamp", "agent_index_interval", "ego_translation", "ego_rotation"),
    "agents": ("centroid", "extent", "yaw", "track_id", "label_probabilities"),
}


class ZarrTable:
    """One of a store's tables, for reading from front to back: it keeps the chunk that it decoded last."""

    def __init__(self, store: str, name: str) -> None:
        self.path = f"{store}/{name}"
        text = read(
            f"{self.path}/.zarray", f"the description of the store's {name} (a hidden file, which `cp *` skips)"
        )
        try:
            meta = json.loads(text)
            (self.length,), (self.chunk_length,) = meta["shape"], meta["chunks"]
            self.dtype = np.dtype([(field, kind, *map(tuple, shape)) for field, kind, *shape in meta["dtype"]])
            missing = [field for field in FIELDS[name] if field not in (self.dtype.names or ())]
            if missing:
                raise ValueError(f"its records lack {', '.join(missing)}")
            configs = [config for config in (meta["compressor"], *reversed(meta.get("filters") or ())) if config]
            if any(config["id"] == "pickle" for config in configs):
                raise ValueError("its chunks are pickles, and reading those would run code")
            self.codecs = [numcodecs.get_codec(config) for config in configs]
        except (ValueError, KeyError, TypeError) as error:
            raise fc.Error(
                f"{self.path}/.zarray does not describe l5kit's {name}: {error}. Point --inputs at a store of the "
                "Lyft Level 5 prediction dataset, or unpack this one again."
            ) from None
        self._number, self._records = -1, np.empty(0, self.dtype)

    def rows(self, start: int, stop: int) -> Array:
        if not 0 <= start <= stop <= self.length:
            raise fc.Error(
                f"{self.path} has {self.length} rows, but the store refers to rows {start} to {stop} of it. "
                "Its tables do not belong together: unpack it again."
            )
        rows = np.empty(stop - start, self.dtype)
        # Copying bytes is many times faster than copying records, which numpy does field by field.
        raw, size, at = rows.view(np.uint8), self.dtype.itemsize, start
        while at < stop:
            number, offset = divmod(at, self.chunk_length)
            count = min(stop - at, self.chunk_length - offset)
            raw[(at - start) * size :][: count * size] = self._chunk(number)[offset * size :][: count * size]
            at += count
        return rows

    def _chunk(self, number: int) -> Array:
        if number != self._number:
            path = f"{self.path}/{number}"
            data = read(path, "a chunk of the store")  # Zarr would read a missing one as zeros
            try:
                for codec in self.codecs:
                    # Blosc trusts the length in its header, and would read past the end of a cut-off chunk.
                    if codec.codec_id == "blosc" and int.from_bytes(bytes(data[12:16]), "little") != len(data):
                        raise ValueError("its length differs from the one in its header")
                    data = codec.decode(data)
                records = ensure_contiguous_ndarray(data).view(np.uint8)
                if len(records) != self.chunk_length * self.dtype.itemsize:
                    raise ValueError(f"it does not hold {self.chunk_length} records")
            except MemoryError:
                raise
            except Exception as error:  # each codec has errors of its own
                raise fc.Error(f"{path} is cut off or damaged: {error}. Copy or unpack the store again.") from None
            self._number, self._records = number, records
        return self._records
