"""`featcache compare`: a recipe's native features beside those of the builders that they stand for."""

from __future__ import annotations

import shlex

import click

from featcache.cli.job_options import JobCommand, inputs_option, set_option, split_settings
from featcache.errors import Error, UsageError
from featcache.units import show_command, show_count, show_text


@click.command(cls=JobCommand)
@click.argument("job", metavar="nuplan")
@inputs_option
@set_option
@click.option("--samples", type=int, metavar="N", default=16, show_default=True, help="How many to compare.")
def compare(job: str, inputs: list[str], settings: list[str], samples: int) -> None:
    """Compare the nuplan recipe's native features with the devkit's. Exits 1 at the first difference, and names it.

    Each sample is also computed by the devkit's and planTF's builders, or by yours with --set builders=FILE.py:NAME.
    """
    if job != "nuplan":
        check = show_command("check", job)
        raise UsageError(f"compare is for the recipe nuplan. `{check}` compares a job with its cache.")
    from featcache.recipes.nuplan.compare.run import compare as compare_sides

    found = compare_sides(inputs, split_settings(settings), samples)
    click.echo(f"Native side: --set {shlex.join(found.settings)}")
    width = max(map(len, found.agreements))
    for name, agreement in found.agreements.items():
        builder = type(agreement.builder).__name__
        equal = f"equal to {builder} on {show_count(agreement.equal, 'sample')}"
        verdict = f"{equal}: largest difference {agreement.largest:.3g}"
        click.echo(f"{name:<{width}}  {verdict if agreement.equal else f'not shown to equal {builder} on any sample'}")
        for cause, count in agreement.absent.most_common():
            click.echo(f"{'':<{width}}  neither side gives {show_count(count, 'sample')}: {show_text(cause)}")
    if found.difference:
        raise Error(f"The first difference is {found.difference}.")
    if unproven := [name for name, agreement in found.agreements.items() if not agreement.equal]:
        raise Error(f"No sample of {', '.join(unproven)} could be compared. Check the filters, or raise --samples.")
