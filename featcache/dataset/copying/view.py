"""Any view: new shards from its pieces, and a new manifest from their notes and its keys and tags."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from featcache.dataset import stored
from featcache.dataset.copying.chunks import ChunkReader
from featcache.dataset.copying.pieces import CopyPlan, plan_copy
from featcache.dataset.copying.shards import write_piece
from featcache.dataset.dataset import Dataset
from featcache.format import manifest
from featcache.format.copy_note import CopiedShard, CopyNote
from featcache.format.manifest import ROW_GROUP, UNNUMBERED, Footer, Runs, arrow_schema
from featcache.format.shard import Array
from featcache.storage import Store

_WINDOW = 16 * ROW_GROUP  # rows that are read at once. For each window, a shuffled view reads all of its manifests.


class ViewCopier:
    def __init__(self, view: Dataset) -> None:
        self._plan = plan_copy(view)
        self._pieces = {piece.name: piece for piece in self._plan.pieces}
        self._chunks = ChunkReader()
        self.name = self._plan.name
        self.pieces = {name: len(piece.rows) for name, piece in self._pieces.items()}

    def write_piece(self, piece: str, store: Store, scratch: str) -> CopyNote:
        return write_piece(store, self._pieces[piece], self._chunks, scratch)

    def footer(self, notes: dict[str, CopyNote]) -> Footer:
        return _footer_of(self._plan, notes)

    def write_manifest(self, file: str, footer: Footer) -> None:
        manifest.write_manifest(file, footer, _row_groups(self._plan))


def _footer_of(plan: CopyPlan, notes: dict[str, CopyNote]) -> Footer:
    shards: list[CopiedShard] = []
    tables = {bundle.producer: [np.zeros((3, 0), np.uint32)] for bundle in plan.bundles}
    for piece in plan.pieces:
        note = notes[piece.name]
        tables[piece.bundle.producer].append(note.runs + np.array([[0], [len(shards)], [0]], np.uint32))
        shards += note.shards
    layouts: dict[tuple[Array, ...], int] = {}
    table = np.zeros((len(shards), 2 + max((len(shard.arrays) for shard in shards), default=0)), np.int64)
    for row, shard in zip(table, shards):
        row[: 2 + len(shard.sizes)] = shard.rows, layouts.setdefault(tuple(shard.arrays), len(layouts)), *shard.sizes
    chain = plan.view._chain
    producers = {name: bundle.producer for bundle in plan.bundles for name in bundle.chain.features}
    origins = {source.footer.digest: source.footer for source in chain.sources}.values()
    footer = Footer(
        rows=len(plan.view),
        features={name: producers[name] for name in chain.features},
        schema=chain.schema,
        tags=_tag_types(plan),
        unfinished=sum(origin.unfinished for origin in origins),
        layouts=[list(layout) for layout in layouts],
        shard_ids=np.frombuffer(bytes.fromhex("".join(shard.name for shard in shards)), np.uint8).reshape(-1, 12),
        shard_table=table,
        runs=[Runs.load([producer], np.hstack(runs)) for producer, runs in tables.items()],
        numbering=stored.numbering(plan.view) or UNNUMBERED,
    )
    footer.digest = footer.digest_with([plan.name])
    return footer


def _tag_types(plan: CopyPlan) -> dict[str, str]:
    chain = plan.view._chain
    return {name: chain.tag_type(name) or "" for name in chain.tag_names}


def _row_groups(plan: CopyPlan) -> Iterator[pa.Table]:
    columns = arrow_schema(_tag_types(plan))
    for start in range(0, len(plan.view), _WINDOW):
        window = plan.view[start : start + _WINDOW]
        table = pa.table({name: window._column(name, dictionary=False) for name in columns.names})
        for first in range(0, len(table), ROW_GROUP):
            group = table.slice(first, ROW_GROUP)
            yield group if group.schema == columns else group.combine_chunks().cast(columns)
