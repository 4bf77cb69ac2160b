"""One look at each producer's stored samples: whether they stand for this run, with a probe where that must decide."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from featcache.builder.change.judge import Question, doubts, open_questions
from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.format.fingerprint import Difference, Fingerprint, Kind, differences, show_differences
from featcache.format.plan import Identity
from featcache.format.provenance import UNRECORDED, Result, Verdict, show_field
from featcache.job.fingerprint.reach import Reach, files_name
from featcache.ledger.history import ProducerHistory
from featcache.progress import say
from featcache.units import show_count, show_some

if TYPE_CHECKING:
    from featcache.builder.change.probe import Comparison, Conditions

_LIMIT = re.compile(r"(?<![a-z])(max|min|limit|thr|cutoff)", re.IGNORECASE)
_CHATTY = re.compile(r"verbose|quiet|debug|progress|(?<![a-z])(log|rank|main|master)", re.IGNORECASE)


@dataclass
class Review:
    """Of one producer. It fills as the questions are answered."""

    number: int
    identity: Identity
    reach: Reach
    mine: Fingerprint
    history: ProducerHistory
    rebuilds: bool = False  # whether what is in doubt is to be computed again, whatever `--keep` once said
    is_strict: bool = False  # whether any changed typed value then causes a rebuild, whatever a probe finds
    questions: list[Question] = field(default_factory=list)  # for a probe
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outdated: str = ""  # why the samples do not stand,
    is_code: bool = False  # whether that is for other code,
    against: list[str] = field(default_factory=list)  # and whose samples those are

    def reject(self, reason: str, makers: Sequence[str], *, is_code: bool = False) -> None:
        if not self.outdated:
            self.outdated = reason
            self.is_code = is_code
        self.against += makers

    def changed_files(self, found: Sequence[Difference]) -> list[str]:
        return list(dict.fromkeys(file for difference in found for file in self.reach.changed_files(difference)))

    def show(self, found: Sequence[Difference]) -> str:
        """Names the files of a list that have changed, in place of the list. Its stamp also changes as it grows."""
        of_changed_lists = {files_name(one.name) for one in found}
        shown = []
        for one in found:
            if files := self.changed_files([one]):
                shown.append(one._replace(name=_show_files(files)))
            elif one.name not in of_changed_lists:
                shown.append(one)
        return show_differences(shown)

    @property
    def doubts(self) -> dict[str, list[Difference]]:
        return self._doubts(honours_keep=not self.rebuilds, is_strict=self.rebuilds and self.is_strict)

    @property
    def excused(self) -> list[Difference]:
        """The changes to typed values for which only a probe speaks."""
        doubted = {found.name for found in distinct(self._doubts(honours_keep=True, is_strict=False))}
        return [
            found for found in distinct(self._doubts(honours_keep=True, is_strict=True)) if found.name not in doubted
        ]

    def _doubts(self, *, honours_keep: bool, is_strict: bool) -> dict[str, list[Difference]]:
        verdicts = [*self.history.verdicts, *((self.mine.digest, verdict) for verdict in self.verdicts)]
        history = replace(
            self.history, verdicts=verdicts, fingerprints=self.history.fingerprints | {self.mine.digest: self.mine}
        )
        return doubts(history, self.mine, honours_keep=honours_keep, is_strict=is_strict)


def _show_files(files: list[str]) -> str:
    return f"the file{'s' * (len(files) > 1)} {show_some(files)}"


def distinct(by_maker: dict[str, list[Difference]]) -> list[Difference]:
    return list({found.name: found for some in by_maker.values() for found in some}.values())


def may_affect_few(difference: Difference) -> bool:
    """A switch, such as one for a rule of cleaning, or a limit. Most other typed values affect all samples or none."""
    is_switch = difference.now is not None and difference.now.text in ("True", "False")
    return _may_be_a_limit(difference) or (is_switch and not _CHATTY.search(difference.name.rpartition(".")[2]))


def show_change(found: Sequence[Difference]) -> str:
    """Why stored samples are in question, as a clause. There are no differences where no fingerprint was recorded."""
    if not found:
        return "an earlier release built the cache, and recorded too little about the job"
    if all(difference.kind is None for difference in found):
        has_names = any(difference.name for difference in found)
        return "its code has changed" + (f" ({show_differences(found)})" if has_names else "")
    return f"the stored samples were computed under other circumstances ({show_differences(found)})"


def ask(review: Review, *, probes_unrecorded: bool) -> None:
    """Settle all that needs no probe."""
    history = review.history
    for one, other, reason in history.conflicts():
        nodes = f"{history.whose(one)} and {history.whose(other)}"
        review.reject(f"{nodes} computed it differently, because they differ in {reason}", [one, other])
    for question in open_questions(history, review.mine, honours_keep=not review.rebuilds):
        if question.code:
            review.reject(show_change(question.code), question.makers, is_code=True)
        elif files := [file for file in review.changed_files(question.differences) if file in review.reach.row_files]:
            # A probe would most likely try other rows.
            review.reject(f"{_show_files(files)} changed since the samples were computed", question.makers)
        elif question.differences:
            review.questions.append(question)
        else:
            review.verdicts.append(Verdict(question.reference, Result.EQUAL, []))
            changed = differences(history.fingerprints[question.reference], review.mine, history.outputs)
            if changed:
                names = show_some([difference.name for difference in changed])
                review.notes.append(f"Ignoring values that change at every run and have made no difference: {names}.")
    if UNRECORDED not in history.makers:
        return
    was_kept = any(verdict.against == UNRECORDED and verdict.result is Result.KEPT for _, verdict in history.verdicts)
    is_users = bool(review.mine.code or review.mine.values)
    if is_users and ((history.has_unprobed and probes_unrecorded) or (was_kept and review.rebuilds)):
        review.questions.insert(0, Question([UNRECORDED], UNRECORDED, []))
    elif history.adopter is None:
        review.verdicts.append(Verdict(UNRECORDED, Result.ADOPTED, []))
        if is_users:
            review.notes.append(
                f"An earlier release built {review.identity.label}, and recorded less about the code and values "
                "that it uses. Changes are noticed from now on. `featcache check` shows whether there were any before."
            )


def keep(review: Review) -> None:
    """`--keep`: all that is open or in doubt is declared to stand."""
    found = [difference for question in review.questions for difference in question.differences]
    found += [*distinct(review.doubts), *review.excused]
    if review.outdated or review.questions or found:
        names = list(dict.fromkeys(difference.name for difference in found))
        makers = [maker for maker in review.history.makers if maker != review.mine.digest]
        review.verdicts += [Verdict(maker, Result.KEPT, names) for maker in makers]
        reason = review.outdated or show_change(found)
        review.notes.append(f"--keep: keeping the results of {review.identity.label}, although {reason}.")
    review.outdated = ""
    review.questions = []


def _subject(questions: Sequence[Question]) -> str:
    found = {difference.name: difference for question in questions for difference in question.differences}
    return show_change(list(found.values()))


def answer(node: Node, outlook: Outlook, reviews: Collection[Review]) -> None:
    """One probe for all open questions."""
    asked = []
    for review in reviews:
        if review.outdated or not review.questions:
            continue
        if review.reach.may_probe:
            asked += [(review, question) for question in review.questions]
            continue
        review.verdicts += [Verdict(q.reference, Result.UNKNOWN, q.names) for q in review.questions]
        reason = "has a version" if review.mine.is_pinned else "has probe = False"
        review.notes.append(
            f"Warning: {_subject(review.questions)}. Whether that matters was not tested, because "
            f"{review.identity.label} {reason}. `featcache check`, with the arguments of this build, tests it."
        )
    if not asked:
        return
    from featcache.builder.change.probe import FIRST_CALLS, probe  # most builds need none
    from featcache.builder.change.trials import Stock

    say(
        f"Probing, since {_subject([q for _, q in asked])}. To see whether that matters, a few samples are computed "
        f"again, in up to {2 * FIRST_CALLS} calls of the job."
    )
    stocks = [
        Stock(review.number, sorted(number for maker in question.makers for number in review.history.makers[maker]))
        for review, question in asked
    ]
    changed = [(review, difference) for review, question in asked for difference in question.differences]
    conditions = conditions_of([review for review, _ in asked], changed)
    for (review, question), comparison in zip(asked, probe(node, outlook, stocks, conditions)):
        if comparison.samples or comparison.problem:  # else its turn comes in a later probe
            _conclude(review, question, comparison)


def conditions_of(reviews: Sequence[Review], changed: Sequence[tuple[Review, Difference]]) -> Conditions:
    from featcache.builder.change.probe import Conditions

    paths = [review.reach.paths.get(difference.name, "") for review, difference in changed]
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths if os.path.exists(path)]
    return Conditions(
        across_devices=any(difference.kind is Kind.DEVICE for _, difference in changed),
        folders=[*folders, *map(os.path.abspath, filter(None, folders))],
        random_fields={name for review in reviews for name in review.history.random_fields},
        has_generator=any(review.reach.has_generator for review in reviews),
    )


def show_fields(fields: Collection[str], comparison: Comparison) -> str:
    """A field whose shape differs is named once."""
    from featcache.builder.change.trials import SKIPPED

    sizes = {name: comparison.gaps[name].size if name in comparison.gaps else math.inf for name in sorted(fields)}
    return show_some(
        [
            show_field(name) + (f" (by up to {size:.3g})" if math.isfinite(size) and name != SKIPPED else "")
            for name, size in sizes.items()
            if f"{name}'s shape" not in fields
        ]
    )


def _may_be_a_limit(difference: Difference) -> bool:
    return difference.kind is Kind.SCALAR and bool(_LIMIT.search(difference.name.rpartition(".")[2]))


def _conclude(review: Review, question: Question, comparison: Comparison) -> None:
    subject, label = _subject([question]), review.identity.label
    counted = show_count(comparison.samples, "sample")
    verdict = Verdict(
        question.reference, Result.EQUAL, question.names, comparison.samples, [], sorted(comparison.random)
    )
    # What --keep let stand may be all that differs, and then a clock would be refused at every run.
    is_excused = question.is_across_keep and all(difference.kind is Kind.CLOCK for difference in question.differences)
    if comparison.stale and not is_excused:
        makers = [review.history.recorded(maker) or maker for maker in question.makers]
        differs = verdict._replace(result=Result.DIFFERS, differing=sorted(comparison.stale))
        review.verdicts += [differs._replace(against=maker) for maker in makers]
        fields = show_fields(comparison.stale, comparison)
        reason = f"{subject}. A probe computed {counted} again, and the results differ in: {fields}"
        review.reject(reason, question.makers)
        return
    unknown = comparison.random | comparison.unsure | comparison.stale
    if not (unknown or comparison.problem):
        # A job that skips by a limit may now keep a few of its skipped samples, and nothing shows which to try.
        if comparison.has_other_skips and (limits := list(filter(_may_be_a_limit, question.differences))):
            review.verdicts.append(verdict._replace(result=Result.UNKNOWN, names=[limit.name for limit in limits]))
            return
        review.verdicts.append(verdict)
        is_typed = any(difference.kind is Kind.SCALAR for difference in question.differences)
        note = f"No difference on {counted} of {label}, though {subject}."
        if is_typed:
            note += " If the change could affect only untested samples, as a limit on length can, pass --redo LABEL."
        review.notes.append(note)
        return
    review.verdicts.append(verdict._replace(result=Result.UNKNOWN))
    reason = f"the probe failed ({comparison.problem})"
    if unknown:
        reason = f"{show_some(sorted({show_field(name) for name in unknown}))} may differ each time it is computed"
    review.notes.append(
        f"Warning: {subject}. Whether that matters to {label} is not known, because {reason}. The stored samples "
        "are kept. To compute them again, pass --redo LABEL."
    )
