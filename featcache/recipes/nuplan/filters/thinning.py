"""The filters that compare scenarios across logs. They work on lists of row numbers, a list per scenario type."""

from __future__ import annotations

import hashlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa

UNTAGGED = "unknown"
Rows = NDArray[np.intp]


def thin(
    table: pa.Table,
    candidates: NDArray[np.bool_],
    *,
    per_type: int | None,
    total: int | float | None,
    seconds: float | None,
    seed: int | None,
) -> NDArray[np.bool_]:
    """Which `candidates` are left by the three limits, in the devkit's order. With a `seed`, they draw at random."""
    rows = np.flatnonzero(candidates)
    logs, _ = _ranks(table["input"])
    types, type_names = _ranks(table["type"])
    tokens = _numbers(table["key"])
    groups = _by_type(rows[logs[rows].argsort(kind="stable")], types, type_names)

    def keep(rows: Rows, count: int, stage: str) -> Rows:
        if seed is None or count >= len(rows):
            return rows[:: max(len(rows) // count, 1)][:count]
        return rows[_lots(tokens[rows], f"{seed} {stage}").argsort(kind="stable")[:count]]

    if per_type is not None:
        groups = {kind: keep(rows, per_type, "per type") for kind, rows in groups.items()}
    present = sum(map(len, groups.values()))
    wanted = math.ceil(total * present) if isinstance(total, float) else present if total is None else total
    if wanted < present or (isinstance(total, float) and present):
        untagged = groups.pop(UNTAGGED, rows[:0])
        tagged = present - len(untagged)
        if wanted > tagged:
            groups[UNTAGGED] = keep(untagged, wanted - tagged, "total")
        else:
            rows = np.concatenate(list(groups.values()))
            groups = _by_type(keep(rows[tokens[rows].argsort(kind="stable")], wanted, "total"), types, type_names)
    if seconds is not None:
        timestamps = table["timestamp"].to_numpy()
        groups = {kind: _spaced(rows, timestamps, seconds) for kind, rows in groups.items()}

    mask = np.zeros(len(table), bool)
    for rows in groups.values():
        mask[rows] = True
    return mask


def _by_type(rows: Rows, types: NDArray[Any], names: list[str]) -> dict[str, Rows]:
    rows = rows[types[rows].argsort(kind="stable")]
    return dict(zip(names, np.split(rows, types[rows].searchsorted(np.arange(1, len(names))))))


def _spaced(rows: Rows, timestamps: NDArray[np.int64], seconds: float) -> Rows:
    """The earliest row, and then each that is at least `seconds` after the last one kept."""
    rows = rows[timestamps[rows].argsort(kind="stable")]
    times = timestamps[rows] * 1e-6
    following = times.searchsorted(times + seconds)
    kept, at = np.zeros(len(rows), bool), 0
    while at < len(rows):
        kept[at] = True
        at = max(int(following[at]), at + 1)
    return rows[kept]


def _ranks(column: pa.ChunkedArray) -> tuple[NDArray[Any], list[str]]:
    """Each text's place among the column's sorted values, and those values."""
    import pyarrow as pa
    import pyarrow.compute as pc

    values = sorted(column.unique().to_pylist())
    return pc.index_in(column, pa.array(values, column.type)).to_numpy(), values


def _numbers(tokens: pa.ChunkedArray) -> NDArray[np.uint64]:
    """Tokens as numbers, which sort as their hex does."""
    slices = (tokens.slice(start, 65536).to_pylist() for start in range(0, len(tokens), 65536))
    return np.frombuffer(b"".join(bytes.fromhex("".join(part)) for part in slices), ">u8").astype(np.uint64)


def _lots(tokens: NDArray[np.uint64], salt: str) -> NDArray[np.uint64]:
    """A random number for each token (splitmix64's mixing).

    Unlike a generator's draw, it is the same under every numpy, and a larger limit keeps what a smaller one chose.
    """
    lots: NDArray[np.uint64] = tokens ^ np.uint64(int.from_bytes(hashlib.sha256(salt.encode()).digest()[:8], "big"))
    lots = (lots ^ (lots >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    lots = (lots ^ (lots >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    lots ^= lots >> np.uint64(31)
    return lots
