"""`featcache copy`: some samples and features of a cache, as a new one."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click

from featcache.cli.options import Json, cache_argument
from featcache.errors import UsageError
from featcache.storage import options_for_out
from featcache.storage.secrets import public_url
from featcache.units import show_command, show_count, show_duration, show_some

if TYPE_CHECKING:
    from featcache.dataset.dataset import Dataset

_MANY = ("--features", "--where", "--keys")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class _ManyWords(click.Command):
    """Once CACHE and OUT are given, `--features a b` stands for `--features a --features b`, and so on."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled: list[str] = []
        places = 0  # of CACHE and OUT, how many have come
        flag = None
        words = iter(args)
        for word in words:
            if word.startswith("-"):
                flag, equals, _ = word.partition("=")
                spelled += [word] if equals else [word, *filter(None, [next(words, None)])]
            elif flag in _MANY and places == 2:
                spelled += [flag, word]
            else:
                spelled.append(word)
                places += 1
                flag = None
        return super().parse_args(ctx, spelled)


@click.command(cls=_ManyWords)
@cache_argument
@click.argument("out")
@click.option("--features", metavar="NAME ...", multiple=True, help="Only these features.")
@click.option(
    "--where",
    metavar="TAG=VALUE ...",
    multiple=True,
    help="Only the samples with these tags. Name a tag again to allow another value.",
)
@click.option("--keys", metavar="KEY|@LIST ...", multiple=True, help="Only these samples, in this order.")
@click.option("--workers", type=int, metavar="N", help="How many threads copy at once.")
def copy(
    cache: str,
    storage_options: dict[str, Json] | None,
    out: str,
    features: tuple[str, ...],
    where: tuple[str, ...],
    keys: tuple[str, ...],
    workers: int | None,
) -> None:
    """Write a cache, or part of it, as a new and compact one. Run it again to go on after a stop.

    OUT is a new or empty folder, or a URL.
    """
    import featcache as fc

    started = time.monotonic()
    view = fc.open(cache, storage_options=storage_options)
    if features:
        names = [name for word in features for name in ([word] if word in view.features else word.split(","))]
        view = fc.open(cache, features=names, storage_options=storage_options)
    if keys:
        view = _with_keys(view, [key for word in keys for key in _keys_in(word, storage_options)])
    if where:
        view = view.filter(**_conditions(view, where))
    if (keys or where) and not len(view):
        given = " and ".join(flag for flag, words in (("--keys", keys), ("--where", where)) if words)
        raise UsageError(
            f"No sample is chosen by {given}. `{show_command('info', public_url(cache))}` shows the tags' values."
        )
    copied = fc.copy(view, out, workers=workers, storage_options=options_for_out(cache, out, storage_options))
    took = show_duration(time.monotonic() - started)
    click.echo(f"{public_url(out)} holds {show_count(len(copied), 'sample')}; copied in {took}.")


def _keys_in(word: str, storage_options: dict[str, Json] | None) -> list[str]:
    from featcache.inputs.lists.list_file import read_list
    from featcache.inputs.names import item_name

    if word != "-" and not word.startswith("@"):
        return [word]
    entries = read_list(word.removeprefix("@"), public_url(word), storage_options)
    return [item_name(entry.get("key", entry) if isinstance(entry, dict) else entry) for entry in entries]


def _with_keys(view: Dataset, keys: list[str]) -> Dataset:
    keys = list(dict.fromkeys(keys))
    try:
        return view.subset(keys)
    except KeyError:
        absent = [repr(key) for key, row in zip(keys, view._search(keys)) if row < 0]
        raise UsageError(
            f"--keys names {show_count(len(absent), 'key')} that the cache lacks: {show_some(absent)}. Take them out."
        ) from None


def _conditions(view: Dataset, words: tuple[str, ...]) -> dict[str, list[object]]:
    wanted: dict[str, list[object]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise UsageError(f"--where takes TAG=VALUE, with no spaces round the =; got {word!r}.")
        kind = view._chain.tag_type(name) or "str"
        try:
            wanted.setdefault(name, []).append(_value(text, kind))
        except (KeyError, ValueError):
            raise UsageError(f"--where {word}: the tag {name!r} is {kind}. Give a value of that type.") from None
    return wanted


def _value(text: str, kind: str) -> object:
    if kind == "bool":
        return _BOOLEANS[text.lower()]
    return int(text) if kind == "int" else float(text) if kind == "float" else text
