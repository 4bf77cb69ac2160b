"""`featcache check`: a probe on request, whatever has or has not changed."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from featcache.builder.change.compare import feature_of
from featcache.builder.change.judge import open_questions
from featcache.builder.change.notice import reviews_of
from featcache.builder.change.probe import Comparison, probe
from featcache.builder.change.review import conditions_of, show_fields
from featcache.builder.change.trials import KEYS, SKIPPED, TAGS, Stock
from featcache.builder.node import start_node
from featcache.builder.options import Options
from featcache.builder.placement import Placement
from featcache.builder.planning import find_node_inputs, look_up, make_plan
from featcache.builder.present import present_of
from featcache.errors import BuildError, UsageError
from featcache.format import layout
from featcache.format.fingerprint import show_differences
from featcache.format.plan import current_plan
from featcache.job import identity
from featcache.job.api import Job
from featcache.ledger.shares import share_of


class Checked(NamedTuple):
    """One feature."""

    name: str
    samples: int
    largest: float  # absolute difference; infinite where shapes, types or text differ
    stale: str  # the fields that differ; empty if none does
    is_random: bool
    differing: list[str]  # the samples in which they do


class Check(NamedTuple):
    changes: list[str]  # since the samples were computed
    features: list[Checked]
    problems: list[str]  # why some samples or features could not be compared


def check(job: Job, options: Options, samples: int) -> Check:
    if samples < 1:
        raise UsageError(f"--samples is {samples}. Give a whole number, 1 or more.")
    options = replace(options, keep=True, rebuild=False)  # so that copied inputs are compared too
    with start_node(job, options, Placement(0, 1, "")) as node:
        assert node.store
        layout.require_cache(node.store)
        stored = {producer.name: producer for producer in current_plan(node.store).producers}
        inputs = find_node_inputs(node)
        fresh = identity.identities(node.stages, options.seed)
        plan = make_plan(node, inputs, [stored.get(producer.name, producer) for producer in fresh], None)
        outlook = look_up(node, inputs, present_of(node, inputs), plan, share_of(plan, 0, 1))
        every = reviews_of(node, outlook.ledger, outlook.present)
        reviews = [review for review in every if review.history.makers]
        if not reviews:
            raise BuildError(
                f"{node.store.url} has no samples of this job and these inputs to compare. Give the job, --inputs and "
                "--root that it was built with."
            )
        changed = [
            (review, difference)
            for review in reviews
            for question in open_questions(review.history, review.mine, honours_keep=False)
            for difference in question.differences
        ]
        stocks = [Stock(r.number, sorted(n for some in r.history.makers.values() for n in some)) for r in reviews]
        conditions = replace(conditions_of(reviews, changed), calls=samples, random_fields=())
        found = probe(node, outlook, stocks, conditions)
        changes = [
            line
            for new in fresh
            if new.name in stored
            for line in identity.changes_since(stored[new.name], new, node.stages)
        ]
    changes += [show_differences([difference for _, difference in changed])] if changed else []
    problems = [f"{review.identity.label}: {own.problem}" for review, own in zip(reviews, found) if own.problem]
    problems += [f"{review.identity.label}: nothing is stored yet" for review in every if not review.history.makers]
    return Check(list(dict.fromkeys(changes)), [each for own in found for each in _by_feature(own)], problems)


def _by_feature(comparison: Comparison) -> list[Checked]:
    checked = []
    for name in dict.fromkeys(map(feature_of, comparison.gaps)):
        fields = {field for field in comparison.gaps if feature_of(field) == name}
        largest = max(comparison.gaps[field].size for field in fields)
        stale = sorted(fields & comparison.stale)
        differing = {sample: label for field in stale for sample, label in comparison.differing[field].items()}
        is_random = bool(fields & (comparison.random | comparison.unsure))
        if name not in (SKIPPED, KEYS, TAGS) or largest:
            shown = show_fields(stale, comparison)
            checked.append(Checked(name, comparison.samples, largest, shown, is_random, list(differing.values())))
    return checked
