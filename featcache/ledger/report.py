"""How a build went: its counts, and its failures as people read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from featcache.causes import grouped, show_groups
from featcache.errors import UsageError
from featcache.format.layout import MANIFEST
from featcache.ledger.ledger import Counts, Ledger
from featcache.ledger.spans import Mask
from featcache.storage import Store
from featcache.units import parse_percent, show_command, show_count

MAKE_NODES_ALIKE = (
    "Give all nodes the same code, data and libraries, and build again with --rebuild. If both results are right, "
    "build again with --keep."
)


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

    def allows(self, counts: Counts, inputs: int) -> bool:
        """A fraction applies to failed inputs and to failed samples separately, as an input's size is not known.

        `inputs` is the number in the whole cache: a node with ten of a thousand may have the only bad one.
        """
        if not self.fraction:
            return counts.failures <= self.most
        return (
            self.covers(counts.failed_inputs, inputs)
            and self.covers(counts.failed_samples, counts.tried_samples)
            and self.covers(counts.damaged_files, counts.files)
        )

    def covers(self, failures: int, among: int) -> bool:
        return failures <= self.most + self.fraction * among + 1e-9


@dataclass(frozen=True)
class Report:
    """Counts for the whole cache where it was indexed, and else for this node's share."""

    samples: int
    computed: int  # of them, by this call
    skipped: int
    failures: int
    complete: bool  # whether the cache is complete, and indexed
    partial: bool = False  # whether it is indexed, with only some of its samples


def _is_indexed(store: Store) -> bool:
    try:
        store.stat(MANIFEST)
    except FileNotFoundError:
        return False
    return True


def too_many_failures(
    ledger: Ledger, counts: Counts, budget: FailureBudget, store: Store, share: Mask | None = None
) -> str:
    failed = []
    if counts.damaged_files:
        failed.append(f"{counts.damaged_files:,} of {show_count(counts.files, 'file')}")
    if others := counts.failed_inputs - counts.damaged_files:
        failed.append(f"{others:,} of {show_count(counts.inputs, 'input')}")
    if counts.failed_samples:
        failed.append(f"{counts.failed_samples:,} of {show_count(counts.tried_samples, 'sample')}")
    allowed = f"{100 * budget.fraction:g}%" if budget.fraction else budget.most
    over = f", more than --max-failures {allowed} allows" if allowed else ""
    lines = [f"{show_count(counts.failures, 'failure')} ({', '.join(failed)}){over}:"]
    lines += show_groups(grouped(ledger.failures(share)), trace=True)
    if _is_indexed(store):
        lines.append("fc.open still serves the samples that were last indexed.")
    if ledger.counts().samples:
        fix = (
            f"The finished work ({show_count(counts.samples, 'sample')}) is kept. Run the build again to retry only "
            f"the failures, or pass --max-failures {counts.failures} to go on without them."
        )
    else:
        fix = "No sample was built. Fix the job or its inputs, and run the build again."
    return "\n".join([*lines, f"{fix} `{show_command('info', store.url, '--failures')}` lists the failures."])
