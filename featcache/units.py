"""Sizes, durations and names as people type and read them."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Sequence

from featcache.errors import UsageError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])i?)?b?")
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(d|days?|h|hours?|m|min|minutes?|s|sec|seconds?)?")
_PERCENT = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")


def parse_percent(value: object) -> float | None:
    """`80%` as 0.8, or None for anything that is no percentage up to 100."""
    match = _PERCENT.fullmatch(str(value).strip())
    return float(match[1]) / 100 if match and float(match[1]) <= 100 else None


def parse_size(value: str | float, option: str, whole: int | None = None) -> int:
    """Bytes from `40G`, `40GB`, `40 GiB`, `0.5g`, a number or, given `whole`, `80%`.

    Every unit is a power of 1,024, as in Slurm and Docker.
    """
    share = parse_percent(value)
    match = _SIZE.fullmatch(str(value).strip().lower())
    if share and whole:
        return int(share * whole)
    if match and (size := int(float(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))):
        return size
    forms = "40G, 512MB or 0.5 GiB" + (", or a share such as 80%" if whole else "")
    raise UsageError(f"{option} is {value!r}, which is no size. Give one such as {forms}.")


def parse_duration(value: str, option: str) -> float:
    """Seconds from `7d`, `12h`, `30m`, `10s` or `0`."""
    match = _DURATION.fullmatch(value.strip().lower())
    if not match or (float(match[1]) and not match[2]):
        raise UsageError(f"{option} is {value!r}, which is no duration. Give one such as 7d, 12h, 30m or 0.")
    return float(match[1]) * {"d": 86400, "h": 3600, "m": 60, "s": 1}[(match[2] or "s")[0]]


def parse_word(text: str) -> object:
    """The number or other value that the text spells in JSON, or else the text."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def show_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1024
    return f"{size:.1f} {unit}" if size < 10 and unit != "B" else f"{size:.0f} {unit}"


def show_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_text(text: object) -> str:
    """Text that is safe on a terminal: keys and tags are data, and may hold control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def show_some(names: Sequence[object], total: int | None = None, limit: int = 5) -> str:
    """The first few of `total` names, and how many more there are."""
    shown = [show_text(name) for name in names[:limit]]
    more = (len(names) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")


def show_closest(word: object, known: Iterable[str]) -> str:
    """A sentence that names what a misspelt word may mean, with a space before it, or else nothing."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {name!r}?" for name in get_close_matches(str(word), list(known), 1))


def show_command(*words: str) -> str:
    """A featcache command that can be pasted into a shell."""
    return shlex.join(["featcache", *words])
