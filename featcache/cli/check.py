"""`featcache check`: computes some stored samples again, and compares them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

from featcache.cli.job_options import JobCommand, job_options, read_job
from featcache.errors import BuildError
from featcache.units import show_count, show_some, show_text

if TYPE_CHECKING:
    from featcache.builder.change.check import Checked


@click.command(cls=JobCommand)
@click.option("--out", metavar="CACHE", required=True, help="The cache to compare with.")
@job_options
@click.option("--samples", type=int, metavar="N", default=16, show_default=True, help="How many to compute again.")
def check(samples: int, **arguments: Any) -> None:
    """Compute some stored samples again, and show each feature's largest difference. Exits 1 where values differ.

    It takes the arguments of `build`, and changes nothing.
    """
    from featcache.builder.change.check import check as check_cache

    found = check_cache(*read_job(**arguments), samples)
    click.echo(f"Changed: {show_some(found.changes, limit=20)}." if found.changes else "No change to the job is seen.")
    width = max((len(feature.name) for feature in found.features), default=0)
    for feature in found.features:
        click.echo(f"{show_text(feature.name):<{width}}  {_line(feature)}")
    for problem in found.problems:
        click.echo(f"Not compared: {show_text(problem)}")
    if stale := [feature.name for feature in found.features if feature.stale]:
        raise BuildError(
            f"The job no longer gives what is stored for {show_some(stale)}. Build with --rebuild. If that computes "
            "nothing, the build cannot see the change: build with --redo LABEL, where LABEL is any new word."
        )
    if not found.features:
        raise BuildError("No sample could be compared. Fix any problem that is named above, or raise --samples.")
    if found.changes and not any(feature.is_random for feature in found.features):
        click.echo("These samples are the same. If the change cannot affect any other sample, build with --keep.")


def _line(feature: Checked) -> str:
    size = (
        f"largest difference {feature.largest:.3g}"
        if math.isfinite(feature.largest)
        else "shapes, types or text differ"
    )
    counted = show_count(feature.samples, "sample")
    if feature.stale:
        is_whole = feature.stale == feature.name or feature.stale.startswith(f"{feature.name} (")
        if len(feature.differing) < feature.samples:
            counted = f"{len(feature.differing):,} of {counted}, such as {feature.differing[0]!r}"
        return f"DIFFERS on {counted}: {size}" + ("" if is_whole else f"; in {feature.stale}")
    if feature.is_random:
        return f"may differ each time it is computed, so nothing is known: {size} on {counted}"
    return f"equal on {counted}: {size}"
