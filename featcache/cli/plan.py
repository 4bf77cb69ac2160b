"""`featcache plan`: a dry run of a build."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from featcache.cli.info import common_values
from featcache.cli.job_options import JobCommand, job_options, read_job
from featcache.errors import BuildError, UsageError
from featcache.units import show_count, show_duration, show_size, show_some, show_text

if TYPE_CHECKING:
    from featcache.builder.estimate import DryRun, Estimate

_NODES, _VALUES = 32, 100  # the most nodes, and values of a tag, that are listed one by one


@click.command(cls=JobCommand)
@click.option("--out", metavar="CACHE", help="The cache, to see what is done already.")
@job_options
@click.option("--save", is_flag=True, help="Keep the job's selection in the cache, for all nodes to use.")
def plan(save: bool, **arguments: Any) -> None:
    """Show what a build would do, and estimate its time, disk and memory from a few trial samples.

    It takes the arguments of `build`, and without --save changes nothing.
    """
    from featcache.builder.estimate import dry_run, estimate

    if save and not arguments["out"]:
        raise UsageError("--save needs --out, the cache that the nodes will build.")
    if arguments["limit"]:
        click.echo("This is the plan of the whole build, without --limit.", err=True)
    with dry_run(*read_job(**arguments), save=save) as dry:
        for line in _describe(dry):
            click.echo(line)
        if save:
            click.echo("Saved the selection." if dry.outlook.plan.selection else "The job has no selection to save.")
        found = estimate(dry)
    if found is None:
        click.echo("Nothing is left to build.")
    elif found.failure and not found.trials and dry.outlook.ledger.done.any():
        click.echo(f"What is left still fails: {show_text(found.failure.line)}")
    elif found.failure and not found.trials:
        raise BuildError(f"Every trial sample failed.\n{found.failure.text}")
    else:
        for line in _forecast(dry, found):
            click.echo(line)


def _describe(dry: DryRun) -> Iterator[str]:
    plan, ledger, nodes = dry.outlook.plan, dry.outlook.ledger, dry.node.placement.num_nodes
    counts, size = ledger.counts(), f", {show_size(plan.sizes.sum())}" if plan.sizes.any() else ""
    yield f"job       {plan.job}"
    yield f"inputs    {len(plan):,}{size}: {show_some(dry.outlook.inputs.names[:3], len(plan))}"
    changed = f" ({dry.outlook.changed:,} changed)" if dry.outlook.changed else ""
    yield f"done      {show_count(int(ledger.done.sum()), 'input')}, {show_count(counts.samples, 'sample')}"
    yield f"left      {show_count(int((~ledger.done).sum()), 'input')}{changed}"
    for rank in range(min(nodes, _NODES) if nodes > 1 else 0):
        own = dry.outlook.share.owners == rank
        size = f", {show_size(plan.sizes[own].sum())}" if plan.sizes.any() else ""
        yield f"node {rank:<4} {show_count(int(own.sum()), 'input')}{size}; {(own & ~ledger.done).sum():,} left"
    if nodes > _NODES:
        yield f"          and {nodes - _NODES:,} more nodes"
    if dry.chosen is None:
        return
    table = dry.chosen.table
    yield f"samples   {len(table):,}" + (" selected" if plan.selection else "")
    for name in table.column_names[2:]:
        column = table[name]
        if "string" in str(column.type) and not name.startswith("_"):
            values, distinct = common_values(column, _VALUES)
            yield f"{show_text(name)}: {show_count(distinct, 'value')}"
            shown = values if distinct <= _VALUES else values[:5]
            yield from (f"  {count:>12,}  {show_text(value)}" for value, count in shown)


def _forecast(dry: DryRun, found: Estimate) -> Iterator[str]:
    from featcache.machine import usable_cores

    limits, nodes, about = dry.node.limits, dry.node.placement.num_nodes, "at least" if found.is_floor else "about"
    workers = min(limits.workers, found.fitting)
    busy = min(workers * nodes, found.samples if dry.can_split else int((~dry.outlook.ledger.done).sum()))
    crowded = f", if each has a core (this machine has {usable_cores()})" if workers > usable_cores() else ""
    yield f"From {show_count(found.trials, 'trial sample')}, for {about} {found.samples:,.0f} left:"
    crew = f"{show_count(workers, 'worker')} on each of {nodes} nodes" if nodes > 1 else show_count(workers, "worker")
    yield f"time      {about} {show_duration(found.seconds / busy)} with {crew}{crowded}"
    yield f"disk      {about} {show_size(found.size)}"
    fit = f"{show_count(found.fitting, 'worker')} fit in {show_size(limits.memory)}"
    memory = f"{show_size(found.need)} a worker and {show_size(found.base)} shared: {fit}"
    yield f"memory    {'not measured with --workers 0' if dry.node.pool.is_inline else memory}"
    if found.failure:
        yield f"A trial sample failed: {show_text(found.failure.line)}"
