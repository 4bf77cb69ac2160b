"""What a build does about changes: before it computes, it refuses or rebuilds; after, it looks at the other nodes'."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featcache.builder.change.judge import open_questions
from featcache.builder.change.review import Review, answer, ask, distinct, keep, may_affect_few, show_change
from featcache.builder.node import Node
from featcache.builder.planning import Earlier, Outlook, look_up, served_features
from featcache.builder.present import Present
from featcache.builder.selection import listed_differently
from featcache.errors import BuildError
from featcache.format import layout
from featcache.format.document import digest
from featcache.format.fingerprint import differences, show_differences
from featcache.format.plan import Identity, Plan
from featcache.format.provenance import ProducerRun, Provenance
from featcache.format.receipt import UNKNOWN
from featcache.job.identity import REDO, SEED, SOURCE, Settled, as_release_1
from featcache.ledger.heartbeat import is_live
from featcache.ledger.history import history_of, show_nodes
from featcache.ledger.ledger import Ledger
from featcache.ledger.receipts.focus import runs_of, sample_of
from featcache.ledger.report import MAKE_NODES_ALIKE
from featcache.ledger.revisions import view_of
from featcache.progress import say
from featcache.units import show_some


def reviews_of(node: Node, ledger: Ledger, present: Present, *, in_full: bool = False) -> list[Review]:
    """Where every node has circumstances of its own, one node of many is compared only with a few."""
    provenance = node.provenance(in_full=in_full)
    sample = {
        variant[0].run
        for number, producer in enumerate(ledger.plan.producers)
        for variant in sample_of(
            runs_of(producer.id, provenance, ledger.runs_with_results(number)), node.placement.rank, node.run
        )
    }
    provenance = node.provenance_with(sample)
    producers = zip(ledger.plan.producers, node.reaches.producers, present.fingerprints)
    return [
        Review(number, identity, reach, mine, history_of(ledger, number, provenance))
        for number, (identity, reach, mine) in enumerate(producers)
    ]


def notice_changes(node: Node, outlook: Outlook, earlier: Earlier, settled: Settled) -> tuple[Outlook, Provenance]:
    """Refuses where stored samples are stale. Under --rebuild, it gives their producers other ids instead."""
    planned = {producer.id for plan in earlier.plans for producer in plan.producers}
    standing: dict[str, Review] = {}
    outlook = _with_ids(node, outlook, _ids_to_go_back_to(node, outlook, earlier, planned))
    outlook = _with_listings_checked(node, outlook)
    while True:
        reviews = [standing.get(r.identity.id, r) for r in reviews_of(node, outlook.ledger, outlook.present)]
        fresh = [review for review in reviews if review.identity.id not in standing]
        _review(node, outlook, earlier, fresh, planned, settled.unconfirmed)
        standing |= {review.identity.id: review for review in fresh if not review.outdated}
        outdated = [review for review in fresh if review.outdated]
        if not outdated:
            break
        _refuse_unless_rebuilding(node, outdated)
        for review in outdated:
            if review.identity.id in planned:
                say(f"--rebuild: {review.identity.label} is out of date: {review.outdated}.")
        outlook = _with_ids(node, outlook, {r.number: _next_id(node, r, earlier, planned) for r in outdated})
    for review in reviews:
        _tell(review)
        _tell_excused(node, review, has_work=bool(outlook.left.any()))
    is_new = not earlier.has_only(outlook.plan)
    _tell_of_a_narrower_selection(node, outlook.plan, earlier)
    return outlook, Provenance(
        run=node.run,
        rank=node.placement.rank,
        num_nodes=node.placement.recorded_nodes,
        plan=earlier.number + is_new,
        rebuilds=node.options.rebuild,
        view=view_of(outlook.inputs),
        listing=outlook.present.listing,
        outputs=[],
        producers=[ProducerRun(review.identity, review.mine, review.verdicts) for review in reviews],
        started=time.time(),
        sharing=outlook.ledger.focus.sharing if outlook.ledger.focus else "",
    )


def _tell_of_a_narrower_selection(node: Node, plan: Plan, earlier: Earlier) -> None:
    """A mistyped filter on one node would otherwise end the others' build, and leave a small cache without a word."""
    if not (plan.selection and earlier.plans):
        return
    mine, theirs = len(plan.selection.positions), earlier.plans[0].selection
    if theirs and len(theirs.positions) <= mine:
        return
    if any(_is_live(node, run) for run in reversed(node.provenance()) if run.plan == earlier.number):
        before = f"{len(theirs.positions):,}" if theirs else "all"
        say(
            f"Warning: a build that is still running selects {before} samples, and this one only {mine:,}. This one "
            "takes its place. If you did not mean that, give all nodes the same settings, and build again."
        )


