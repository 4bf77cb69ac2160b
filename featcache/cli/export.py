"""`featcache export`: the fixed-shape features, keys and tags as one ordinary Zarr group."""

from __future__ import annotations

import click

from featcache.cli.options import Json, cache_argument
from featcache.errors import UsageError
from featcache.units import show_count, show_text


@click.command()
@cache_argument
@click.argument("out", metavar="OUT.zarr")
def export(cache: str, storage_options: dict[str, Json] | None, out: str) -> None:
    """Write the fixed-shape features, keys and tags as one Zarr group, which xarray opens.

    OUT.zarr is a folder or a URL that does not exist yet.
    """
    try:
        import zarr
    except ImportError:
        zarr = None  # type: ignore[assignment]
    if zarr is None or zarr.__version__.startswith("2."):
        raise UsageError(
            "export needs zarr 3, which needs Python 3.11 or newer. It reads caches that any Python has built. "
            'Switch to such a Python. In featcache\'s folder, run: pip install "."'
        )
    from featcache.export import write_group

    exported = write_group(cache, out, storage_options)
    click.echo(f"Exported {show_count(exported.samples, 'sample')}: {', '.join(map(show_text, exported.arrays))}")
    for name, reason in exported.left_out.items():
        click.echo(f"Left out {show_text(name)}: {reason}")
