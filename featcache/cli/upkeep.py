"""`featcache verify` and `featcache clean`."""

from __future__ import annotations

import click

from featcache.cli.options import Json, cache_argument
from featcache.errors import CorruptError
from featcache.storage import open_store
from featcache.units import parse_duration, show_command, show_count, show_size, show_text


@click.command()
@cache_argument
@click.option("--repair", is_flag=True, help="Drop what is damaged, so that the next build computes it again.")
def verify(cache: str, storage_options: dict[str, Json] | None, repair: bool) -> None:
    """Check every checksum, and name the damaged samples."""
    from tqdm import tqdm

    from featcache.ledger.upkeep.verify import Verification

    store = open_store(cache, storage_options)
    verification = Verification(store)
    with tqdm(
        total=verification.findings.size, unit="B", unit_scale=True, unit_divisor=1024, disable=None, leave=False
    ) as bar:
        found = verification.run(bar.update)
    for damage in found.damaged:
        click.echo(f"{store.where(damage.target.file.path)} {damage.problem}:")
        click.echo("\n".join(f"  {show_text(key)}" for key in damage.keys))
    others = dict(found.others)
    for problem in others:
        click.echo(problem)
    keys = {key for damage in found.damaged for key in damage.keys}
    parts = [show_count(count, noun) for count, noun in ((len(keys), "sample"), (len(others), "other file")) if count]
    if not parts:
        click.echo(f"Intact: {show_count(found.files, 'data file')}, {show_size(found.size)}.")
    elif repair:
        verification.repair()
        again = "Run the build again: it computes only what was lost, and then indexes."
        if verification.is_copy:
            again = "Run the same copy again: it copies only what was lost."
        click.echo(f"Dealt with the damage to {' and '.join(parts)}. {again}")
    else:
        again = "copy again" if verification.is_copy else "build again to recompute what was lost"
        command = show_command("verify", store.url, "--repair")
        raise CorruptError(f"Damaged: {' and '.join(parts)}. Restore the files, or run `{command}` and {again}.")


@click.command()
@cache_argument
@click.option(
    "--older-than",
    metavar="7d",
    default="7d",
    help="Keep the files of any manifest that was replaced less than this long ago.  [default: 7d]",
)
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
def clean(cache: str, storage_options: dict[str, Json] | None, older_than: str, dry_run: bool) -> None:
    """Remove what nothing refers to: outdated results, and files that killed runs left behind."""
    from featcache.ledger.heartbeat import show_runs
    from featcache.ledger.upkeep.clean import find_litter

    store = open_store(cache, storage_options)
    litter = find_litter(store, parse_duration(older_than, "--older-than"))
    paths = [*litter.receipts, *litter.paths]
    if dry_run:
        click.echo("".join(f"{show_text(path)}\n" for path in paths), nl=False)
    else:
        litter.remove(store)
    click.echo(
        f"{'Would remove' if dry_run else 'Removed'} {len(paths):,} "
        f"{'file or folder' if len(paths) == 1 else 'files and folders'}, {show_size(litter.size)}."
    )
    if litter.spared:
        click.echo(
            f"Kept the files of {show_count(litter.spared, 'replaced manifest')}, which a training run may still be "
            "reading. --older-than 0 removes them."
        )
    if litter.live:
        click.echo(f"A build is running ({show_runs(litter.live)}), so outdated results stay until it ends.")
