"""The footer of a ledger's manifest. Its digest names the manifest, so it alone tells whether one is current."""

from __future__ import annotations

from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featcache.format import schema
from featcache.format.manifest import UNNUMBERED, Footer, Runs, TagRows
from featcache.format.plan import Plan
from featcache.format.receipt import read_rows
from featcache.format.schema import Schema
from featcache.format.shard import Array
from featcache.format.tags import arrow_numbers, common_type, tag_names
from featcache.ledger.ledger import Ledger
from featcache.ledger.pieces import Pieces
from featcache.ledger.served import packed_ids
from featcache.ledger.spans import Ints, groups_of, joined, mask_of, offsets, unrolled
from featcache.storage import Store


def footer_of(store: Store, ledger: Ledger, unfinished: int) -> Footer:
    receipts = ledger.receipts
    ids = [producer.id for producer in ledger.plan.producers]
    by_producer = [pieces.within(ledger.built) for pieces in ledger.pieces]
    used, numbers = _numbered(joined([pieces.receipts for pieces in by_producer]), len(receipts))
    serves = np.array([mask_of(pieces.receipts, len(receipts))[used] for pieces in by_producer]).T
    layouts, table, schemas = _shards(ledger, used, serves)

    tag_pieces = ledger.tag_pieces.within(ledger.built)
    tagging, tag_numbers = _numbered(tag_pieces.receipts, len(receipts))
    retagged = receipts.ids[tagging[receipts.has_only_tags[tagging]]]
    footer = Footer(
        rows=int((tag_pieces.ends - tag_pieces.starts).sum()),
        features={path[0]: producer for producer, leaves in schemas.items() for path in leaves},
        schema={path: leaf for leaves in schemas.values() for path, leaf in leaves.items()},
        tags=_tag_types(store, ledger, tag_pieces, tagging),
        unfinished=unfinished,
        layouts=layouts,
        shard_ids=packed_ids(receipts.ids[used]),
        shard_table=table,
        runs=_shared([_runs([name], pieces, numbers) for name, pieces in zip(ids, by_producer)]),
        numbering=_numbering(ledger.plan),
        parents=ledger.plan.parents,
    )
    if len(retagged):
        footer.tag_rows = TagRows(packed_ids(receipts.ids[tagging]), _runs([], tag_pieces, tag_numbers))
    footer.digest = footer.digest_with([name.decode() for name in retagged.tolist()])
    return footer


def schema_of_whole_shards(ledger: Ledger) -> Schema | None:
    """Of the shards all of whose rows are served. None if there are no others."""
    found: Schema = {}
    has_others = False
    for number, all_pieces in enumerate(ledger.pieces):
        pieces = all_pieces.within(ledger.built)
        served = np.bincount(pieces.receipts, pieces.ends - pieces.starts, len(ledger.receipts))
        has_others |= bool(((served > 0) & (served < ledger.receipts.rows)).any())
        whole = np.flatnonzero((served > 0) & (served == ledger.receipts.rows))
        serves = np.tile(np.arange(len(ledger.pieces)) == number, (len(whole), 1))
        if len(whole):
            found |= _shards(ledger, whole, serves)[2][ledger.plan.producers[number].id]
    return found if has_others else None


def _numbering(plan: Plan) -> str:
    """Files and blocks of rows may have numbers for names, as a range's items do. Unlike those, they have a size."""
    looks_counted = len(plan) and plan.sizes[0] and plan.name(0).isdecimal()
    return plan.numbering or (UNNUMBERED if looks_counted else "")


def _numbered(receipts: Ints, count: int) -> tuple[Ints, NDArray[np.uint32]]:
    """The different ones in the order in which they first appear, and for every receipt its place among those."""
    used = receipts[np.sort(np.unique(receipts, return_index=True)[1])]
    numbers = np.zeros(count, np.uint32)
    numbers[used] = np.arange(len(used))
    return used, numbers


