"""What one finished piece of a copy holds. It is written after its shards are in place, and only `copy` reads it."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.errors import CorruptError
from featcache.format import document, forms
from featcache.format.layout import COPY_NOTES, ID
from featcache.format.many_files import map_files
from featcache.format.shard import ARRAY_FORM, Array
from featcache.storage import Store

PIECE_DIGITS = 20  # of a piece's name, with which its shards' ids begin
_SUFFIX = ".note"
_FACTS = {"shards": [(ID.fullmatch, forms.count, [ARRAY_FORM], [forms.count])]}
_COLUMNS = {"runs": forms.column("uint32", 3, None)}


class CopiedShard(NamedTuple):
    name: str
    rows: int
    arrays: list[Array]
    sizes: list[int]  # of their files


class CopyNote(NamedTuple):
    shards: list[CopiedShard]
    runs: NDArray[np.uint32]  # as a footer stores them, with the numbers of these shards

    @classmethod
    def of(cls, shards: list[CopiedShard], numbers: NDArray[np.int64]) -> CopyNote:
        """From each sample's shard. A shard has its samples in order."""
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        runs = np.array([np.diff(starts, append=len(numbers)), numbers[starts], starts], np.uint32)
        for number in range(len(shards)):
            own = runs[1] == number
            runs[2, own] = np.cumsum(runs[0, own]) - runs[0, own]
        return cls(shards, runs)

    def file_sizes(self) -> dict[str, int]:
        return {
            array.file(shard.name, size, shard.rows).path: size
            for shard in self.shards
            for array, size in zip(shard.arrays, shard.sizes)
        }

    def write(self, store: Store, piece: str) -> None:
        store.jot(note_path(piece), document.dump({"shards": self.shards}, {"runs": self.runs}))


def shard_name(piece: str, number: int) -> str:
    return f"{piece}{number:04x}"


def note_path(piece_or_shard: str) -> str:
    return f"{COPY_NOTES}/{piece_or_shard[:PIECE_DIGITS]}{_SUFFIX}"


def read_notes(store: Store) -> dict[str, CopyNote]:
    """The sound ones, by their pieces' names. The piece of any other is only copied again."""

    def read(piece: str) -> CopyNote | None:
        with suppress(FileNotFoundError, CorruptError), document.parsing(piece, ""):
            facts, columns = document.load(store.read(note_path(piece)), _FACTS, _COLUMNS)
            shards = [
                CopiedShard(name, rows, list(map(Array.from_json, arrays)), sizes)
                for name, rows, arrays, sizes in facts["shards"]
            ]
            return CopyNote(shards, columns["runs"])
        return None

    pieces = [name.removesuffix(_SUFFIX) for name in store.names(COPY_NOTES) if name.endswith(_SUFFIX)]
    return {piece: note for piece, note in zip(pieces, map_files(store, read, pieces)) if note}