def _with_listings_checked(node: Node, outlook: Outlook) -> Outlook:
    """Release 1 missed an edit to `samples` where the job had a version. So each node lists its share again, once."""
    present, ledger = outlook.present, outlook.ledger
    places = np.flatnonzero(outlook.share.own & ledger.done & (ledger.inputs.pairing == UNKNOWN))
    has_versions = any(producer.code != SOURCE for producer in ledger.plan.producers)
    has_run = any(_has_my_share(node, run) for run in node.provenance())
    is_costly = outlook.inputs.remote.any() and not node.options.rebuild
    if not (len(places) and present.listing and len(present.contexts) > 1 and has_versions) or has_run or is_costly:
        return outlook
    if not listed_differently(node, outlook, places):
        return outlook
    return _looked_up_again(node, outlook, replace(present, contexts=[present.context]), outlook.plan)


def _looked_up_again(node: Node, outlook: Outlook, present: Present, plan: Plan) -> Outlook:
    return look_up(node, outlook.inputs, present, plan, outlook.share, outlook.ledger.all_receipts)


def _is_strict(node: Node) -> bool:
    """Whether --rebuild computes again after any change to a typed value. `fc.cache` has no --redo to offer."""
    return node.stages.dataset is not None


def _review(
    node: Node, outlook: Outlook, earlier: Earlier, reviews: list[Review], planned: set[str], unconfirmed: set[str]
) -> None:
    has_work = bool(outlook.left.any())
    for review in reviews:
        is_planned = review.identity.id in planned or any(run.plan > earlier.number for run in review.history.all_runs)
        review.rebuilds = node.options.rebuild or not is_planned  # an older plan's results are used only if they stand
        review.is_strict = node.options.rebuild and _is_strict(node)
        is_unconfirmed = review.identity.id in unconfirmed
        ask(review, probes_unrecorded=has_work or review.rebuilds or is_unconfirmed)
        _reject_running_code(node, review)
        if is_unconfirmed and not review.reach.may_probe:
            review.reject("its code has changed since an earlier release built it", [], is_code=True)
        if node.options.keep and is_planned:
            keep(review)
        _reject_doubts(node, review)
    answer(node, outlook, reviews)
    for review in reviews:
        _reject_doubts(node, review)


def _reject_running_code(node: Node, review: Review) -> None:
    """A node that runs other code may have committed nothing yet."""
    history = review.history
    for name, fingerprint in history.fingerprints.items():
        code = [found for found in differences(fingerprint, review.mine) if found.kind is None]
        is_open = code and name not in history.makers and not review.outdated
        if is_open and any(_is_live(node, run) for run in reversed(history.runs[name])):
            review.reject(f"{show_change(code)}, compared with a build that is still running", [name], is_code=True)


def _is_live(node: Node, run: Provenance) -> bool:
    return node.store is not None and is_live(node.store, run.run)


def _has_my_share(node: Node, run: Provenance) -> bool:
    placement = node.placement
    return run.num_nodes == placement.recorded_nodes and (placement.is_elastic or run.rank == placement.rank)


def _is_sibling(node: Node, run: Provenance) -> bool:
    """Whether it is another node of this node's build."""
    if run.num_nodes != node.placement.recorded_nodes:
        return False
    if node.placement.is_elastic:
        return run.run != node.run and _is_live(node, run)
    return run.rank != node.placement.rank


def _is_served(node: Node, identity: Identity) -> bool:
    """Whether a build with this id has come to its end."""
    return identity.id in served_features(node).values()


def _reject_doubts(node: Node, review: Review) -> None:
    """A probe can miss a change in data, so it never excuses --rebuild. But nodes of one build may hold other data."""
    if not review.rebuilds or review.outdated or not (doubts := review.doubts):
        return
    is_newcomer = review.mine.digest not in review.history.runs and _is_served(node, review.identity)
    for maker, found in doubts.items():
        if is_newcomer or not any(_is_sibling(node, run) for run in review.history.runs[maker]):
            review.reject(show_change(found), [maker])