def _shards(ledger: Ledger, used: Ints, serves: NDArray[np.bool_]) -> tuple[list[list[Array]], Ints, dict[str, Schema]]:
    """The layouts, the shard table and each producer's schema. `serves` tells, for each shard, which producers."""
    ids = [producer.id for producer in ledger.plan.producers]
    groups = []
    for pattern, places, numbers in ledger.receipts.by_pattern(used):
        roles = np.unique(serves[places], axis=0, return_inverse=True)[1].reshape(-1)
        groups += [(places[own], pattern, numbers[own]) for _, own in groups_of(roles)]
    layouts: dict[tuple[Array, ...], int] = {}
    schemas: dict[str, Schema] = {producer: {} for producer in ids}
    table = np.zeros((len(used), 2 + max((len(pattern.arrays) for _, pattern, _ in groups), default=0)), np.int64)
    table[:, 0] = ledger.receipts.rows[used]
    for places, pattern, numbers in sorted(groups, key=lambda group: group[0][0]):
        wanted = {name for name, is_served in zip(ids, serves[places[0]]) if is_served}
        arrays = [written for written in pattern.arrays if written.array.producer in wanted]
        table[places, 1] = layouts.setdefault(tuple(written.array for written in arrays), len(layouts))
        table[places, 2 : 2 + len(arrays)] = numbers[:, [written.size for written in arrays]]
        for written in pattern.spanning(numbers):
            if written.array.producer in wanted:
                schema.merge(schemas[written.array.producer], written.schema.items())
    width = 2 + max(map(len, layouts), default=0)
    return [list(layout) for layout in layouts], np.ascontiguousarray(table[:, :width]), schemas


def _tag_types(store: Store, ledger: Ledger, pieces: Pieces, numbers: Ints) -> dict[str, str]:
    """The type of each tag of these receipts."""
    receipts = ledger.receipts
    if ledger.served:  # where values must decide, they have done so already
        through = receipts.row_bounds[pieces.receipts] + pieces.rows
        served = ledger.served.tag_rows(receipts)
        lengths = pieces.ends - pieces.starts
        if lengths.sum() == ledger.served.footer.rows and _are_the_same_rows(
            through, lengths, served.starts, served.ends
        ):
            return ledger.served.footer.tags

    def values(name: str, place: int) -> pa.ChunkedArray:
        own = pieces.at(pieces.receipts == numbers[place])
        receipt = receipts[numbers.item(place)]
        column = read_rows(store, receipt, {name: receipt.tags[name]})[name]
        return column.take(arrow_numbers(unrolled(own.rows, own.ends - own.starts)))

    patterns = receipts.pattern_numbers[numbers].tolist()
    types = {}
    for name in tag_names(receipts.pattern_list[number].tags for number in dict.fromkeys(patterns)):
        kinds = [pattern.tags.get(name) for pattern in receipts.pattern_list]
        types[name] = common_type(name, [kinds[number] for number in patterns], partial(values, name))
    return types


def _are_the_same_rows(starts: Ints, lengths: Ints, other_starts: Ints, other_ends: Ints) -> bool:
    """Whether two lists of stretches give the same numbers in the same order, however they are cut."""

    def joined_up(starts: Ints, ends: Ints) -> Ints:
        breaks = np.flatnonzero(starts[1:] != ends[:-1])
        return joined([starts[:1], starts[breaks + 1], ends[breaks], ends[-1:]])

    return np.array_equal(joined_up(starts, starts + lengths), joined_up(other_starts, other_ends))


def _runs(producers: list[str], pieces: Pieces, numbers: NDArray[np.uint32]) -> Runs:
    starts, ends, receipts, rows = pieces
    lengths = ends - starts
    new = np.ones(len(starts), bool)
    new[1:] = (receipts[1:] != receipts[:-1]) | (rows[1:] != rows[:-1] + lengths[:-1])
    bounds = offsets(lengths)
    return Runs(producers, joined([bounds[:-1][new], bounds[-1:]]), numbers[receipts[new]], rows[new].astype(np.uint32))


def _shared(tables: list[Runs]) -> list[Runs]:
    """Producers that were computed together lie together, and share one table."""
    found: list[Runs] = []
    for runs in tables:
        twin = next((known for known in found if _lie_together(known, runs)), None)
        if twin:
            twin.producers.extend(runs.producers)
        else:
            found.append(runs)
    return found


def _lie_together(one: Runs, other: Runs) -> bool:
    pairs = (one.starts, other.starts), (one.shards, other.shards), (one.offsets, other.offsets)
    return all(np.array_equal(*pair) for pair in pairs)
