"""A job's `select`: list every input and let it choose, or find the choice that `featcache plan --save` kept."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from featcache.builder.node import Node
from featcache.builder.tasks import WorkMaker, worker_config
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.plan import Selection, saved_selection
from featcache.inputs.find import Inputs
from featcache.job import identity
from featcache.pool.backlog import Backlog
from featcache.pool.supervisor import Supervisor
from featcache.progress import Progress, say
from featcache.worker.protocol import ListOnly

if TYPE_CHECKING:
    import pyarrow as pa


class Chosen(NamedTuple):
    """The samples to build, with their keys and tags. For a job without `select`, it is all of them."""

    selection: Selection
    table: pa.Table


def selection_digest(node: Node, inputs: Inputs) -> str:
    """Nodes that share it would make the same selection."""
    return document.digest(identity.choice_of(node.stages), *inputs.texts.values(), inputs.sizes, inputs.change_tokens)


def find_selection(node: Node, inputs: Inputs) -> Selection | None:
    if not node.stages.selects:
        return None
    if node.store and node.found_cache:
        saved = saved_selection(node.store, selection_digest(node, inputs), len(inputs.sizes))
        if saved:
            say("Using the selection that `featcache plan --save` made.")
            return saved
    if node.placement.num_nodes > 1 and inputs.remote.any():
        raise UsageError(
            "This job selects among the samples of all inputs, so every node would download every input. First run "
            "`featcache plan --save` once, with the same job, --set, --inputs and --out; then start the nodes."
        )
    chosen = choose(node, inputs)
    return chosen.selection if chosen else None


def choose(node: Node, inputs: Inputs, patience: float = math.inf) -> Chosen | None:
    """List all inputs, and let the job choose. None where that would take more than `patience` seconds."""
    from featcache.builder.sample_table import SampleTable

    table = SampleTable(inputs.texts)
    weights = inputs.sizes.astype(np.float64) + 1
    backlog = Backlog(np.arange(len(weights)), weights, WorkMaker(node, inputs).whole)
    started = time.monotonic()

    def watch(supervisor: Supervisor) -> None:
        status = supervisor.status
        progress.show(status)
        if time.monotonic() - started > patience * max(status.fraction, 0.25):
            supervisor.stop()

    with Progress("Listing") as progress:
        Supervisor(node.pool, worker_config(node, inputs, ListOnly()), backlog, node.limits, watch, table.add).run()
    if len(backlog):
        return None
    return Chosen(*table.select(node.stages.job if node.stages.selects else None))
