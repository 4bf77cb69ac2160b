"""`featcache compare`: some scenarios, each computed natively and by the builders in the bare devkit."""

from __future__ import annotations

import json
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Callable, NamedTuple

import featcache as fc
from featcache.inputs.find import find_inputs
from featcache.job.load import make_job
from featcache.job.settings import settings_in
from featcache.progress import Progress, Status, say
from featcache.recipes.nuplan.builders import find_builders, run_builder
from featcache.recipes.nuplan.compare.difference import field_gaps
from featcache.recipes.nuplan.compare.stock import stock_builder
from featcache.recipes.nuplan.devkit import make_scenario
from featcache.recipes.nuplan.filters.windows import window_of
from featcache.recipes.nuplan.job import NATIVE_FEATURES, NuPlan, ScenarioData
from featcache.recipes.nuplan.log import Log, log_name
from featcache.recipes.nuplan.matching import cached_name, native_settings


@dataclass
class Agreement:
    """Of one native feature with its builder."""

    builder: Any
    equal: int = 0  # samples
    largest: float = 0.0  # absolute difference among those
    absent: Counter[str] = field(default_factory=Counter)  # the samples that neither side gives, by the native cause


class Compared(NamedTuple):
    settings: list[str]  # NAME=VALUE for a build of the native features that were compared
    agreements: dict[str, Agreement]
    difference: str  # the first, at which the comparison ended; empty if there is none


def compare(inputs: Sequence[str], settings: Mapping[str, object], samples: int) -> Compared:
    """`settings` are those of `build nuplan`, but `builders` are the other side."""
    if samples < 1:
        raise fc.UsageError(f"--samples is {samples}. Give a whole number, 1 or more.")
    job, builders = _sides(settings)
    natives = job.features()
    agreements = {name: Agreement(builder) for name, builder in builders.items()}
    with Progress("Comparing") as progress:
        for done, scenario in enumerate(_chosen(job, _logs(job, inputs), samples)):
            log, frame, kind = scenario.log, scenario.row.frame, scenario.row.type
            window = None if job.windows is None else window_of(job.windows, kind)
            theirs = make_scenario(job._devkit_roots(), log, frame, kind, window)
            for name, agreement in agreements.items():
                native, built = _outcome(natives[name], scenario), _outcome(run_builder, agreement.builder, theirs)
                if difference := _note(agreement, name, native, built, job.plantf_float32 and name == "plantf"):
                    return Compared(_spelled(job), agreements, f"in {log.tokens[frame]} of {log.name}: {difference}")
            progress.show(Status(done + 1, skipped=0, failed=0, fraction=(done + 1) / samples, workers=0, memory=0))
    return Compared(_spelled(job), agreements, "")


def _sides(settings: Mapping[str, object]) -> tuple[NuPlan, dict[str, Any]]:
    """The native job, and a builder for each of its features. A user's builders fill in the job's settings."""
    is_open = settings.get("builders") is not None and settings.get("native") is None
    later = set(chain.from_iterable(NATIVE_FEATURES.values())) if is_open else ()  # until their features are known
    job = _job({name: value for name, value in settings.items() if name not in later})
    if job.builders is None:
        return job, {name: stock_builder(name, job) for name in job.features()}
    features, targets = find_builders(job.builders)
    offered = {cached_name(name, builder, NATIVE_FEATURES): builder for name, builder in (features | targets).items()}
    wanted = job._native or [name for name in offered if name in NATIVE_FEATURES]
    if lacking := [name for name in wanted if name not in offered]:
        raise fc.UsageError(
            f"None of the builders ({', '.join(offered)}) gives {lacking[0]}. Leave it out of `native`."
        )
    if not wanted:
        raise fc.UsageError(
            f"No native feature stands for {', '.join(offered)}. Give a builder of one of these: "
            f"{', '.join(NATIVE_FEATURES)}."
        )
    if others := [name for name in offered if name not in wanted]:
        say(f"Not compared: {', '.join(others)}.")
    theirs = {key: value for name in wanted for key, value in (native_settings(name, offered[name]) or {}).items()}
    return _job({**theirs, **settings, "native": wanted, "builders": None}), {name: offered[name] for name in wanted}


def _job(settings: Mapping[str, object]) -> NuPlan:
    job = make_job(NuPlan, settings)
    assert isinstance(job, NuPlan)
    return job


def _spelled(job: NuPlan) -> list[str]:
    """The features, and those of their settings that are not the defaults."""
    known = settings_in(job)
    words = [f"native={','.join(job._native)}"]
    for name in dict.fromkeys(name for feature in job._native for name in NATIVE_FEATURES[feature]):
        value = getattr(job, name)
        if value == known[name].default:
            continue
        if isinstance(value, tuple):
            value = ",".join(map(str, value))
        words.append(f"{name}={json.dumps(value) if isinstance(value, (dict, bool, type(None))) else value}")
    return words


def _logs(job: NuPlan, inputs: Sequence[str]) -> list[str]:
    found = find_inputs(job, list(inputs) or None, None, None, out=os.devnull, typed=True)
    if found.remote.any():
        raise fc.UsageError(
            "compare cannot read logs at a URL. Copy a few to a local disk, and give those as --inputs."
        )
    return [path for path in found.values if job.log_names is None or log_name(path) in job.log_names]


def _chosen(job: NuPlan, logs: list[str], samples: int) -> Iterator[ScenarioData]:
    """Drawn by `seed`, from as many logs as can be. The filter's limits are left out, since they need all logs."""
    draw = random.Random(job.seed)
    for logs_left, path in zip(range(len(logs), 0, -1), draw.sample(logs, len(logs))):
        if not samples:
            return
        share = samples if job.scenario_tokens else -(-samples // logs_left)
        with closing(Log(path)) as log:
            rows = [row for row in job._rows(log) if row.candidate and row.passes]
            for row in sorted(draw.sample(rows, min(share, len(rows)))):
                yield ScenarioData(log, row)
                samples -= 1


def _outcome(compute: Callable[..., object], *arguments: object) -> object:
    try:
        return compute(*arguments)
    except Exception as error:
        return error


def _note(agreement: Agreement, name: str, native: object, built: object, rounded: bool) -> str:
    """Counts one sample, or says how its two sides differ."""
    if isinstance(native, Exception) or isinstance(built, Exception):
        if _verb(native) != _verb(built):
            return f"the native {name} {_told(native)}, and the builder's {_told(built)}"
        agreement.absent[str(native)] += 1
        return ""
    for gap in field_gaps(name, native, built, rounded=rounded):
        if gap.difference:
            return gap.difference
        agreement.largest = max(agreement.largest, gap.size)
    agreement.equal += 1
    return ""


def _verb(outcome: object) -> str:
    return "is invalid" if isinstance(outcome, fc.Skip) else "fails" if isinstance(outcome, Exception) else "is valid"


def _told(outcome: object) -> str:
    return f"fails ({type(outcome).__name__}: {outcome})" if _verb(outcome) == "fails" else _verb(outcome)
