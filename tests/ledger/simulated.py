"""Nodes of a ranked build in one process. They plan, record and compare as real ones do, but start no worker.

In place of a worker, each input gets one shard, which is a copy of one real shard, and its receipt.
"""

import contextlib
import dataclasses
import io
import os
import tempfile
from pathlib import Path

import numpy as np

import featcache as fc
from featcache.builder.change.notice import compare_with_others, notice_changes, record
from featcache.builder.node import Node
from featcache.builder.options import Options
from featcache.builder.placement import Placement
from featcache.builder.planning import find_node_inputs, look_up, make_plan, read_earlier, settle_producers
from featcache.builder.present import present_of
from featcache.format import document, layout
from featcache.format.receipt import Entry, Receipt, table
from featcache.format.shard_writer import LayoutHints, ShardWriter
from featcache.job.fingerprint.reach import reaches_of
from featcache.job.stages import Stages
from featcache.ledger.heartbeat import Heartbeat, Run
from featcache.ledger.revisions import origins_of
from featcache.ledger.shares import share_of
from featcache.storage import open_store

ROWS = 20


class Numbers(fc.Job):
    def samples(self, name):
        for row in range(ROWS):
            yield fc.Sample(f"{name}-{row}", row, {"row": row})

    def compute(self, row):
        return {"points": np.full((row, 2), row, "f4"), "label": row}


class Shards:
    """Commits an input of a job like `Numbers`, as a worker would."""

    def __init__(self, store, stages, producer):
        self._store = store
        self._producer = producer
        self._folder = tempfile.TemporaryDirectory(dir=os.path.dirname(store.url) if store.is_local else None)
        writer = ShardWriter(self._folder.name, [LayoutHints(producer, None)], "lz4")
        for row in range(ROWS):
            writer.add([stages.flat(stages.job.compute(row))])
        self._arrays = writer.close()
        self._files = [path for path in Path(self._folder.name).rglob("*") if path.is_file()]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._folder.cleanup()

    def commit(self, run, context, name, entry):
        shard = layout.new_id(run)
        for file in self._files:
            path = f"{layout.SHARDS}/{shard}/{file.relative_to(self._folder.name)}"
            if self._store.is_local:
                os.makedirs(os.path.dirname(self._store.where(path)), exist_ok=True)
                os.link(file, self._store.where(path))
            else:
                self._store.write(path, file.read_bytes())
        names, entries, spans = document.pack_texts([name]), table([entry], len(entry)), table([[0, 0, ROWS]], 3)
        receipt = Receipt(shard, [self._producer], context, names, entries, spans, self._arrays)
        receipt.write(self._store, [f"{name}-{row}" for row in range(ROWS)], [{"row": row} for row in range(ROWS)])


class SimulatedNode:
    """Making one takes it as far as its first sample. What it says is in `said`."""

    def __init__(self, job, out, inputs, rank, num_nodes, **flags):
        self.said = io.StringIO()
        stages, store = Stages(job), open_store(out)
        options, placement = Options(out, inputs, **flags), Placement(rank, num_nodes, "a simulation")
        run = layout.new_id()[: layout.RUN]
        self.node = node = Node(
            stages, options, placement, store, layout.check_out(store), None, run, inputs, None, reaches_of(stages), {}
        )
        with contextlib.redirect_stderr(self.said):
            found = find_node_inputs(node)
            earlier = read_earlier(node)
            present = present_of(node, found)
            settled = settle_producers(node, found, earlier)
            plan = make_plan(node, found, settled.producers, None)
            outlook = look_up(node, found, present, plan, share_of(plan, rank, num_nodes))
            self.outlook, self.provenance = notice_changes(node, outlook, earlier, settled)
        if not node.cache_format:
            layout.create(store)
        if not earlier.has_only(self.outlook.plan):
            self.outlook.plan.write(store, earlier.number + 1)
        with Heartbeat(store, Run(run, rank, num_nodes)):  # its first beat and its last
            record(node, self.outlook, self.provenance)
        if self.outlook.opening:
            self.outlook.opening.write(store)
        self.left = np.flatnonzero(self.outlook.left).tolist()

    def compute(self, runs=None):
        """What is left of its share; or as other runs, from rank 0 on, the inputs that `runs` has for each."""
        node, inputs, states = self.node, self.outlook.inputs, self.outlook.ledger.inputs
        context = self.outlook.present.context
        origins = np.where(states.revision < 0, origins_of(inputs, context), states.origin)
        if not (runs or self.left):
            return self
        with Shards(node.store, node.stages, self.outlook.plan.producers[0].id) as shards:
            for rank, (run, places) in enumerate((runs or {node.run: self.left}).items()):
                if runs:
                    dataclasses.replace(self.provenance, run=run, rank=rank).write(node.store)
                for place in places:
                    stamp = inputs.sizes[place], inputs.change_tokens[place]
                    entry = Entry(max(0, states.revision[place]), origins[place], *stamp, ROWS, 1, 1, 1)
                    shards.commit(run, context, inputs.names[place], entry)
        return self

    def finish(self):
        if self.left:
            self.outlook = dataclasses.replace(self.outlook, ledger=self.outlook.ledger.refreshed(self.node.store))
        with contextlib.redirect_stderr(self.said):
            compare_with_others(self.node, self.outlook, self.provenance)
        assert not self.outlook.left.any()
        return self


def build_at_once(job, out, inputs, num_nodes):
    """All start, all compute, and then all end: so each finds all the others' receipts there."""
    nodes = [SimulatedNode(job, out, inputs, rank, num_nodes) for rank in range(num_nodes)]
    for node in nodes:
        node.compute()
    return [node.finish() for node in nodes]
