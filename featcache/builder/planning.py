"""From a job and its inputs to a plan, and to what is left of it. Nothing here changes what a cache holds."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Optional

import numpy as np

from featcache.builder.node import Node
from featcache.builder.present import Present
from featcache.causes import files_of_blocks, users_code
from featcache.errors import BuildError, CorruptError, UsageError
from featcache.format import layout
from featcache.format.plan import Identity, Plan, Selection, highest_plans, read_plan
from featcache.format.receipt import Receipt
from featcache.inputs.download import fsspec_defaults
from featcache.inputs.find import Inputs, find_inputs
from featcache.job import identity
from featcache.job.api import Job
from featcache.job.release1.errata import erratum_in
from featcache.ledger.entries import ABSENT, places_in
from featcache.ledger.heartbeat import read_runs
from featcache.ledger.ledger import Ledger, ledger_of
from featcache.ledger.receipts.focus import Focus, sharing_of
from featcache.ledger.revisions import Reviser, revise, view_of
from featcache.ledger.shares import Share
from featcache.ledger.spans import Mask
from featcache.progress import say
from featcache.units import show_count, show_some

if TYPE_CHECKING:
    from featcache.inputs.rows.source import Finding


@dataclass(frozen=True)
class Earlier:
    """The newest plan of earlier builds."""

    number: int  # of the highest plan; 0 if there is none
    plans: list[Plan]  # with that number: several where builds that disagree raced

    def has_only(self, plan: Plan) -> bool:
        return [known.digest for known in self.plans] == [plan.digest]


@dataclass(frozen=True)
class Outlook:
    """A share of a plan, and what is done of it."""

    inputs: Inputs
    present: Present
    share: Share
    ledger: Ledger
    opening: Optional[Receipt]  # to be written before any other
    changed: int  # inputs of the share that have changed since they were built

    @property
    def left(self) -> Mask:
        """The inputs of the share that are not done."""
        return self.share.own & ~self.ledger.done

    @property
    def plan(self) -> Plan:
        return self.ledger.plan


def read_earlier(node: Node) -> Earlier:
    if not (node.store and node.cache_format):
        return Earlier(0, [])
    number, names = highest_plans(node.store)
    return Earlier(number, [read_plan(node.store, name) for name in names])


def find_node_inputs(node: Node, *, may_write: bool = False) -> Inputs:
    """With `may_write`, what it finds out about sources of rows is saved for later builds and other nodes."""
    options, job = node.options, node.stages.job
    find = partial(
        find_inputs,
        root=options.root,
        storage_options=options.storage_options,
        out=node.store.url if node.store else node.pool.scratch,
    )

    def finding() -> Finding:
        from featcache.builder.by_rows.finding import finding_of  # most builds need none of it

        return finding_of(node, read_earlier(node).plans, partial(find, Job(), typed=True), may_write=may_write)

    with fsspec_defaults(options.storage_options, node.protocols):  # noqa: SIM117
        with users_code("The job failed while finding its inputs."):
            if node.rows:
                return _with_named_files(job, node.rows.inputs(finding()))
            inputs = find(job, node.given, typed=options.inputs_are_words and options.inputs is not None)
            if not getattr(job, "_reads_archives", False):
                return inputs
            from featcache.inputs.rows.files import with_archives_as_rows

            return _with_named_files(job, with_archives_as_rows(inputs, finding))


def _with_named_files(job: Job, inputs: Inputs) -> Inputs:
    """For a recipe with `_file_finder`, whose inputs name other files."""
    make_finder = getattr(job, "_file_finder", None)
    if make_finder is None:
        return inputs
    from featcache.inputs.named_files import with_named_files  # most builds need none of it

    return with_named_files(inputs, make_finder())


def settle_producers(node: Node, inputs: Inputs, earlier: Earlier) -> identity.Settled:
    """By what the job declares, each producer's id. Refuses what the flags do not allow."""
    options = node.options
    flags = identity.Flags(options.keep, options.rebuild, options.prune, options.seed, _redo_labels(node))
    if not earlier.plans:
        return identity.reconcile([], node.stages, flags)
    url = node.store.url if node.store else ""
    for plan in _without_rivals(node, earlier.plans):
        erratum = erratum_in(node.stages.job, plan, inputs.values)
        if erratum and not getattr(options, erratum.mended_by):
            raise BuildError(
                f"{url} needs rebuilding. {erratum.wrong} Pass --{erratum.mended_by} to compute its samples again, or "
                "another --out. Nothing was changed."
            )
        # Wrong results are like those that --keep let in: --rebuild replaces them, though the job is the same.
        is_wrong = erratum is not None and erratum.mended_by == "rebuild"
        producers = [replace(producer, kept=True) for producer in plan.producers] if is_wrong else plan.producers
        try:
            settled = identity.reconcile(producers, node.stages, flags)
        except BuildError as error:
            jobs = "" if plan.job == node.stages.name else f" (by {plan.job}, and this is {node.stages.name})"
            is_running = node.store and any(run.is_live for run in read_runs(node.store))
            running = " Other nodes are building it now. To join them, give this node their command." * bool(is_running)
            raise BuildError(f"{url} holds a different job{jobs}: {error} Nothing was changed.{running}") from None
        if not options.prune:
            _refuse_lost_inputs(url, plan, inputs)
    return settled


