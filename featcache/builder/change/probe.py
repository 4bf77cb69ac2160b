"""A probe: compute a few stored samples again, in a real worker, and compare. Nothing is written."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from featcache.builder.change.compare import ACROSS_DEVICES, SAME_DEVICE, Gap, Leeway, Samples, compare
from featcache.builder.change.trials import (
    SKIPPED,
    WHOLE,
    Expected,
    Holdings,
    Stock,
    Trial,
    as_stored,
    keys_seen,
    with_tags,
)
from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.stored import Stored
from featcache.builder.tasks import WorkMaker, worker_config
from featcache.errors import BuildError
from featcache.format.chunks import record
from featcache.format.chunks.values import leaves
from featcache.format.receipt import UNKNOWN
from featcache.format.shard_writer import Features
from featcache.format.tags import is_numbered
from featcache.pool.backlog import OneTask
from featcache.pool.supervisor import Supervisor
from featcache.worker.protocol import ProbedInput, Probing, Returned, Work

FIRST_CALLS = 4
_PATIENCE = 300.0  # seconds for each call, once the worker is set up
_EVERYTHING = [0, 1 << 62]


@dataclass
class Comparison:
    """Of one stock."""

    samples: int = 0  # that were compared
    gaps: dict[str, Gap] = field(default_factory=dict)  # of every field
    stale: set[str] = field(default_factory=set)  # the fields that differ, and did so again
    random: set[str] = field(default_factory=set)  # those that differ each time
    unsure: set[str] = field(default_factory=set)  # those that may have repeated by chance
    differing: dict[str, dict[object, str]] = field(default_factory=dict)  # by field, a name for each such sample
    problem: str = ""  # why some trial told nothing
    has_other_skips: bool = False  # than those that were tried

    def add(self, gaps: dict[str, Gap], sample: object, label: str) -> None:
        for name, gap in gaps.items():
            self.gaps[name] = max(gap, self.gaps.get(name, gap), key=lambda gap: (gap.matters, gap.size))
            if gap.matters:
                self.differing.setdefault(name, {})[sample] = label


@dataclass(frozen=True)
class Conditions:
    across_devices: bool = False
    folders: Sequence[str] = ()  # that the job names, and that may have moved
    random_fields: Collection[str] = ()  # as earlier probes have found
    has_generator: bool = False
    calls: int = FIRST_CALLS  # at first; as many again may follow


def probe(node: Node, outlook: Outlook, stocks: Sequence[Stock], conditions: Conditions) -> list[Comparison]:
    """One call serves all the stocks whose sample it is. Of many stocks, the later ones may get none."""
    assert node.store
    stages, ledger = node.stages, outlook.ledger
    stored = Stored(node.store, ledger)
    holdings = [Holdings(ledger, stock, stored, by_sample=stages.lists_cheaply) for stock in stocks]
    distinct = list({tuple(stock.receipts): own for stock, own in zip(stocks, holdings)}.values())
    each = max(1, conditions.calls // len(distinct))
    trials = list(dict.fromkeys(trial for own in distinct for trial in own.choose(each)))[: conditions.calls]
    facts = {"has_all_keys": not stages.selects, "is_named_late": stages.function_computes}
    expected = [{trial: known for trial in trials if (known := own.expected(trial, **facts))} for own in holdings]
    runner = _Runner(node, outlook, stocks, expected, conditions)
    first = dict(zip(trials, runner.run(trials, singly=True)))
    found = [Comparison(has_other_skips=own.has_other_skips(trials)) for own in holdings]
    differing = [runner.compare_first(number, first, comparison) for number, comparison in enumerate(found)]

    # A second worker, in another order and in other batches: what it repeats depends on none of those.
    suspects = [trial for trial in reversed(trials) if any(own.get(trial) for own in differing)]
    if suspects and stages.batch_size:
        suspects += [trial for trial in trials if trial not in suspects]
    repeats = list(islice(cycle(suspects), 2 * conditions.calls - len(trials)))
    again = list(zip(repeats, runner.run(repeats, singly=False)))
    for number, comparison in enumerate(found):
        runner.compare_again(number, first, again, differing[number], comparison)
    return found


class _Runner:
    def __init__(
        self,
        node: Node,
        outlook: Outlook,
        stocks: Sequence[Stock],
        expected: list[dict[Trial, Expected]],
        conditions: Conditions,
    ) -> None:
        self._node = node
        self._outlook = outlook
        self._stocks = stocks
        self._expected = expected
        self._conditions = conditions
        self._maker = WorkMaker(node, outlook.inputs)
        self._problem = "the worker died, or took too long"

    def _work(self, trial: Trial, *, singly: bool) -> Work:
        work = self._maker.whole(trial.place)._replace(singly=singly)
        if trial.position is None:
            return work
        asked = {stock.producer for stock, own in zip(self._stocks, self._expected) if trial in own}
        held = [[] if producer in asked else _EVERYTHING for producer in range(len(self._outlook.plan.producers))]
        return work._replace(chosen=[trial.position, trial.position + 1], held=held)

    def run(self, trials: list[Trial], *, singly: bool) -> list[ProbedInput | None]:
        node = self._node
        results: list[ProbedInput | None] = [None] * len(trials)
        heard_at = time.monotonic()

        def receive(result: Returned) -> None:
            nonlocal heard_at
            assert isinstance(result, ProbedInput)
            results[result.unit] = result
            heard_at = time.monotonic()

        def watch(supervisor: Supervisor) -> None:
            if supervisor.setup_seconds and time.monotonic() > heard_at + supervisor.setup_seconds + _PATIENCE:
                supervisor.stop()

        names = {name for own in self._expected for found in own.values() for name in found.samples}
        keys = None if node.stages.lists_cheaply else frozenset(name.removeprefix("key ") for name in names)
        config = worker_config(node, self._outlook.inputs, Probing(keys))
        source = OneTask([self._work(trial, singly=singly) for trial in trials])
        try:
            Supervisor(node.pool, config, source, replace(node.limits, workers=1), watch, receive, quiet=True).run()
        except BuildError as error:
            self._problem = str(error).splitlines()[-1]
        return results

    def _observed(self, number: int, trial: Trial, result: ProbedInput | None) -> Samples | str:
        """In the form of the expected samples, or why there are none."""
        if result is None or result.failure:
            return result.failure.line if result and result.failure else self._problem
        producer = self._stocks[number].producer
        if trial.position is None:
            samples: Samples = {
                f"key {as_stored(sample.key)}": with_tags(decoded(sample.features[producer]), sample.tags)
                for sample in result.samples
                if sample.features
            }
            return samples if result.keys is None else samples | {WHOLE: keys_seen(result.keys)}
        is_named_late = self._node.stages.function_computes  # then a key is compared as a result
        key = None if is_named_late else self._expected[number][trial].key
        if not result.samples or self._is_another_sample(key, trial, result):
            return "the input lists other samples now"
        sample = result.samples[0]
        if sample.features is None:
            return {WHOLE: {SKIPPED: True}}
        features = decoded(sample.features[producer])
        if is_named_late:
            features = with_tags(features, sample.tags | {"key": sample.key})
        return {WHOLE: {SKIPPED: False}, "sample": features}

    def _is_another_sample(self, key: str | None, trial: Trial, result: ProbedInput) -> bool:
        """Such an input is computed again whatever the probe says."""
        now = result.samples[0].key
        states = self._outlook.ledger.inputs
        by_position = is_numbered(now, self._outlook.inputs.names[trial.place], result.samples[0].position)
        pairing = states.pairing[trial.place] if states.closed[trial.place] else UNKNOWN
        return key not in (None, as_stored(now)) or (by_position and pairing not in (UNKNOWN, result.pairing))

    def _leeway(self, trial: Trial, result: ProbedInput) -> Leeway:
        value = self._outlook.inputs.values[trial.place]
        path = value[0] if isinstance(value, tuple) else value
        own = [os.path.dirname(path)] if isinstance(path, str) and os.path.isabs(path) else []
        coarse = {
            name
            for sample in result.samples
            for features in (sample.features or {}).values()
            for name, (structure, _) in features.items()
            if any(node[1] in ("float16", "bfloat16") for _, node in leaves(structure))
        }
        tolerance = ACROSS_DEVICES if self._conditions.across_devices else SAME_DEVICE
        return Leeway(tolerance, frozenset(coarse), [f for f in [*own, *self._conditions.folders] if f.strip("/")])

    def compare_first(
        self, number: int, first: dict[Trial, ProbedInput | None], comparison: Comparison
    ) -> dict[Trial, set[str]]:
        """For each trial that could be compared, the fields that differ and are not known to be random."""
        differing = {}
        for trial, expected in self._expected[number].items():
            result = first[trial]
            observed = self._observed(number, trial, result)
            if isinstance(observed, str):
                comparison.problem = observed
                continue
            assert result
            leeway = self._leeway(trial, result)
            shared = [part for part in expected.samples if part in observed]
            comparison.samples += max(1, len(set(shared) - {WHOLE}))
            fields: set[str] = set()
            for part in shared:
                key = part.removeprefix("key ") if trial.position is None else expected.key
                gaps = compare({part: expected.samples[part]}, observed, leeway)
                comparison.add(gaps, (trial, key), key or self._outlook.inputs.names[trial.place])
                fields |= {name for name, gap in gaps.items() if gap.matters}
            comparison.random |= fields & set(self._conditions.random_fields)
            differing[trial] = fields - comparison.random
        return differing

    def compare_again(
        self,
        number: int,
        first: dict[Trial, ProbedInput | None],
        again: list[tuple[Trial, ProbedInput | None]],
        differing: dict[Trial, set[str]],
        comparison: Comparison,
    ) -> None:
        repeated: set[str] = set()
        draws = self._conditions.has_generator
        for trial, result in again:
            if trial not in differing:
                continue
            before = first[trial]
            one, other = self._observed(number, trial, before), self._observed(number, trial, result)
            if isinstance(other, str):
                comparison.problem = other
                continue
            assert before and result and not isinstance(one, str)
            gaps = compare(one, other, self._leeway(trial, result))
            comparison.random |= {name for name, gap in gaps.items() if gap.matters}
            repeated |= differing[trial]
            draws = draws or [sample.draws for sample in before.samples] != [sample.draws for sample in result.samples]
        for name, count in Counter(name for fields in differing.values() for name in fields).items():
            # A job that draws, as for a flip, repeats by chance. Then only a difference in most samples tells.
            is_sure = name in repeated and (not draws or 2 * count > len(differing))
            if name not in comparison.random:
                (comparison.stale if is_sure else comparison.unsure).add(name)


def decoded(features: Features) -> dict[str, object]:
    """As they would come back from a shard."""
    return {name: record.decode(bytearray(record.encode(*flat))) for name, flat in features.items()}
