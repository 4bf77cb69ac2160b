"""Lists in JSON, JSON Lines and YAML."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from featcache.errors import UsageError
from featcache.inputs import left_out
from featcache.inputs.names import Item

if TYPE_CHECKING:
    from yaml import Event, Node

_COMMENT = re.compile(r"(?m)^[ \t]*(#|//).*")
_GAP = re.compile(r"(?:\s+|\ufeff|(?:#|//).*)*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.([0-9]*[1-9]|0))?")
_DEEPEST = 200  # levels of YAML. libyaml's composer recurses in C, and would crash where Python raises an error.


def read_json(text: str, source: str, *, lines: bool) -> list[Item]:
    """One document or many, with comment lines between them."""
    written = text
    text, comments = _COMMENT.subn("", text)  # no JSON string spans lines, so these are never inside one
    decode, position = json.JSONDecoder(object_pairs_hook=partial(_mapping, source)).raw_decode, 0
    documents: list[Item] = []
    try:
        while (gap := _GAP.match(text, position)) and gap.end() < len(text):
            if documents and not re.search(r"\s", gap[0]) and text[gap.end()] not in "[{":
                raise json.JSONDecodeError("Extra data", text, position)  # 000123 must not read as 0, 0, 0, 123
            document, position = decode(text, gap.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None
    except UsageError:
        raise
    except (RecursionError, ValueError):
        raise UsageError(f"Cannot read {source}: it is nested too deeply, or a number has too many digits.") from None
    whole = len(documents) == 1 and (not lines or isinstance(documents[0], list))
    entries = _unwrap(documents[0], source) if whole else documents
    if comments and (first := _COMMENT.search(written)):
        example = left_out.line_of(source, written.count("\n", 0, first.start()) + 1, first[0])
        left_out.note("comment line", example, count=comments)
    return entries


def _mapping(source: str, pairs: list[tuple[str, Item]]) -> dict[str, Item]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for name, value in pairs:
            if value is not mapping[name] and value != mapping[name]:
                raise UsageError(
                    f"{source} gives {name!r} twice in one mapping, as {value!r:.80} and as {mapping[name]!r:.80}. "
                    "Remove one, or make two rows of them."
                )
    return mapping


def read_yaml(text: str, source: str) -> list[Item]:
    import yaml

    try:
        # The node tree, not the loader's values: YAML would read 000123 as octal, `no` as false and 12:30 as 750.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        data = text.encode("utf-8", "surrogateescape")
        in_scalars = _lines_within_scalars(yaml.parse(data, loader))
        nodes = [node for node in yaml.compose_all(data, loader) if node.value]
        budget = iter(range(10 * len(text) + 100_000))
        documents = [_yaml_value(node, budget, source) for node in nodes]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"{source}{where}: not valid YAML ({getattr(error, 'problem', None) or error}).") from None
    except RecursionError:
        raise UsageError(f"Cannot read {source}: it is nested too deeply, or repeats its aliases too often.") from None
    for number, line in enumerate(text.split("\n") if "#" in text else ()):
        if line.lstrip().startswith("#") and number not in in_scalars:
            left_out.note("comment line", left_out.line_of(source, number + 1, line))
    if len(documents) > 1 and all(isinstance(document, dict) for document in documents):
        return documents
    listed = [entry for document in documents for entry in _unwrap(document, source)]
    entries: list[Item] = [entry for entry in listed if entry is not None]
    if len(entries) < len(listed):
        example = f"entry {listed.index(None) + 1} of {source}"
        left_out.note("null", example, "in a YAML list", len(listed) - len(entries))
    if any(isinstance(entry, str) for entry in entries):  # one token of many may be all digits
        return [json.dumps(entry) if isinstance(entry, (int, float)) else entry for entry in entries]
    return entries


def _lines_within_scalars(events: Iterator[Event]) -> set[int]:
    """The lines, from 0, on which a text goes on, so that a # there is no comment. It also bounds the depth."""
    import yaml

    lines: set[int] = set()
    depth = 0
    for event in events:
        if isinstance(event, yaml.ScalarEvent) and event.start_mark and event.end_mark:
            lines.update(range(event.start_mark.line + 1, event.end_mark.line + bool(event.end_mark.column)))
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST:
            raise RecursionError
    return lines


def _yaml_value(node: Node, budget: Iterator[int], source: str) -> Item:
    """Each node takes one number from `budget`, since nested aliases make a short text a huge value."""
    import yaml

    if next(budget, None) is None:
        raise RecursionError
    if isinstance(node, yaml.ScalarNode):
        return str(node.value) if node.style else _yaml_scalar(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_yaml_value(child, budget, source) for child in node.value]
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{source}, line {key.start_mark.line + 1}: a key is a list or a mapping. Quote it.")
    pairs = _mapping(source, [(key.value, _yaml_value(value, budget, source)) for key, value in node.value])
    merged = pairs.get("<<")
    parents = merged if isinstance(merged, list) else [merged]
    if parents and all(isinstance(parent, dict) for parent in parents):
        del pairs["<<"]
        inherited = {name: value for parent in reversed(parents) for name, value in parent.items()}  # the first wins
        return {**inherited, **pairs}
    return pairs


def _yaml_scalar(text: str) -> Item:
    """An unquoted scalar is a number, a boolean or null only where JSON would write it just so."""
    if text in ("", "~", "null"):
        return None
    if text in ("true", "false", "True", "False"):
        return text.lower() == "true"
    if _NUMBER.fullmatch(text):
        number = float(text) if "." in text else int(text)
        return number if str(number) == text else text
    return text


def _unwrap(document: Item, source: str) -> list[Item]:
    """A list, or the one list in a mapping such as {"files": [...]}."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise UsageError(f"{source} holds one value, not a list. Write it as [a, b], or as a .txt file of lines.")
    lists = [name for name, value in document.items() if isinstance(value, list)]
    if len(lists) == 1:
        for name in document:
            if name != lists[0]:
                left_out.note("value", f"{name!r} in {source}", f"beside the list {lists[0]!r}")
        return list(document[lists[0]])
    found = f"several lists ({', '.join(lists)})" if lists else "a mapping with no list"
    raise UsageError(f"{source} holds {found}. Give a file with one list of inputs, or a .jsonl file of rows.")
