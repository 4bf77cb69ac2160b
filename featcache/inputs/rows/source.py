"""What all sources of rows have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Optional

import numpy as np
from crc32c import crc32c

from featcache.errors import UsageError
from featcache.inputs.find import Inputs
from featcache.inputs.rows.keys import KeyColumn, Keying
from featcache.inputs.rows.memos import Memos
from featcache.inputs.rows.scan import Cutting, Scan, ScannedBlock
from featcache.job.blocks import MapStyleDataset, RowBlock
from featcache.job.fingerprint.reach import BehindRows

# A block's size is the number of rows before it, divided by one of these. Where a job gives many samples for a row, a
# probe or a crash takes a whole block with it, so blocks are smaller.
_COARSE = 128
_FINE = 8192


class Finding(NamedTuple):
    """What a source needs of the build."""

    earlier: Mapping[str, int]  # the sizes of the inputs of the cache's plan, by name
    earlier_numbering: str
    row_is_sample: bool
    memos: Memos
    find_files: Callable[[object], Inputs]

    def cutting(self, files: int = 1) -> Cutting:
        return Cutting(self.earlier, files / (_COARSE if self.row_is_sample else _FINE))


class BlockInput(NamedTuple):
    name: str
    block: RowBlock
    token: int  # of 32 bits, so that it is never taken for a file's time


class RowSource(ABC):
    dataset: Optional[MapStyleDataset] = None  # for the workers

    def __init__(self, key: KeyColumn) -> None:
        self.keying = Keying(key)

    def behind(self, out: str) -> BehindRows:
        """For a cache at `out`."""
        return BehindRows()

    @abstractmethod
    def inputs(self, finding: Finding) -> Inputs: ...


def refuse_repeated(columns: Iterable[object], source: str) -> None:
    """A row is a dict, which would keep only one of the two."""
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise UsageError(f"{source} has two columns named {repeated[0]!r}. Rename one.")


def blocks_of(scan: Scan, keying: Keying, make: Callable[[ScannedBlock], RowBlock]) -> list[BlockInput]:
    salt = crc32c(ascii([keying.column, scan.header]).encode())
    return [
        BlockInput(f"{keying.prefix}{found.start}", make(found), crc32c(b"%d %d" % (found.size, found.checksum), salt))
        for found in scan.blocks
    ]


def as_inputs(blocks: Iterable[BlockInput], source: str, numbering: str) -> Inputs:
    found = list(blocks)
    if not found:
        raise UsageError(f"{source} has no rows: there are no inputs to build.")
    return Inputs(
        [each.name for each in found],
        [each.block for each in found],
        np.array([each.block.count for each in found], np.int64),
        np.array([each.token for each in found], np.int64),
        np.zeros(len(found), bool),
        numbering,
    )
