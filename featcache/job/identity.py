"""What each feature's results depend on, and whether a cache's results still stand."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Sequence
from typing import Any

from featcache.errors import BuildError, UsageError
from featcache.format.document import digest
from featcache.format.plan import Identity
from featcache.job.api import Feature, Job
from featcache.job.fingerprint import Describer, members
from featcache.job.load import FunctionJob
from featcache.job.settings import REQUIRED, Setting, settings_of
from featcache.job.stages import Stages
from featcache.storage.secrets import public_url

_CHOOSERS = {"inputs", "expand", "companions", "select", "features"}  # say what to compute, not how
_TUNING = {"pack", "batch_size", "fetch"}
_LONGEST = 200  # characters of a setting that a plan spells out


def identities(stages: Stages) -> list[Identity]:
    job, known = stages.job, _known(stages.job)
    values = {name: _spelled(_value(job, name), setting) for name, setting in known.items()}
    special = () if isinstance(job, FunctionJob) else {*_TUNING, *(["version"] if _version(job) is not None else [])}
    compared = [name for name, setting in known.items() if setting.compared and name not in special]
    found = []
    for name in stages.producers:
        feature = None if name is None else stages.features[name]
        used = compared if feature is None or feature.settings is None else feature.settings
        if unknown := [setting for setting in used if setting not in known]:
            raise UsageError(f"The feature {name!r} names the setting {unknown[0]!r}, which {stages.name} lacks.")
        settings = {setting: values[setting] for setting in sorted(used)}
        defaults = [s for s in settings if known[s].default is not REQUIRED and _is_default(values[s], known[s])]
        code = _code(stages, feature)
        found.append(Identity(name, code, settings, defaults, digest(name, code, settings)))
    return found


def context_of(stages: Stages) -> str:
    """A digest of the settings that are no part of an identity, but may change which samples an input lists."""
    known = _known(stages.job)
    names = [name for name, setting in known.items() if not setting.compared and name not in _TUNING]
    values = {name: _spelled(_value(stages.job, name), known[name]) for name in names}
    return digest(values) if values else ""


def choice_of(stages: Stages) -> str:
    """A digest of all that a job's selection depends on, its inputs aside."""
    job = stages.job
    settings = {name: _spelled(_value(job, name), setting) for name, setting in _known(job).items()}
    code = Describer(job).text([_methods(job, type(job).__mro__, _TUNING), getattr(job, "version", None)])
    return digest(stages.name, code, {name: value for name, value in settings.items() if name not in _TUNING})


def _known(job: Job) -> dict[str, Setting]:
    if isinstance(job, FunctionJob):
        return settings_of(job.function)
    fields: dict[str, Setting] = settings_of(job) if dataclasses.is_dataclass(job) else {}
    # Where the constructor takes more than fields, all that it left behind counts.
    is_plain = dataclasses.is_dataclass(job) and set(inspect.signature(type(job)).parameters) <= set(fields)
    return fields if is_plain else {name: Setting(Any, REQUIRED) for name in vars(job)} | fields


def _version(job: Job) -> object:
    """A field of text by that name, such as a dataset's "v1.0-trainval", is a setting like any other."""
    version = getattr(job.function if isinstance(job, FunctionJob) else job, "version", None)
    return None if isinstance(version, str) and "version" in getattr(job, "__dataclass_fields__", ()) else version


def _value(job: Job, name: str) -> object:
    if isinstance(job, FunctionJob):
        return job.settings.get(name, settings_of(job.function)[name].default)
    return getattr(job, name, None)


def _spelled(value: object, setting: Setting) -> str:
    whole = Describer().text(float(value) if setting.kind is float and type(value) is int else value)
    text = public_url(whole) if "://" in whole else whole
    if text != whole and (queries := re.findall(r"\?[^\s']*", whole)):  # it may be a secret, or choose the data
        text += f" ({digest(queries)[:8]})"
    return text if len(text) <= _LONGEST else f"{text[:60]}... ({digest(text)})"


def _is_default(spelled: str, setting: Setting) -> bool:
    return spelled == _spelled(setting.default, setting)


