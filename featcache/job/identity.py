"""What a job declares of each producer: its version and settings. A cache's plan holds that, and no build may differ.

The code and the values that a producer reaches are in its fingerprint instead, since those may differ between nodes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from featcache.errors import BuildError, UsageError
from featcache.format.document import digest
from featcache.format.plan import Identity
from featcache.job.api import Feature, FunctionJob
from featcache.job.describe.attributes import attributes_spelled
from featcache.job.describe.objects import member_name
from featcache.job.fingerprint.values import is_number, is_plain, joined_name, parts_of, salted, text_of
from featcache.job.release1 import identity as release1
from featcache.job.release1.text import EarlierPythonDescriber, Release1Describer
from featcache.job.settings import REQUIRED, TUNING, Contents, Setting, settings_in, value_in, version_of
from featcache.job.stages import Stages
from featcache.progress import say
from featcache.storage.secrets import is_credential, is_shown, may_be_credential

SOURCE = "source"  # in place of a version
OBJECT = "object"  # the version is one: its attributes are among the settings, and its code is followed
REDO = "--redo"  # among the settings: the labels that the producer has been computed again for
SEED = "--seed"  # among them too, if it is given
_DIGEST = re.compile(r"(source|version) [0-9a-f]{24}$")  # in release 1's text for code
_UNION = re.compile(r"\.(None|\w+(\|\w+)+)(?= = \d)")  # the name of several flags, which Python 3.11 added
_NESTING = 3  # levels of an object that are spelled part by part
_UNREADABLE = "unreadable"


def identities(stages: Stages, seed: int | None = None) -> list[Identity]:
    job = stages.job
    known = settings_in(job)
    special = () if isinstance(job, FunctionJob) else {*TUNING, *(["version"] if version_of(job) is not None else [])}
    compared = [name for name, setting in known.items() if setting.compared and name not in special]
    if isinstance(job, FunctionJob) and version_of(job) is None:  # an object that it is bound to is a circumstance
        compared = [name for name in compared if name in job.settings or is_plain(value_in(job, name))]
    spelling = functools.cache(lambda name: _spelled(name, value_in(job, name), known[name]))
    found = []
    for name in stages.producers:
        feature = None if name is None else stages.features[name]
        used = compared if feature is None or feature.settings is None else feature.settings
        settings: dict[str, str] = {}
        defaults: list[str] = []
        for setting in sorted(used):
            if setting not in known:
                raise UsageError(f"{stages.name} has no setting {setting!r}. Fix `settings=` of the feature {name!r}.")
            settings |= spelling(setting)
            default = known[setting].default
            # Contents that only one of two builds knows are no change, just as a setting at its default is none.
            is_same = default is value_in(job, setting) or isinstance(value_in(job, setting), Contents)
            if default is not REQUIRED and (is_same or spelling(setting) == _spelled(setting, default, known[setting])):
                defaults += spelling(setting)
        if seed is not None:
            settings[SEED] = str(seed)
        code, attributes = _version(stages, feature)
        found.append(with_own_id(Identity(name, code, settings | attributes, defaults, "")))
    return found


def spares_among(stored: Sequence[Identity], stages: Stages, *, rebuild: bool) -> list[str]:
    """The recipe's spare features that the cache holds. If it holds nothing else, --rebuild drops them."""
    codes = {name: _version(stages, feature)[0] for name, feature in stages.spares.items()}
    spares = [known.name for known in stored if known.name and known.code == codes.get(known.name)]
    return [] if rebuild and len(spares) == len(stored) else spares


def with_own_id(identity: Identity) -> Identity:
    return dataclasses.replace(identity, id=identity.declared, kept=False)


def _version(stages: Stages, feature: Feature | None) -> tuple[str, dict[str, str]]:
    is_own = feature is not None and feature.version is not None
    version = feature.version if feature and is_own else version_of(stages.job)
    if version is None:
        return SOURCE, {}
    if not is_plain(version):
        return OBJECT, attributes_spelled(version)
    text = Release1Describer().text(version)
    if not is_own:
        return f"{stages.name} version {text}", {}
    return f"version {text if len(text) <= 40 else digest(text)}", {}


