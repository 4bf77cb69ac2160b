"""The attributes of an object that defines a feature, such as a nuPlan builder, as that feature's settings."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from featcache.job.describe.describer import Describer
from featcache.job.describe.libraries import KNOWN, PRINTED
from featcache.job.describe.objects import attributes_of, is_code, member_name, package_of, wrapped_by
from featcache.job.fingerprint.syntax import Key, Step
from featcache.job.fingerprint.values import is_number, joined_name, parts_of, plain, salted
from featcache.job.generators import is_generator
from featcache.storage.secrets import is_credential, may_be_credential

HAS_PARTS = "has parts"  # the text of a value whose parts follow, each under its own name
_NESTING = 4  # levels that are spelled part by part
_WORD = re.compile(r"[A-Za-z_]{0,32}")
_FEW = 16  # items of a list that is written out


def attributes_spelled(version: object) -> dict[str, str]:
    """Each under a name such as `Builder.radius`. Numbers and words are written out, and all else is a digest."""
    describer = Describer()
    if _parts(version) is not None:
        describer.leave_out(version)
    return {
        name: HAS_PARTS if has_parts else _written(name, value) or salted(name, describer.text(value))
        for name, value, has_parts in walk_attributes(version)
    }


def walk_attributes(version: object) -> Iterator[tuple[str, object, bool]]:
    """The name and value of the object and of each part of it, and whether that one's own parts follow."""

    def walk(name: str, value: object, owners: list[object]) -> Iterator[tuple[str, object, bool]]:
        if (owners and is_credential(name, value)) or any(value is owner for owner in owners):
            return
        depth = sum(not _is_module(owner) for owner in owners)
        parts = _parts(value) if depth < _NESTING else None
        yield name, value, parts is not None
        for step, part in (parts or {}).items():
            # A builder's own mode follows that of the model which it sits in.
            if owners or step != "training" or not _is_module(value):
                yield from walk(joined_name(name, step), plain(part), [*owners, value])

    return walk(type(version).__name__, version, [])


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _parts(value: Any) -> dict[Step, object] | None:
    if _is_module(value):  # less the hooks and tables that every module has, which differ between torch's versions
        common = vars(sys.modules["torch"].nn.Module()).keys() - {"training"}
        own: dict[Step, object] = {name: part for name, part in attributes_of(value).items() if name not in common}
        return {**own, **value._parameters, **value._buffers, **value._modules}
    if isinstance(value, Mapping):  # a dict and Hydra's are the same to a builder
        items = parts_of(value, is_own=False)
        return items and {step if isinstance(step, Key) else Key(step): part for step, part in items.items()}
    return None if is_code(value) or _is_known_whole(value) else parts_of(value, is_own=hasattr(value, "__dict__"))


def _is_known_whole(value: object) -> bool:
    """Whether something other than its attributes stands for it."""
    is_tokenizer = "backend_tokenizer" in dir(type(value))
    return (
        package_of(value) in {*KNOWN, *PRINTED} or is_tokenizer or is_generator(value) or wrapped_by(value) is not None
    )


def _written(name: str, value: object) -> str | None:
    """None for what is long, or might be a secret."""
    if is_number(value):
        return ascii(value)
    if may_be_credential(name):
        return None
    if isinstance(value, enum.Enum):
        return member_name(value)
    if isinstance(value, str):
        return ascii(value) if _WORD.fullmatch(value) and not is_credential(name, value) else None
    if isinstance(value, Sequence) and not isinstance(value, bytes) and len(value) <= _FEW:
        items = [None if isinstance(item, (list, tuple)) else _written(name, plain(item)) for item in value]
        return f"[{', '.join(filter(None, items))}]" if all(items) else None
    return None
