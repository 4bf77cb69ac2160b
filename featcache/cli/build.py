"""`featcache build` and `featcache index`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from featcache.cli.job_options import JobCommand, job_options, read_job
from featcache.cli.options import Json, cache_argument, max_failures
from featcache.storage.secrets import public_url
from featcache.units import show_command, show_count, show_duration

if TYPE_CHECKING:
    from featcache.ledger.report import Report


@click.command(cls=JobCommand)
@click.option("--out", metavar="CACHE", required=True, help="A folder or a URL that every node can write to.")
@job_options
def build(**arguments: Any) -> None:
    """Compute this node's share of a cache. Run it again to go on: finished work is never redone.

    JOB is FILE.py:NAME, MODULE:NAME or a recipe. A build on one node, or an elastic one, indexes the cache too.
    """
    from featcache.builder.build import build_node

    started, out = time.monotonic(), public_url(arguments["out"])
    report = build_node(*read_job(**arguments))
    took = show_duration(time.monotonic() - started)
    done = f"{_counts(report)}; {report.computed:,} computed{' by this node' * arguments['elastic']} in {took}"
    if report.complete:
        click.echo(f"{out} holds {done}.\n{_next_steps(out, report)}")
    elif report.partial:
        click.echo(f"{out} is partial, and holds {done}. The same command without --limit builds the rest.")
        click.echo(_next_steps(out, report))
    elif arguments["limit"]:
        click.echo(f"Done: {done}. This node did not change the manifest.")
    else:
        allowance = f" --max-failures {arguments['max_failures']}" if arguments["max_failures"] != "0" else ""
        click.echo(f"This node's share is done: {done}.")
        click.echo(f"When all nodes are done, run: {show_command('index', out)}{allowance}")


@click.command()
@cache_argument
@max_failures
@click.option("--allow-partial", is_flag=True, help="Index what exists, even if the cache is incomplete.")
@click.option("--wait", type=float, default=0, metavar="SECONDS", help="Wait this long for the nodes to finish.")
def index(
    cache: str, storage_options: dict[str, Json] | None, max_failures: str, allow_partial: bool, wait: float
) -> None:
    """Merge the nodes' work into the manifest that training opens."""
    import featcache as fc

    report = fc.index(
        cache, max_failures=max_failures, allow_partial=allow_partial, wait=wait, storage_options=storage_options
    )
    cache = public_url(cache)
    click.echo(
        f"{cache} holds {_counts(report)}{'' if report.complete else ', and is partial'}.\n{_next_steps(cache, report)}"
    )


def _counts(report: Report) -> str:
    others = [
        f"{count:,} {word}" for count, word in ((report.skipped, "skipped"), (report.failures, "failed")) if count
    ]
    return show_count(report.samples, "sample") + (f" ({', '.join(others)})" if others else "")


def _next_steps(cache: str, report: Report) -> str:
    if report.failures and not report.samples:
        return f"The cache is empty, since all failed. `{show_command('info', cache, '--failures')}` says why."
    if not report.samples:
        return "The cache is empty: the job listed, selected or kept no sample. Check its settings and inputs."
    return f"Look inside with `{show_command('info', cache)}`, and train from featcache.open({cache!r})."