def _without_rivals(node: Node, plans: list[Plan]) -> list[Plan]:
    """Of plans that raced, those with this job's settings, if the others have stored their results apart."""
    if len(plans) == 1:
        return plans
    mine = {own.name: own for own in identity.identities(node.stages, node.options.seed)}
    foreign = {
        known.id
        for plan in plans
        for known in plan.producers
        if known.name not in mine or identity.changes_since(known, mine[known.name], node.stages)
    }
    return [plan for plan in plans if foreign.isdisjoint(known.id for known in plan.producers)] or plans


def _redo_labels(node: Node) -> dict[str | None, list[str]]:
    """For each producer. One feature of `compute` stands for all of them, since they are computed together."""
    labels: dict[str | None, list[str]] = {name: [] for name in node.stages.producers}
    for word in node.options.redo:
        feature, is_named, _ = word.partition("=")
        if not is_named:
            names = list(labels)
        elif feature in labels:
            names = [feature]
        else:
            known = [*node.stages.features, *(served_features(node) if None in labels else ())]
            if feature not in known and (known or None not in labels):
                raise UsageError(f"--redo {word} names no feature of this job. It has: {show_some(known, limit=30)}.")
            names = [None]
        for name in names:
            labels[name].append(word)
    return labels


def served_features(node: Node) -> dict[str, str]:
    """Those of the cache's manifest, each with its producer's id."""
    from featcache.format.manifest import read_footer  # pyarrow is slow to import, and workers need none of it

    with suppress(FileNotFoundError, CorruptError):
        return read_footer(node.store, layout.MANIFEST)[0].features if node.store else {}
    return {}


def _refuse_lost_inputs(url: str, earlier: Plan, inputs: Inputs) -> None:
    if all(np.array_equal(earlier.texts[part], column) for part, column in inputs.texts.items()):
        return
    lost = np.flatnonzero(places_in(inputs.texts, earlier.texts) == ABSENT)
    if not len(lost):
        return
    files = files_of_blocks(map(earlier.name, lost.tolist()))
    what = f"rows of {show_count(len(files), 'file')}" if files else show_count(len(lost), "input")
    raise BuildError(
        f"{url} holds {what} that this build was not given: {show_some(files) if files else earlier.show(lost)}. "
        "To add inputs, give the old ones too. If they are the same files under other names (such as "
        f"{show_some(files_of_blocks(inputs.names[:1]) or inputs.names[:1])}), pass the --root that the first build "
        "had. To drop them, pass --prune. Nothing was changed."
    )


def make_plan(node: Node, inputs: Inputs, producers: list[Identity], selection: Selection | None) -> Plan:
    return Plan(node.stages.name, producers, inputs.texts, inputs.sizes, selection, inputs.numbering, inputs.parents)


def look_up(
    node: Node, inputs: Inputs, present: Present, plan: Plan, share: Share, known: Sequence[Receipt] | None = None
) -> Outlook:
    """The receipts that are `known` from an earlier look are not read again."""
    options, placement = node.options, node.placement
    # Where listing is the work, a changed path must not start it all again unasked.
    contexts = present.contexts if node.stages.lists_cheaply or options.rebuild else None
    focus = None
    if placement.recorded_nodes > 1 and not share.own.all():
        sharing = sharing_of(plan, placement.recorded_nodes, view_of(inputs), present.context)
        focus = Focus(node.run, placement.rank, present.context, sharing, node.provenance)
    ledger = (
        Ledger.read(node.store, plan, contexts, known or (), focus) if node.store else ledger_of(plan, [], contexts)
    )
    reviser = Reviser(
        node.run, present.context, placement.rank, placement.recorded_nodes, options.keep, options.rebuild
    )
    findings = None
    if inputs.named and node.store:
        from featcache.builder.change.named_files import findings_of  # most builds need none of it

        findings = findings_of(inputs, ledger, node.store)
        if count := int((findings.unseen & share.own).sum()):
            lacking = show_count(count, "input")
            say(f"Warning: the files named by {lacking} cannot be found. The samples stored for them are kept.")
    revised = revise(ledger, inputs, share, reviser, node.provenance(), findings)
    earlier = {pattern.context for pattern in ledger.receipts.pattern_list}
    if contexts is None and earlier and earlier.isdisjoint(present.contexts):
        say("A compare=False setting has changed. If it chooses samples, pass --rebuild to list the inputs again.")
    return Outlook(inputs, present, share, revised.ledger, revised.opening, revised.changed)