def _spelled(name: str, value: object, setting: Setting) -> dict[str, str]:
    """Plain data is written out, to be shown. An object has a line for each part, and a credential none."""
    if isinstance(value, Contents):
        return {f"{name}.{part}": found or _UNREADABLE for part, found in value.items()}
    if is_credential(name, value):
        return {}
    if isinstance(value, str) and value.startswith("{"):  # `--set` leaves JSON as text where a setting has no type
        with contextlib.suppress(ValueError):
            value = parsed if _holds_credentials(parsed := json.loads(value)) else value
    if isinstance(value, enum.Flag):
        return {name: f"{member_name(value)} = {value.value}"}
    if may_be_credential(name) or not is_plain(value) or _holds_credentials(value):
        return _parts_spelled(name, value, 0)
    return {name: release1.spelled(value, setting)}


def _holds_credentials(value: object) -> bool:
    if isinstance(value, dict):
        return any(may_be_credential(str(key)) or _holds_credentials(part) for key, part in value.items())
    return isinstance(value, (list, tuple)) and any(map(_holds_credentials, value[:100]))


def _parts_spelled(name: str, value: object, depth: int) -> dict[str, str]:
    if is_credential(name, value):
        return {}
    if is_number(value):
        return {name: ascii(value)}
    parts = parts_of(value, is_own=False) if depth < _NESTING else None
    if parts is None:
        return {name: f"{type(value).__name__} {salted(name, text_of(value))}"}
    spelled = {name: type(value).__name__}
    for step, part in parts.items():
        spelled |= _parts_spelled(joined_name(name, step), part, depth + 1)
    return spelled


def settings_digest(stages: Stages, *, compared: bool) -> str:
    """Of the settings that are part of the identity, or of those that are not but may change what an input lists."""
    spelled: dict[str, str] = {}
    for name, setting in settings_in(stages.job).items():
        if setting.compared == compared and name not in TUNING:
            spelled |= _spelled(name, value_in(stages.job, name), setting)
    return digest(spelled) if spelled else ""


def differences(old: Identity, new: Identity) -> list[str]:
    """Both sides of all that differs. A setting that only one side has, at its default, changes nothing."""
    found = []
    if old.code != new.code:
        sides = _said(old.code), _said(new.code)
        found.append(
            "code: it is not the same" if sides[0] == sides[1] else "code: {} in the cache, {} now".format(*sides)
        )
    for name in {**old.settings, **new.settings}:
        before, now = old.settings.get(name), new.settings.get(name)
        is_idle = (before is None and name in new.defaults) or (now is None and name in old.defaults)
        is_idle = is_idle or before == _UNREADABLE
        is_same = _UNION.sub("", before or "") == _UNION.sub("", now or "")
        if is_same or is_idle or name == REDO or is_credential(name, (before or now or "").strip("'")):
            continue
        if all(is_shown(name, text) and "#" not in text for text in (before or "", now or "")):
            found.append(f"{name}: {before or 'absent'} in the cache, {now or 'absent'} now")
        else:
            found.append(f"{name} changed")
    return found


def unreadable_in(identity: Identity) -> set[str]:
    """The settings that stand for files which could not be read."""
    return {name for name, text in identity.settings.items() if text == _UNREADABLE}


def _said(code: str) -> str:
    return "no version" if code.startswith(SOURCE) else re.sub(r"(, source)? [0-9a-f]{24}$", "", code)


class Flags(NamedTuple):
    keep: bool
    rebuild: bool
    prune: bool
    seed: Optional[int]
    redo: Mapping[Optional[str], list[str]]  # for each producer, the labels that were given


class Settled(NamedTuple):
    producers: list[Identity]  # each with the id of the results that it may use
    unconfirmed: set[str]  # ids from release 1, whose identity could not be made again: a probe must decide


