"""What featcache's other steps may ask of any Dataset, beyond what users may."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from featcache.dataset import rows as view_rows
from featcache.dataset.chain import Chain, Ints, Segment, Transform
from featcache.dataset.dataset import Dataset
from featcache.dataset.gathering import Sample
from featcache.dataset.joins.reader import Join
from featcache.dataset.numbering import numbering_of
from featcache.dataset.reader import Reader
from featcache.dataset.source import Source, column_digest
from featcache.format import document


def plain(dataset: Dataset) -> Dataset:
    """The same view with no transform and no tensors. The tags of `tags=` still come inside its samples."""
    return Dataset(dataset._chain.plain(), dataset._rows)


def all_stored(dataset: Dataset) -> Dataset:
    """As `plain`, but with all that the transforms are given. In a join, that may be two features of one name."""
    return Dataset(_unhidden(dataset._chain), dataset._rows)


def _unhidden(chain: Chain, rename: Transform | None = None) -> Chain:
    segments = []
    for reader, _, labels in chain.segments:
        if not isinstance(reader, Join):
            segments.append(Segment(reader.plain(), rename, labels))
            continue
        links = []
        for number, link in enumerate(reader.links):
            hidden = set(link.chain.features) - set(reader.owned_by(number))
            links.append(
                link._replace(chain=_unhidden(link.chain, partial(_renamed, hidden, number) if hidden else None))
            )
        segments.append(Segment(Join(links, "last" if reader.clash == "last" else "first"), rename, labels))
    return Chain(segments, chain.inside)


def _renamed(names: set[str], side: int, sample: Sample) -> Sample:
    return {f"{name} (of Dataset {side + 1})" if name in names else name: value for name, value in sample.items()}


def transforms(dataset: Dataset) -> list[Transform]:
    """The users' functions that it applies, each once."""
    return list({id(each): each for each in dataset._chain.transforms}.values())


def numbering(dataset: Dataset) -> str:
    """Empty unless its keys are row numbers, and else a name for the rows that they count. All views share it."""
    return numbering_of(dataset._chain)


def rows_digest(dataset: Dataset) -> str:
    """Which rows of its caches it has. Unlike its digest, that is the same for each node's own build."""
    return view_rows.RowMap(dataset._rows).digest


def sources(dataset: Dataset) -> list[Source]:
    """The caches that it has samples of."""
    chain = dataset._chain
    if len(chain.sources) == 1:
        return chain.sources
    found = (each.reader.source for each in chain.stored(view_rows.as_array(dataset._rows)) if each.reader.features)
    return list(dict.fromkeys(found))


def expect(dataset: Dataset, indices: Sequence[int]) -> None:
    """Tell it a batch that will be read after the next, so that a cold disk can begin on it."""
    chain = dataset._chain
    if any(reader.is_cold for reader in chain.readers):
        for reader, _, rows in chain.stored(view_rows.pick(dataset._rows, indices)):
            reader.expect(rows)


def whereabouts(dataset: Dataset, start: int, stop: int) -> bytes:
    """A digest of where the stored values, keys and tags of `dataset[start:stop]` lie. It reads no file.

    Shards and receipts never change, so equal digests mean equal samples. A cache's growth or move changes none.
    """
    rows = view_rows.as_array(dataset._rows[start:stop])
    return bytes.fromhex(document.digest(*_in_chain(dataset._chain, rows)))


def _in_chain(chain: Chain, rows: Ints) -> Iterator[object]:
    yield [chain.features, chain.inside, [(name, chain.tag_type(name)) for name in chain.tag_names]]
    for (reader, _, labels), places, own in chain.by_segment(rows):
        yield places
        yield from ([(name, column_digest(values)) for name, values in each.at(own).items()] for each in labels)
        if isinstance(reader, Join):
            yield reader.clash
            for link in reader.links:
                yield from _in_chain(link.chain, link.rows[own])
        else:
            yield from _in_cache(reader, own)


def _in_cache(reader: Reader, rows: Ints) -> Iterator[object]:
    footer = reader.source.footer
    producers = [footer.features[name] for name in reader.features]
    yield list(zip(reader.features, producers))
    tables = [(footer.shard_ids, runs) for runs in footer.runs if set(producers) & set(runs.producers)]
    # Keys and tags are from the first producer's receipts, until they are replaced.
    tables += [footer.tag_rows] if footer.tag_rows else [(footer.shard_ids, runs) for runs in footer.runs[:1]]
    if not tables:  # its samples have no features
        yield from (footer.digest, rows)
    for ids, runs in tables:
        shards, shard_rows = runs.locate(rows)
        yield np.ascontiguousarray(ids[shards]).reshape(-1)
        yield shard_rows
