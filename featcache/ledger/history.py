"""Which fingerprints made a producer's samples, and what is known of how those compare. It sees records only."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np

from featcache.format.fingerprint import Difference, Fingerprint, Kind, differences, show_differences
from featcache.format.provenance import UNRECORDED, Provenance, Result, Verdict, show_field
from featcache.ledger.ledger import Ledger
from featcache.ledger.spans import groups_of
from featcache.units import show_some

SETTLING = (Result.EQUAL, Result.UNKNOWN, Result.ADOPTED, Result.KEPT)  # the results that let samples stand
_HARMLESS_TWICE = 2  # probes, after which a name that changes at every run causes no more


class Conflict(NamedTuple):
    """Two makers of one producer's samples that do not give the same."""

    one: str
    other: str
    reason: str


def _reason(verdict: Verdict, fields: list[str]) -> str:
    return f"{show_some(verdict.names)}, which changes {show_some(list(map(show_field, fields)))}"


@dataclass(frozen=True)
class ProducerHistory:
    """Of one producer's id. Fingerprints are named by their digests."""

    fingerprints: dict[str, Fingerprint]
    runs: dict[str, list[Provenance]]  # that had each
    verdicts: list[tuple[str, Verdict]]  # each with the fingerprint that reached it
    makers: dict[str, list[int]]  # with the places, in the ledger's receipts, of what each made
    adopter: Optional[str]  # the fingerprint that unrecorded samples are taken to be of
    outputs: set[str]

    @property
    def has_unprobed(self) -> bool:
        """Whether some samples have no provenance, and nothing has looked at them yet."""
        results = {verdict.result for _, verdict in self.verdicts if verdict.against == UNRECORDED}
        return UNRECORDED in self.makers and results <= {Result.ADOPTED}

    @property
    def volatile(self) -> set[str]:
        """The names that are made anew in every run, such as a clock, and have made no difference twice."""
        harmless = {(of, tuple(v.names)) for of, v in self.verdicts if v.samples and v.result != Result.DIFFERS}
        times = Counter(name for _, names in harmless for name in names)
        return {
            name
            for name, count in times.items()
            if count >= _HARMLESS_TWICE
            and all(f.values[name].kind is Kind.CLOCK for f in self.fingerprints.values() if name in f.values)
            and not any(name in verdict.names for _, verdict in self.verdicts if verdict.result is Result.DIFFERS)
        }

    @property
    def random_fields(self) -> set[str]:
        return {field for _, verdict in self.verdicts for field in verdict.random}

    @property
    def all_runs(self) -> list[Provenance]:
        return [run for some in self.runs.values() for run in some]

    def recorded(self, maker: str) -> str | None:
        return self.adopter if maker == UNRECORDED else maker

    def groups(self, results: Collection[Result]) -> dict[str, frozenset[str]]:
        """For each fingerprint, all that are linked to it by verdicts with these results."""
        groups = {name: {name} for name in [*self.fingerprints, UNRECORDED]}
        for one, verdict in self.verdicts:
            if verdict.result in results and verdict.against in groups and verdict.against not in groups[one]:
                small, large = sorted((groups[one], groups[verdict.against]), key=len)
                large |= small
                groups.update(dict.fromkeys(small, large))
        frozen = {id(group): frozenset(group) for group in groups.values()}
        return {name: frozen[id(group)] for name, group in groups.items()}

    def conflicts(self) -> list[Conflict]:
        """Those that `--keep` has not settled."""
        kept = self.groups([Result.KEPT])
        makers = {self.recorded(maker) for maker in self.makers}
        found = [
            Conflict(one, verdict.against, _reason(verdict, fields))
            for one, verdict in self.verdicts
            if verdict.result is Result.DIFFERS and {one, verdict.against} <= makers
            if (fields := sorted(set(verdict.differing) - self.random_fields))
        ]
        found += self._told_apart_by_a_third(makers)
        by_code = {tuple(self.fingerprints[name].code.items()): name for name in sorted(filter(None, makers))}
        linked = self.groups(SETTLING)
        for one in by_code.values():
            for other in by_code.values():
                if one < other and other not in linked[one]:
                    changed = differences(self.fingerprints[one], self.fingerprints[other])
                    if code := [difference for difference in changed if difference.kind is None]:
                        found.append(Conflict(one, other, f"their code ({show_differences(code)})"))
        return [conflict for conflict in found if conflict.other not in kept[conflict.one]]

    def _told_apart_by_a_third(self, makers: set[str | None]) -> list[Conflict]:
        """A run that made nothing may have found one maker's samples equal to its own, and another's not."""
        equal = {
            one: verdict.against
            for one, verdict in self.verdicts
            if verdict.result is Result.EQUAL and verdict.samples and one not in makers and verdict.against in makers
        }
        linked = self.groups(SETTLING)
        return [
            Conflict(equal[one], verdict.against, _reason(verdict, fields))
            for one, verdict in self.verdicts
            if verdict.result is Result.DIFFERS and one in equal and verdict.against in makers
            if verdict.against not in linked[equal[one]]
            if (fields := sorted(set(verdict.differing) - self.random_fields))
        ]

    def uncompared(self) -> list[Difference]:
        """The differences between makers that no verdict links, as when a node was killed before it could probe."""
        groups = self.groups(SETTLING)
        firsts = list({groups[maker]: maker for maker in self.makers if maker != UNRECORDED}.values())
        ignored = self.outputs | self.volatile
        pairs = [(self.fingerprints[firsts[0]], self.fingerprints[other]) for other in firsts[1:]]
        return list({found.name: found for pair in pairs for found in differences(*pair, ignored)}.values())

    def changed_since(self) -> list[str]:
        """How the latest run differed from those that made the samples, its place and its clock aside."""
        latest = max(self.runs, key=lambda name: self.runs[name][-1].started, default=None)
        pairs = [
            (self.fingerprints[name], self.fingerprints[latest])
            for name in self.makers
            if latest and name != UNRECORDED
        ]
        found = [one for pair in pairs for one in differences(*pair, self.outputs) if one.name]
        return list(dict.fromkeys(str(one) for one in found if one.kind not in (Kind.PLACE, Kind.CLOCK, Kind.DEVICE)))

    def whose(self, fingerprint: str) -> str:
        return show_nodes(self.runs.get(fingerprint, ()))


