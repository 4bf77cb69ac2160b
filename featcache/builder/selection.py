"""A job's `select`: list every input and let it choose, or find the choice that `featcache plan --save` kept."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.present import Present
from featcache.builder.tasks import WorkMaker, worker_config
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.plan import UNLISTED, Selection, saved_selection
from featcache.inputs.find import Inputs
from featcache.job import identity
from featcache.job.fingerprint.values import text_of
from featcache.job.release1 import identity as release1
from featcache.job.settings import version_of
from featcache.ledger.report import FailureBudget
from featcache.ledger.spans import Ints
from featcache.pool.backlog import Backlog
from featcache.pool.supervisor import Supervisor
from featcache.pool.tally import Tally
from featcache.progress import Progress, say
from featcache.worker.protocol import Listings, ListOnly, Returned

if TYPE_CHECKING:
    import pyarrow as pa


class Chosen(NamedTuple):
    """The samples to build, with their keys and tags. For a job without `select`, it is all of them."""

    selection: Selection
    table: pa.Table


def selection_digest(node: Node, inputs: Inputs, present: Present) -> str:
    """Nodes that share it would make the same selection."""
    settings = [identity.settings_digest(node.stages, compared=compared) for compared in (True, False)]
    return _with_inputs(
        document.digest(
            node.stages.name, present.listing, settings, str(node.options.seed), text_of(version_of(node.stages.job))
        ),
        inputs,
    )


def _with_inputs(job: str, inputs: Inputs) -> str:
    return document.digest(job, *inputs.texts.values(), inputs.sizes, inputs.change_tokens)


def _saved(node: Node, inputs: Inputs, present: Present) -> Selection | None:
    if not (node.store and node.cache_format):
        return None
    saved = saved_selection(node.store, selection_digest(node, inputs, present), len(inputs.sizes))
    if saved is None and present.is_as_adopted:
        return saved_selection(node.store, _with_inputs(release1.choice_of(node.stages), inputs), len(inputs.sizes))
    return saved


def find_selection(node: Node, inputs: Inputs, present: Present) -> Selection | None:
    if not node.stages.selects:
        return None
    if saved := _saved(node, inputs, present):
        say("Using the selection that `featcache plan --save` made.")
        return saved
    if node.placement.is_elastic and inputs.remote.any():
        say(
            "Warning: this job selects among the samples of all inputs, so every node downloads every input. To do "
            "that only once, first run `featcache plan --save`, with the same job, --set, --inputs and --out."
        )
    elif node.placement.num_nodes > 1 and inputs.remote.any():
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
    if not _list_inputs(node, inputs, np.arange(len(inputs.sizes)), table.add, patience):
        return None
    return Chosen(*table.select(node.stages.job if node.stages.selects else None))


def listed_differently(node: Node, outlook: Outlook, places: Ints) -> list[int]:
    """List some inputs again, and return those whose keys or tags are not the stored ones."""
    stored = outlook.ledger.inputs.listing
    differing: set[int] = set()

    def compare(found: Returned) -> None:
        assert isinstance(found, Listings)
        differing.update(place for place, digest in found.digests.items() if digest not in (stored[place], UNLISTED))

    _list_inputs(node, outlook.inputs, places, compare)
    return sorted(differing)


def _list_inputs(
    node: Node, inputs: Inputs, places: Ints, receive: Callable[[Returned], None], patience: float = math.inf
) -> bool:
    """Returns whether all were listed in time."""
    backlog = Backlog(places, Tally(inputs.sizes.astype(np.float64) + 1), WorkMaker(node, inputs).whole)
    started = time.monotonic()
    budget = FailureBudget.parse(node.options.max_failures)

    def watch(supervisor: Supervisor) -> None:
        status = supervisor.status
        progress.show(status)
        supervisor.memory.stop_if_nothing_fits(status, supervisor.failures, len(inputs.sizes), budget)
        if time.monotonic() - started > patience * max(status.fraction, 0.25):
            supervisor.stop()

    with Progress("Listing", beside_job=node.pool.is_inline) as progress:
        Supervisor(node.pool, worker_config(node, inputs, ListOnly()), backlog, node.limits, watch, receive).run()
    return not len(backlog)