def _reasons(outdated: Sequence[Review]) -> str:
    return "".join(f"\n  {review.identity.label}: {review.outdated}" for review in outdated)


def _refuse_unless_rebuilding(node: Node, outdated: Sequence[Review]) -> None:
    url = node.store.url if node.store else ""
    if refused := [review for review in outdated if not review.rebuilds]:
        lines = _reasons(refused)
        flags = "Pass --rebuild to compute these again, --keep if the stored results are still right, or another --out."
        if any(review.is_code for review in refused):
            hint = "`featcache check`, with the arguments of this build, shows whether the values differ."
            raise BuildError(
                f"{url} holds a different job, built by other code:{lines}\n{hint} {flags} Nothing was changed."
            )
        raise BuildError(f"{url} holds a different job, and is stale:{lines}\n{flags} Nothing was changed.")
    for review in outdated:
        runs = review.history.all_runs
        others = [run for maker in review.against for run in review.history.runs.get(maker, ()) if run.rebuilds]
        # An elastic build goes on when some of its nodes are gone.
        some_or_all = any if node.placement.is_elastic else all
        if others and some_or_all(_is_sibling(node, run) for run in runs) and not _is_served(node, review.identity):
            raise BuildError(
                f"{show_nodes(others).capitalize()} has begun to rebuild {url}, and this node would compute other "
                f"results:{_reasons([review])}\nGive all nodes the same code, data and libraries. If this node is the "
                "right one, start all nodes again with --redo LABEL. Nothing was changed."
            )


def _recalled(node: Node, identity: Identity, code: dict[str, str], earlier: Earlier, planned: set[str]) -> str | None:
    """The latest id under which this very code ran with these settings, and --keep let no other results in."""
    runs = [found for run in node.provenance() if run.plan <= earlier.number for found in run.producers]
    mixed = {found.identity.id for found in runs if found.identity.kept}
    alike = [r for r in runs if r.identity.declared == identity.declared and r.fingerprint.code == code]
    return next((r.identity.id for r in reversed(alike) if r.identity.id not in {*mixed, *planned}), None)


def _ids_to_go_back_to(node: Node, outlook: Outlook, earlier: Earlier, planned: set[str]) -> dict[int, str]:
    """For the producers that the cache's plan lacks: it may still hold their results."""
    provenance = node.provenance()
    mixed = {found.identity.id for run in provenance for found in run.producers if found.identity.kept}
    recorded = {found.identity.id for run in provenance for found in run.producers}
    named = {name for pattern in outlook.ledger.all_receipts.pattern_list for name in pattern.producers}
    unrecorded = named - recorded - planned
    ids = {}
    for number, identity in enumerate(outlook.plan.producers):
        if identity.id in planned:
            continue
        may_be_older = unrecorded and not {REDO, SEED} & identity.settings.keys()
        formers = as_release_1(node.stages, identity.name) if may_be_older else []
        if recalled := _recalled(node, identity, outlook.present.fingerprints[number].code, earlier, planned):
            ids[number] = recalled
        elif stored := [former.id for former in formers if former.id in unrecorded]:
            ids[number] = stored[0]
        elif identity.id in mixed:
            ids[number] = digest(identity.id, earlier.number)
    return ids


def _next_id(node: Node, review: Review, earlier: Earlier, planned: set[str]) -> str:
    """It follows from the id that it replaces, so all nodes reach the same, and a late one finds it in place."""
    may_go_back = review.is_code and review.identity.id in planned
    recalled = _recalled(node, review.identity, review.mine.code, earlier, planned) if may_go_back else None
    return recalled or digest(review.identity.id, earlier.number)


def _with_ids(node: Node, outlook: Outlook, ids: dict[int, str]) -> Outlook:
    if not ids:
        return outlook
    producers = [
        replace(identity, id=ids[number], kept=False) if number in ids else identity
        for number, identity in enumerate(outlook.plan.producers)
    ]
    return _looked_up_again(node, outlook, outlook.present, replace(outlook.plan, producers=producers))


def _tell(review: Review) -> None:
    for note in dict.fromkeys(review.notes):
        say(note)
    review.rebuilds = False
    if found := distinct(review.doubts):
        say(
            f"Warning: some samples of {review.identity.label} may be stale, because they were computed before a "
            f"change ({review.show(found)}). Testing a few samples cannot prove that the rest are right. Pass "
            "--rebuild to compute them again, or --keep if they are still right."
        )


