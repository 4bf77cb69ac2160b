"""How a build went: its counts, and its failures as people read them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from featcache.causes import Cause
from featcache.errors import UsageError
from featcache.format.layout import MANIFEST
from featcache.ledger.ledger import Counts, Failure, Ledger
from featcache.ledger.spans import Mask
from featcache.storage import Store
from featcache.units import parse_percent, show_count, show_some, show_text


class FailureBudget(NamedTuple):
    """How many failures a complete cache may have."""

    most: int
    fraction: float

    @classmethod
    def parse(cls, value: object) -> FailureBudget:
        share = parse_percent(value)
        if share is None and not str(value).strip().isdecimal():
            raise UsageError(f"--max-failures is {value!r}. Give a count such as 10, or a share such as 0.1%.")
        return cls(int(str(value)), 0) if share is None else cls(0, share)

    def allows(self, failures: int, attempts: int) -> bool:
        return failures <= max(self.most, self.fraction * attempts + 1e-9)


@dataclass(frozen=True)
class Report:
    """Counts for the whole cache where it was indexed, and else for this node's share."""

    samples: int
    computed: int  # of them, by this call
    skipped: int
    failures: int
    complete: bool  # whether the cache is complete, and indexed


@dataclass
class FailureKind:
    """Failures of one kind. `cause` is the first one's."""

    cause: Cause
    count: int = 0
    examples: list[str] = field(default_factory=list)


def label(failure: Failure) -> str:
    return failure.input if failure.key in (None, failure.input) else f"{failure.key} (in {failure.input})"


def grouped(failures: Iterable[Failure]) -> list[FailureKind]:
    """The most common first."""
    groups: dict[str, FailureKind] = {}
    for failure in failures:
        group = groups.setdefault(failure.cause.kind, FailureKind(failure.cause))
        group.count += 1
        if len(group.examples) < 3:
            group.examples.append(label(failure))
    return sorted(groups.values(), key=lambda group: -group.count)


def show_trace(text: str, indent: str) -> list[str]:
    return [indent + show_text(line) for line in text.splitlines()]


def show_groups(groups: list[FailureKind], *, limit: int = 5, trace: bool = False) -> list[str]:
    lines = []
    for group in groups[:limit]:
        lines += [
            f"  {group.count:,} × {show_text(group.cause.line)}",
            f"      {show_some(group.examples, group.count)}",
        ]
        lines += show_trace(group.cause.trace, "      ") if trace and group is groups[0] else []
    return lines + ([f"  and {len(groups) - limit:,} other causes"] if len(groups) > limit else [])


def _is_indexed(store: Store) -> bool:
    try:
        store.stat(MANIFEST)
    except FileNotFoundError:
        return False
    return True


def too_many_failures(ledger: Ledger, counts: Counts, store: Store, share: Mask | None = None) -> str:
    lines = show_groups(grouped(ledger.failures(share)), trace=True)
    return "\n".join(
        [
            f"{show_count(counts.failures, 'failure')}, beside {show_count(counts.samples, 'sample')} built and kept:",
            *lines,
            *(["The manifest of an earlier build is still what fc.open serves."] if _is_indexed(store) else []),
            f"Run the build again to retry only those, or pass --max-failures {counts.failures} to go on without them. "
            f"`featcache info {store.url} --failures` lists them.",
        ]
    )