def reconcile(old: Sequence[Identity], stages: Stages, flags: Flags) -> Settled:
    """Which stored results each producer may use. It refuses a difference that the flags do not allow."""
    before = {identity.name: identity for identity in old}
    inherited = sorted({label for identity in old for label in _labels(identity) if "=" not in label})
    settled = Settled([], set())
    changes = []
    for identity in identities(stages, flags.seed):
        known = before.pop(identity.name, None)
        if known and unreadable_in(identity):
            identity = _with_last_contents(identity, known)
        seen = _labels(known) if known else inherited
        given = flags.redo[identity.name]
        new_labels = [label for label in given if _bare(label) not in map(_bare, seen)]
        if known and given:
            _tell_redo(identity, given, new_labels)
        if labels := sorted({*seen, *new_labels}):
            identity = with_own_id(
                dataclasses.replace(identity, settings=identity.settings | {REDO: json.dumps(labels)})
            )
        if known is None or new_labels:
            settled.producers.append(identity)
            continue
        changed = changes_since(known, identity, stages)
        if changed and flags.seed is None and _may_differ_by_chance(known, stages):
            settled.unconfirmed.add(known.id)
            changed = []
        if flags.rebuild and (changed or known.kept):
            # What was computed under --keep went by the old id, which may be this very one.
            is_mixed = known.id == identity.id
            settled.producers.append(dataclasses.replace(identity, id=digest(identity.id)) if is_mixed else identity)
            continue
        if not flags.keep:
            changes += [f"  {identity.label}, {line}" for line in changed]
        elif changed:
            say(f"--keep: keeping the results of {identity.label}, though new ones may differ: {'; '.join(changed)}.")
        settled.producers.append(dataclasses.replace(identity, id=known.id, kept=known.kept or bool(changed)))
    if changes:
        raise BuildError(
            "it was built by other code or with other settings:\n"
            + "\n".join(changes)
            + "\n`featcache check`, with the arguments of this build, shows whether the values differ. Pass --rebuild "
            "to compute what differs again, --keep if the old results still stand, or another --out."
        )
    if before and not (flags.rebuild or (flags.prune and len(before) < len(old))):
        gone = ", ".join("the features of `compute`" if name is None else repr(name) for name in before)
        flag = "--prune" if len(before) < len(old) else "--rebuild"
        raise BuildError(
            f"it holds {gone}, which this job does not compute. Pass {flag} to drop that, or another --out."
        )
    return settled


def _with_last_contents(identity: Identity, known: Identity) -> Identity:
    """A file that cannot be read now keeps the digest that it had, to be compared when it is back."""
    gone = sorted(unreadable_in(identity) & known.settings.keys())
    settings = identity.settings | {name: known.settings[name] for name in gone}
    return with_own_id(dataclasses.replace(identity, settings=settings))


def _tell_redo(identity: Identity, given: list[str], new: list[str]) -> None:
    if new:
        say(f"--redo {', '.join(new)}: computing {identity.label} again.")
    else:
        say(f"--redo {', '.join(given)} is done or under way for {identity.label}. Only a new label starts it again.")


def _labels(identity: Identity) -> list[str]:
    return list(json.loads(identity.settings.get(REDO, "[]")))


def _bare(label: str) -> str:
    return label.partition("=")[2] or label


def as_release_1(stages: Stages, name: str | None) -> list[Identity]:
    """The identity that release 1 would give a producer on this Python, and on an earlier one if that differs."""
    kinds = [Release1Describer, *([EarlierPythonDescriber] if sys.version_info >= (3, 14) else [])]
    with contextlib.suppress(Exception):  # release 1 could not have built what it cannot describe
        return [release1.identities(stages, kind)[stages.producers.index(name)] for kind in kinds]
    return []


def changes_since(known: Identity, identity: Identity, stages: Stages) -> list[str]:
    """`known` may be release 1's, which spelled code and objects otherwise."""
    changed = differences(known, identity)
    unknown = [name for name in settings_in(stages.job) if isinstance(value_in(stages.job, name), Contents)]
    is_newer = SEED in identity.settings or any(name.partition(".")[0] in unknown for name in known.settings)
    may_be_older = changed and known.code not in (SOURCE, OBJECT) and not is_newer
    formers = as_release_1(stages, identity.name) if may_be_older else []
    if _DIGEST.search(known.code):  # surely that release's, which knew no contents
        formers = [dataclasses.replace(former, defaults=[*former.defaults, *unknown]) for former in formers]
    as_before = [differences(known, former) for former in formers]
    return min(as_before if as_before and _DIGEST.search(known.code) else [changed, *as_before], key=len)


def _may_differ_by_chance(known: Identity, stages: Stages) -> bool:
    """Whether all that differs is what release 1 made of some object's insides, which no two processes may share."""
    former = next(iter(as_release_1(stages, known.name)), None) if _DIGEST.search(known.code) else None
    if former is None or _said(known.code) != _said(former.code) or release1.is_repeatable(stages, known.name):
        return False
    objects = {name for name in settings_in(stages.job) if not is_plain(value_in(stages.job, name))}

    def without_objects(identity: Identity) -> Identity:
        settings = {name: text for name, text in identity.settings.items() if name not in objects}
        return dataclasses.replace(identity, code="", settings=settings)

    return not differences(without_objects(known), without_objects(former))
