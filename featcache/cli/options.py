"""Arguments that several commands share."""

from __future__ import annotations

import json
from typing import Callable, Optional, TypeVar, Union

import click

Command = TypeVar("Command", bound=Callable[..., Optional[int]])  # it may return its exit status
Json = Union[None, bool, int, float, str, list["Json"], dict[str, "Json"]]


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Json] | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text may hold a secret, so it is not repeated.
        raise click.BadParameter("""give a JSON object, such as '{"profile": "lab"}'.""")
    return value


storage_options = click.option(
    "--storage-options", metavar="JSON", callback=_json_object, help="Options for the object store's fsspec filesystem."
)
max_failures = click.option(
    "--max-failures", metavar="N|P%", default="0", help="How many failures a complete cache may have.  [default: 0]"
)


def cache_argument(command: Command) -> Command:
    return click.argument("cache")(storage_options(command))
