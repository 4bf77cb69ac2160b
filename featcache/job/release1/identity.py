"""A job's identity as release 1 made it, to recognise the caches that it wrote."""

from __future__ import annotations

import re
from collections.abc import Sequence

from featcache.format.document import digest
from featcache.format.plan import Identity
from featcache.job.api import Feature, FunctionJob, Job
from featcache.job.fingerprint.values import is_plain
from featcache.job.release1.text import Release1Describer
from featcache.job.settings import CHOOSERS, REQUIRED, TUNING, Contents, Setting, settings_in, value_in, version_of
from featcache.job.stages import Stages
from featcache.storage.secrets import public_url

_LONGEST = 200  # characters of a setting that a plan spells out


def identities(stages: Stages, kind: type[Release1Describer] = Release1Describer) -> list[Identity]:
    job, known = stages.job, settings_in(stages.job)
    values = {name: spelled(value_in(job, name), setting, kind) for name, setting in known.items()}
    special = () if isinstance(job, FunctionJob) else {*TUNING, *(["version"] if version_of(job) is not None else [])}
    compared = [name for name, setting in known.items() if setting.compared and name not in special]
    found = []
    for name in stages.producers:
        feature = None if name is None else stages.features[name]
        used = compared if feature is None or feature.settings is None else feature.settings
        if feature is not None and not is_plain(feature.version):  # a nuPlan builder's, which did not know its maps
            used = [setting for setting in used if not isinstance(value_in(job, setting), Contents)]
        settings = {setting: values[setting] for setting in sorted(used)}
        defaults = [
            s
            for s in settings
            if known[s].default is not REQUIRED and values[s] == spelled(known[s].default, known[s], kind)
        ]
        code = _code(stages, feature, kind(job))
        found.append(Identity(name, code, settings, defaults, digest(name, code, settings)))
    return found


def is_repeatable(stages: Stages, name: str | None) -> bool:
    """False where the identity took in the insides of a library's object, which may differ in every process."""
    describer = Release1Describer(stages.job)
    _code(stages, None if name is None else stages.features[name], describer)
    describer.text([value_in(stages.job, setting) for setting in settings_in(stages.job)])
    return not describer.met_objects


def context_of(stages: Stages) -> str:
    """A digest of the settings that are no part of an identity, but may change which samples an input lists."""
    known = settings_in(stages.job)
    names = [name for name, setting in known.items() if not setting.compared and name not in TUNING]
    values = {name: spelled(value_in(stages.job, name), known[name]) for name in names}
    return digest(values) if values else ""


def choice_of(stages: Stages) -> str:
    """A digest of all that a job's selection depends on, its inputs aside."""
    job = stages.job
    settings = {name: spelled(value_in(job, name), setting) for name, setting in settings_in(job).items()}
    describer = Release1Describer(job)
    code = describer.text([_methods(describer, job, type(job).__mro__, TUNING), getattr(job, "version", None)])
    return digest(stages.name, code, {name: value for name, value in settings.items() if name not in TUNING})


def spelled(value: object, setting: Setting, kind: type[Release1Describer] = Release1Describer) -> str:
    whole = kind().text(float(value) if setting.kind is float and type(value) is int else value)
    text = public_url(whole) if "://" in whole else whole
    if text != whole and (queries := re.findall(r"\?[^\s']*", whole)):  # it may be a secret, or choose the data
        text += f" ({digest(queries)[:8]})"
    return text if len(text) <= _LONGEST else f"{text[:60]}... ({digest(text)})"


def _methods(describer: Release1Describer, job: Job, classes: Sequence[type], left_out: set[str]) -> dict[str, object]:
    """The job's own code and constants, its features aside."""
    own = [cls for cls in reversed(classes) if cls.__module__.partition(".")[0] not in ("featcache", "builtins")]
    found = {name: value for cls in own for name, value in describer.members(cls).items()}
    if found.get("probe") is False:  # added since, to say that there is to be none
        del found["probe"]
    left_out = {*left_out, *getattr(job, "__dataclass_fields__", ()), "__dataclass_fields__"}  # those are settings
    return {name: value for name, value in found.items() if name not in left_out and not isinstance(value, Feature)}


def _code(stages: Stages, feature: Feature | None, describer: Release1Describer) -> str:
    job = stages.job
    if isinstance(job, FunctionJob) and version_of(job) is not None:
        return f"{stages.name} version {describer.text(version_of(job))}"
    if isinstance(job, FunctionJob):
        return f"source {digest(describer.text(job.function))}"
    if feature is not None and feature.version is not None:
        version = describer.text(feature.version)
        return f"version {version if len(version) <= 40 else digest(version)}"
    classes = type(job).__mro__
    if version_of(job) is not None:
        # A version speaks for the class that declares it, and not for what a subclass adds.
        depth = next((place for place, cls in enumerate(classes) if "version" in vars(cls)), 0)
        added: list[object] = [_methods(describer, job, classes[:depth], CHOOSERS | TUNING)]
        added += [feature.function] if feature and any(_defines(cls, feature) for cls in classes[:depth]) else []
        source = f", source {digest(describer.text(added))}" if added != [{}] else ""
        return f"{stages.name} version {describer.text(version_of(job))}{source}"
    texts = [describer.text([feature and feature.function, _methods(describer, job, classes, CHOOSERS | TUNING)])]
    waiting = {name: getattr(job, name) for name in dir(type(job)) if isinstance(getattr(type(job), name, 0), Feature)}
    while called := sorted(describer.names & waiting.keys()):  # a feature may call another
        texts += [describer.text(waiting.pop(name)) for name in called]
    return f"source {digest(texts)}"


def _defines(cls: type, feature: Feature) -> bool:
    function = getattr(feature.function, "__func__", None)
    return any(isinstance(value, Feature) and value.function is function for value in vars(cls).values())
