"""What is open between this run's fingerprint and those that made a producer's samples. It sees records only."""

from __future__ import annotations

from typing import NamedTuple

from featcache.format.fingerprint import Difference, Fingerprint, Kind, differences
from featcache.format.provenance import UNRECORDED, Result
from featcache.ledger.history import SETTLING, ProducerHistory

_MAY_TOUCH_FEW_SAMPLES = (Kind.DATA, Kind.FILE, Kind.COLUMN, Kind.FOLDER, Kind.FUNCTION)
_TYPED = (Kind.SCALAR, Kind.IMPORT)


class Question(NamedTuple):
    """Whether some makers' samples are what this run would give. Verdicts link those makers, but not this run."""

    makers: list[str]
    reference: str  # of the fingerprints that are linked to them, the nearest to this run's
    differences: list[Difference]
    is_across_keep: bool = False  # the samples may differ from the reference's already

    @property
    def code(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.kind is None]

    @property
    def names(self) -> list[str]:
        return [difference.name for difference in self.differences]


def open_questions(history: ProducerHistory, mine: Fingerprint, *, honours_keep: bool) -> list[Question]:
    """Those about the most receipts first. Samples of which no fingerprint is known are no question here."""
    without_keep = history.groups(set(SETTLING) - {Result.KEPT})
    groups = history.groups(SETTLING) if honours_keep else without_keep
    ignored = history.outputs | history.volatile
    questions = []
    for group in dict.fromkeys(groups[maker] for maker in history.makers):
        if mine.digest in group or group == {UNRECORDED}:
            continue
        found = {name: differences(history.fingerprints[name], mine, ignored) for name in sorted(group - {UNRECORDED})}
        nearest = min(found, key=lambda name: (sum(d.kind is None for d in found[name]), len(found[name])))
        makers = [maker for maker in history.makers if maker in group]
        questions.append(Question(makers, nearest, found[nearest], not without_keep[nearest].issuperset(makers)))
    return sorted(questions, key=lambda question: -sum(len(history.makers[maker]) for maker in question.makers))


def doubts(
    history: ProducerHistory, mine: Fingerprint, *, honours_keep: bool, is_strict: bool = False
) -> dict[str, list[Difference]]:
    """For each maker, the differences that no probe can clear: in data, or where a probe has told nothing.

    With `is_strict`, every difference in a value that a person has typed counts too.
    """
    kept = history.groups([Result.KEPT] if honours_keep else [])
    untested = {name for _, verdict in history.verdicts if verdict.result is Result.UNKNOWN for name in verdict.names}

    def doubtful(name: str) -> list[Difference]:
        return [
            found
            for found in differences(history.fingerprints[name], mine, history.outputs)
            if found.kind in _MAY_TOUCH_FEW_SAMPLES or (found.kind in _TYPED and (is_strict or found.name in untested))
        ]

    makers = sorted(filter(None, map(history.recorded, history.makers)))
    found = {maker: min(map(doubtful, sorted(kept[maker] - {UNRECORDED})), key=len) for maker in makers}
    return {maker: some for maker, some in found.items() if some}