def _methods(job: Job, classes: Sequence[type], left_out: set[str]) -> dict[str, object]:
    """The job's own code and constants, its features aside."""
    own = [cls for cls in reversed(classes) if cls.__module__.partition(".")[0] not in ("featcache", "builtins")]
    found = {name: value for cls in own for name, value in members(cls).items()}
    left_out = {*left_out, *getattr(job, "__dataclass_fields__", ()), "__dataclass_fields__"}  # those are settings
    return {name: value for name, value in found.items() if name not in left_out and not isinstance(value, Feature)}


def _code(stages: Stages, feature: Feature | None) -> str:
    job = stages.job
    describer = Describer(job)
    if isinstance(job, FunctionJob) and _version(job) is not None:
        return f"{stages.name} version {describer.text(_version(job))}"
    if isinstance(job, FunctionJob):
        return f"source {digest(describer.text(job.function))}"
    if feature is not None and feature.version is not None:
        version = describer.text(feature.version)
        return f"version {version if len(version) <= 40 else digest(version)}"
    classes = type(job).__mro__
    if _version(job) is not None:
        # A version speaks for the class that declares it, and not for what a subclass adds.
        depth = next((place for place, cls in enumerate(classes) if "version" in vars(cls)), 0)
        added: list[object] = [_methods(job, classes[:depth], _CHOOSERS | _TUNING)]
        added += [feature.function] if feature and any(_defines(cls, feature) for cls in classes[:depth]) else []
        source = f", source {digest(describer.text(added))}" if added != [{}] else ""
        return f"{stages.name} version {describer.text(_version(job))}{source}"
    texts = [describer.text([feature and feature.function, _methods(job, classes, _CHOOSERS | _TUNING)])]
    waiting = {name: getattr(job, name) for name in dir(type(job)) if isinstance(getattr(type(job), name, 0), Feature)}
    while called := sorted(describer.names & waiting.keys()):  # a feature may call another
        texts += [describer.text(waiting.pop(name)) for name in called]
    return f"source {digest(texts)}"


def _defines(cls: type, feature: Feature) -> bool:
    function = getattr(feature.function, "__func__", None)
    return any(isinstance(value, Feature) and value.function is function for value in vars(cls).values())


def differences(old: Identity, new: Identity) -> list[str]:
    """Both sides of all that differs. A setting that only one side has, at its default, changes nothing."""
    found = [f"code: {old.code} in the cache, {new.code} now"] if old.code != new.code else []
    for name in {**old.settings, **new.settings}:
        before, now = old.settings.get(name), new.settings.get(name)
        idle = (before is None and name in new.defaults) or (now is None and name in old.defaults)
        if before != now and not idle:
            found.append(f"{name}: {before or 'absent'} in the cache, {now or 'absent'} now")
    return found


def reconcile(
    old: Sequence[Identity], new: Sequence[Identity], *, keep: bool, rebuild: bool, prune: bool
) -> list[Identity]:
    """The new identities, each with the id of the results that it may use."""
    before = {identity.name: identity for identity in old}
    settled, changes = [], []
    for identity in new:
        known = before.pop(identity.name, None)
        changed = differences(known, identity) if known else []
        if known is None or (rebuild and (changed or known.kept)):
            # What was computed under --keep went by the old id, which may be this very one.
            is_mixed = known is not None and known.kept and known.id == identity.id
            settled.append(dataclasses.replace(identity, id=digest(identity.id)) if is_mixed else identity)
            continue
        changes += [] if keep else [f"  {identity.label}, {line}" for line in changed]
        settled.append(dataclasses.replace(identity, id=known.id, kept=known.kept or bool(changed)))
    if changes:
        raise BuildError(
            "it was built by other code or with other settings:\n"
            + "\n".join(changes)
            + "\nPass --rebuild to compute what differs again, --keep if the old results still stand, or another --out."
        )
    if before and not (rebuild or (prune and len(before) < len(old))):
        gone = ", ".join("the features of `compute`" if name is None else repr(name) for name in before)
        flags = "--prune" if len(before) < len(old) else "--rebuild"
        raise BuildError(
            f"it holds {gone}, which this job does not compute. Pass {flags} to drop that, or another --out."
        )
    return settled
