"""How a node takes up a source of rows."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence

from featcache.builder.node import Node
from featcache.builder.options import Options
from featcache.causes import users_code
from featcache.format.document import unpack_texts
from featcache.format.plan import Plan
from featcache.inputs.find import Inputs
from featcache.inputs.rows.api import GivenRows
from featcache.inputs.rows.memos import Memos
from featcache.inputs.rows.source import Finding, RowSource
from featcache.job.blocks import RowInputs
from featcache.job.fingerprint.reach import BehindRows, Reaches, reaches_of
from featcache.pool.processes import Pool


def source_of(given: RowInputs, options: Options, scratch: str) -> tuple[RowSource, BehindRows]:
    assert isinstance(given, GivenRows)
    with users_code("The dataset raised an error while featcache inspected it."):
        source = given.source(options.storage_options)
        return source, source.behind(str(options.out or scratch))


def take_rows(given: RowInputs, options: Options, pool: Pool, reaches: Reaches) -> tuple[RowSource, Reaches]:
    """Readies the pool for them. A dataset is as much a part of the job as a global is, so the job reaches further."""
    source, behind = source_of(given, options, pool.scratch)
    pool.stages.take_rows(source.dataset)
    if behind.values:
        reaches = reaches_of(pool.stages, behind)
    pool.load_rows(reaches.sources, reaches.bindings)
    return source, reaches


def finding_of(
    node: Node, plans: Sequence[Plan], find_files: Callable[[object], Inputs], *, may_write: bool
) -> Finding:
    earlier = {name: size for plan in plans[:1] for name, size in zip(unpack_texts(plan.texts), plan.sizes.tolist())}
    placement = node.placement
    position = placement.rank / placement.num_nodes
    if placement.is_elastic and placement.num_nodes == 1:
        position = random.SystemRandom().random()
    numbering = plans[0].numbering if plans else ""
    return Finding(
        earlier, numbering, not node.stages.calls_samples, Memos(node.store, may_write, position), find_files
    )
