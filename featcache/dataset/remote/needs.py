"""Which files are worth fetching whole, and when they are read. It sees only a manifest's footer, and indices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.chunk_file import ChunkFile

if TYPE_CHECKING:
    from featcache.dataset.dataset import Dataset
    from featcache.dataset.reader import Reader
    from featcache.dataset.source import Source

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
# Indices of a view, and how likely this machine is to read each. One number for all holds for the whole pass.
Chances = tuple[Union[range, Ints], Union[float, Floats]]

BLOCK = 1 << 18  # indices that are looked up together
_HALF = 0.495  # an exact half, less a dropped last batch
_WORTH_A_VISIT = 1 / 64  # of a shard; fewer samples are sooner read one by one


class Glimpse(NamedTuple):
    """Evenly spaced samples from all that this machine's ranks will read. In one turn, each rank reads one sample."""

    indices: Ints
    turns: Ints  # ascending
    weight: float  # the samples that each stands for
    laps: float  # how often the pass goes through the view, if more than once
    pace: int  # turns from one sample of a shard to its next
    blur: int  # turns from one selected sample of a shard to its next


class Need(NamedTuple):
    source: Source
    file: ChunkFile


class Visit(NamedTuple):
    """A stretch of turns in which a file is read."""

    first: int
    last: int
    need: Need


class _Part(NamedTuple):
    """Features of one cache that lie in the same shards."""

    source: Source
    number: int  # of their runs in the footer
    features: tuple[str, ...]

    def needs(self, shard: int) -> list[Need]:
        footer = self.source.footer
        producers = {footer.features[name] for name in self.features}
        return [
            Need(self.source, file)
            for array, file in footer.files(shard)
            if array.producer in producers and array.feature in (None, *self.features)
        ]

    def is_worth(self, reads: Floats) -> NDArray[np.bool_]:
        """For each shard, by how many of its samples this machine reads."""
        return reads > 0 if self.source.prefetch else reads >= self.source.footer.shard_rows * _HALF


def may_prefetch(source: Source) -> bool:
    return source.disk_cache[0] is not None and source.prefetch is not False


def _parts(reader: Reader) -> Iterator[_Part]:
    footer = reader.source.footer
    for number, runs in enumerate(footer.runs):
        features = tuple(name for name in reader.features if footer.features[name] in runs.producers)
        if features and may_prefetch(reader.source):
            yield _Part(reader.source, number, features)


def _locate(dataset: Dataset, indices: Any) -> Iterator[tuple[_Part, Ints, Ints]]:
    """Each part that stores some of these samples, with their places among the indices, and their shards."""
    for reader, places, rows in dataset._chain.stored(dataset._resolve(indices)):
        for part in _parts(reader):
            yield part, places, part.source.footer.runs[part.number].locate(rows)[0].astype(np.int64)


def of_reader(reader: Reader) -> list[Need]:
    """All files of its features."""
    return [
        need
        for part in _parts(reader)
        for shard in np.unique(part.source.footer.runs[part.number].shards).tolist()
        for need in part.needs(shard)
    ]


def of_batch(dataset: Dataset, indices: Iterable[int]) -> list[Need]:
    located = _locate(dataset, indices)
    return [need for part, _, shards in located for shard in set(shards.tolist()) for need in part.needs(shard)]


def of_pass(dataset: Dataset, chances: Iterable[Chances]) -> list[Need]:
    """The files of the shards of which this machine will read at least half."""
    is_forced = any(source.prefetch for source in dataset._chain.sources)
    reads: dict[_Part, Floats] = {}
    for indices, chance in chances:
        if np.ndim(chance) == 0 and chance < _HALF and not is_forced:
            continue
        each = np.broadcast_to(chance, len(indices))
        for first in range(0, len(indices), BLOCK):
            for part, places, shards in _locate(dataset, indices[first : first + BLOCK]):
                counts = np.bincount(shards, each[first + places], len(part.source.footer.shard_ids))
                reads[part] = reads.get(part, 0.0) + counts
    return [
        need
        for part, counts in reads.items()
        for shard in np.flatnonzero(part.is_worth(counts)).tolist()
        for need in part.needs(shard)
    ]


def visits(dataset: Dataset, glimpse: Glimpse) -> list[Visit]:
    """When those files are read, in the order of need. A shard that two lanes share is visited twice."""
    seen: dict[_Part, list[Ints]] = defaultdict(list)
    for part, places, shards in _locate(dataset, glimpse.indices):
        seen[part].append(np.stack([glimpse.turns[places], shards]))
    found = []
    for part, pairs in seen.items():
        both = np.concatenate(pairs, axis=1)
        turns, shards = both[:, np.lexsort(both)]
        rows = part.source.footer.shard_rows
        is_worth = part.is_worth(np.bincount(shards, minlength=len(rows)) * (glimpse.weight / glimpse.laps))
        # A pause in which a whole shard could be read ends a visit.
        is_first = np.append(True, (np.diff(shards) != 0) | (np.diff(turns) > glimpse.pace * rows[shards[1:]]))
        starts = np.flatnonzero(is_first).tolist()
        for start, end in zip(starts, [*starts[1:], len(turns)]):
            shard = shards.item(start)
            if is_worth[shard] and (end - start) * glimpse.weight >= rows[shard] * _WORTH_A_VISIT:
                first, last = turns.item(start) - glimpse.blur, turns.item(end - 1) + glimpse.blur
                found += [Visit(first, last, need) for need in part.needs(shard)]
    return sorted(found, key=lambda visit: visit.first)