def _tell_excused(node: Node, review: Review, *, has_work: bool) -> None:
    """Whoever passes --rebuild after changing any value may expect new results, though a probe has excused it."""
    is_idle_rebuild = node.options.rebuild and not has_work and not _is_strict(node)
    remedy = "--rebuild" if _is_strict(node) else "--redo LABEL, where LABEL is any new word"
    if found := [change for change in review.excused if is_idle_rebuild or may_affect_few(change)]:
        say(
            f"Warning: the samples of {review.identity.label} are from before a change ({show_differences(found)}). "
            "It made no difference to the few that were tested, so they are kept"
            f"{', even with --rebuild' * is_idle_rebuild}. "
            f"If it may affect others, pass {remedy}. If not, pass --keep once."
        )


def compare_with_others(node: Node, outlook: Outlook, provenance: Provenance, *, for_all: bool = False) -> None:
    """`index` has no job, so a node, before it ends, probes what others have made meanwhile and leaves a verdict.

    The node that indexes an elastic build does so `for_all`: whether or not it made samples, and until no makers are
    uncompared or it gets no further.
    """
    reviews = reviews_of(node, outlook.ledger, outlook.present, in_full=for_all)
    if not for_all:
        _compare(node, outlook, provenance, [each for each in reviews if each.mine.digest in each.history.makers])
        return
    uncompared = _unlinked(reviews)
    while uncompared:
        _compare(node, outlook, provenance, [review for review in reviews if _unlinked([review])])
        reviews = reviews_of(node, outlook.ledger, outlook.present, in_full=True)
        before, uncompared = uncompared, _unlinked(reviews)
        if uncompared >= before:
            return


def compare_with_makers(node: Node, outlook: Outlook, provenance: Provenance) -> None:
    """For a caller who goes on to read the cache in place of its own dataset. Others may have built all of it."""
    _compare(node, outlook, provenance, reviews_of(node, outlook.ledger, outlook.present, in_full=True))


def _unlinked(reviews: Sequence[Review]) -> int:
    """The groups of makers that are yet to be compared with this run, of the producers that have several."""
    mixed = [review for review in reviews if review.history.uncompared()]
    return sum(len(open_questions(review.history, review.mine, honours_keep=True)) for review in mixed)


def _compare(node: Node, outlook: Outlook, provenance: Provenance, reviews: list[Review]) -> None:
    assert node.store
    for review in reviews:
        ask(review, probes_unrecorded=False)
    answer(node, outlook, reviews)
    if any(review.verdicts for review in reviews):
        producers = [ProducerRun(review.identity, review.mine, review.verdicts) for review in reviews]
        replace(provenance, producers=producers).write(node.store)
    for review in reviews:
        for note in dict.fromkeys(review.notes):
            say(note)
    if outdated := [review for review in reviews if review.outdated]:
        raise BuildError(
            f"This node and another do not compute the same results, so {node.store.url} cannot be indexed:"
            f"{_reasons(outdated)}\n{MAKE_NODES_ALIKE}"
        )


def record(node: Node, outlook: Outlook, provenance: Provenance) -> None:
    """Before the run's first receipt. A run that has nothing to do and nothing to tell writes nothing."""
    assert node.store
    has_work = outlook.opening is not None or outlook.left.any()
    if has_work and 0 < node.cache_format < layout.FORMAT:
        layout.create(node.store)

    def gist(run: Provenance) -> object:
        producers = [(found.identity, found.fingerprint.digest) for found in run.producers]
        return run.rank if run.num_nodes else 0, run.num_nodes, run.view, run.listing, producers

    has_verdicts = any(found.verdicts for found in provenance.producers)
    if has_work or has_verdicts or gist(provenance) not in map(gist, node.provenance()):
        provenance.write(node.store)


def note_outputs(node: Node, present: Present, provenance: Provenance) -> None:
    """A log that the job writes would otherwise look like changed data to every later run."""
    assert node.store
    outputs, others = present.changed_files()
    if others:
        say(f"Warning: {show_some(others)} changed during the build. The next build will see whether that matters.")
    if outputs:
        replace(provenance, outputs=outputs, producers=[]).write(node.store)
    if watched := [name for name in outputs if any(name in mine.values for mine in present.fingerprints)]:
        say(f"Changes to {show_some(watched)} are ignored from now on: it grew during the build, as a log does.")