def show_nodes(runs: Collection[Provenance]) -> str:
    """By their ranks. Elastic ones have none, so they go by the ids that their heartbeats' files have."""
    ranks = sorted({run.rank for run in runs if run.num_nodes})
    elastic = sorted({run.run for run in runs if not run.num_nodes})
    parts = [f"rank {show_some(ranks)}"] if ranks else []
    parts += [f"elastic run {show_some(elastic)}"] if elastic else []
    return " and ".join(parts)


def history_of(ledger: Ledger, producer: int, provenance: Iterable[Provenance]) -> ProducerHistory:
    """The samples of a run whose provenance was not read are left to other nodes, and to `index`."""
    wanted = ledger.plan.producers[producer].id
    fingerprints = {}
    of_run: dict[str, str | None] = {}
    runs = defaultdict(list)
    verdicts: list[tuple[str, Verdict]] = []
    outputs: set[str] = set()
    for run in provenance:
        outputs.update(run.outputs)
        for identity, fingerprint, found in run.producers:
            if identity.id == wanted:
                fingerprints[fingerprint.digest] = fingerprint
                of_run[run.run] = fingerprint.digest if run.is_read else of_run.get(run.run)
                runs[fingerprint.digest].append(run)
                verdicts += [(fingerprint.digest, verdict) for verdict in found]
    makers = _makers(ledger, producer, of_run)
    adopter = next((one for one, verdict in verdicts if verdict.against == UNRECORDED), None)
    return ProducerHistory(fingerprints, dict(runs), verdicts, makers, adopter, outputs)


def _makers(ledger: Ledger, producer: int, of_run: dict[str, str | None]) -> dict[str, list[int]]:
    """In the order of their first receipts. `of_run` gives each run's fingerprint, or None to leave the run out."""
    numbers = ledger.receipts_with_results(producer)
    runs, run_numbers = ledger.receipts.runs
    places: dict[str | None, int] = {}
    of_runs = np.array([places.setdefault(of_run.get(run, UNRECORDED), len(places)) for run in runs], np.int64)
    names = list(places)
    groups = sorted(groups_of(of_runs[run_numbers[numbers]]), key=lambda group: group[1][0])
    return {name: numbers[own].tolist() for place, own in groups if (name := names[place])}
