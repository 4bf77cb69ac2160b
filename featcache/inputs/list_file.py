"""List files as people save them: text, JSON, JSON Lines, YAML, or a table."""

from __future__ import annotations

import gzip
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from featcache.errors import UsageError
from featcache.inputs.csv_file import HEAD, is_table, lines_of, read_table
from featcache.inputs.filesystem import public
from featcache.inputs.names import Item
from featcache.inputs.paths_or_items import names_a_file
from featcache.inputs.text import GZIP, UTF_8, encoding_of
from featcache.storage import is_remote, open_store

if TYPE_CHECKING:
    from yaml import Node

_BINARY = {b"PK\x03\x04": "a spreadsheet or a zip file", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"PAR1": "Parquet"}
_BLANK = " \t\n\xa0\u200b\u3000\ufeff\x1a\x0c"
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_GAP = re.compile(r"(?:\s+|\ufeff|(?:#|//).*)*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.([0-9]*[1-9]|0))?")
_NOT_YAML = re.compile(r"^(?![\s#]|- |---|[\w-]+:(\s*$| \d)|$)", re.M)  # a line that no YAML list has
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_list(location: str, source: str, storage_options: Mapping[str, Any] | None) -> list[Item]:
    """The entries of the file at `location`, or of standard input for `-`. Messages call it `source`."""
    text = _decode(_read(location, source, storage_options), source)
    suffix = os.path.splitext(public(location).lower().removesuffix(".gz"))[1]
    if text.endswith("\0"):  # from find -print0
        entries: list[Item] = [entry for entry in text.split("\0") if entry.strip()]
    elif "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{source}, line {line}: a NUL character stands in the text. Remove it.")
    else:
        entries = _parse(text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n"), suffix, source)
    # A file's name may be any bytes. Other text in an unknown encoding would reach the job garbled.
    if (bad := _UNDECODED.search(text)) and not all(_may_stay(entry) for entry in entries):
        line = text.count("\n", 0, bad.start()) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8 or UTF-16 text. Save the list as UTF-8.")
    return entries


def _may_stay(entry: Item) -> bool:
    if isinstance(entry, str):
        return not _UNDECODED.search(entry) or names_a_file(entry) or os.path.lexists(entry)
    return not _UNDECODED.search(json.dumps(entry, ensure_ascii=False))


def _read(location: str, source: str, storage_options: Mapping[str, Any] | None) -> bytes:
    try:
        if location == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("`-` reads the list of inputs from standard input, but nothing is piped in.")
            data = sys.stdin.buffer.read() if hasattr(sys.stdin, "buffer") else sys.stdin.read().encode()
        elif is_remote(location):
            data = open_store(location, storage_options).read("")
        else:
            with open(location, "rb") as file:  # it may be a pipe, as in @<(find ...)
                data = file.read()
        return gzip.decompress(data) if data.startswith(GZIP) else data
    except FileNotFoundError:
        raise UsageError(f"The list file {source} does not exist (looked for {public(location)}).") from None
    except IsADirectoryError:
        raise UsageError(f"{source} is a folder, not a list file. Give it without the @.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read the list file {source}: {error}.") from None


def _decode(data: bytes, source: str) -> str:
    for magic, kind in _BINARY.items():
        if data.startswith(magic) and b"\0" in data[:512]:
            raise UsageError(f"{source} is {kind}, not a list. Save it as CSV, JSON Lines or text.")
    encoding = encoding_of(data, may_hold_nul=True)
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == UTF_8 else "strict")
    except UnicodeError:
        raise UsageError(f"{source} starts as {encoding} text but is cut off or mixed. Save it as UTF-8.") from None
    if re.search("[\x01-\x08]|\0\0", text[:4096]):
        raise UsageError(f"{source} is a binary file, not a list. If it is an input itself, give it without the @.")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _parse(text: str, suffix: str, source: str) -> list[Item]:
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.S):  # pasted from Markdown
        text = fenced[1]
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(text, source, lines=suffix != ".json")
    if suffix in (".yaml", ".yml"):
        return _yaml(text, source)
    rest = (line for line in (line.strip(_BLANK) for line in lines_of(text)) if line and line[0] != "#")
    lines = list(islice(rest, HEAD))
    if not lines:
        return []
    if suffix in (".csv", ".tsv") or is_table(lines):
        rows = read_table(text, source, tabs=suffix == ".tsv")
        if rows is not None:
            return list(rows)
    elif lines[0][0] in "[{":
        try:
            return _json(text, source, lines=False)
        except UsageError:
            if re.match(r'[\[{]\s*("|\{|$)', lines[0]):  # else it is text, such as `[music] hello`
                raise
    elif suffix != ".txt" and re.match(r"---$|- |[\w-]+:$", lines[0]) and not _NOT_YAML.search(text):
        return _yaml(text, source)
    return list(_text([*lines, *rest]))


def _text(lines: list[str]) -> list[str]:
    # A remark after a token is a comment. In lines of prose, a # is part of the line.
    if any(" #" in line or "\t#" in line for line in lines):
        bare = [re.sub(r"\s+#(\s.*)?$", "", line) for line in lines]
        if all(" " not in line or line[0] in _QUOTES for line in bare):
            lines = bare
    return [_unquote(line) if line[0] in _QUOTES else line for line in lines]


def _unquote(line: str) -> str:
    close = _QUOTES[line[0]]
    return line[1:-1] if len(line) > 2 and line[-1] == close and close not in line[1:-1] else line


def _json(text: str, source: str, *, lines: bool) -> list[Item]:
    """One document or many, with comment lines between them."""
    text = re.sub(r"(?m)^[ \t]*(#|//).*", "", text)  # no JSON string spans lines, so these are never inside one
    decode, position = json.JSONDecoder().raw_decode, 0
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
    except (RecursionError, ValueError):
        raise UsageError(f"{source} is nested too deeply, or holds a number too long, to be a list.") from None
    whole = len(documents) == 1 and (not lines or isinstance(documents[0], list))
    return _unwrap(documents[0], source) if whole else documents


def _yaml(text: str, source: str) -> list[Item]:
    import yaml

    try:
        # The node tree, not the loader's values: YAML would read 000123 as octal, `no` as false and 12:30 as 750.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        nodes = [node for node in yaml.compose_all(text.encode("utf-8", "surrogateescape"), loader) if node.value]
        budget = iter(range(10 * len(text) + 100_000))
        documents = [_yaml_value(node, budget) for node in nodes]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"{source}{where}: not valid YAML ({getattr(error, 'problem', None) or error}).") from None
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply, or repeats its aliases too often, to be a list.") from None
    if len(documents) > 1 and all(isinstance(document, dict) for document in documents):
        return documents
    entries: list[Item] = [entry for document in documents for entry in _unwrap(document, source) if entry is not None]
    if any(isinstance(entry, str) for entry in entries):  # one token of many may be all digits
        return [json.dumps(entry) if isinstance(entry, (int, float)) else entry for entry in entries]
    return entries


def _yaml_value(node: Node, budget: Iterator[int]) -> Item:
    """Each node takes one number from `budget`, since nested aliases make a short text a huge value."""
    import yaml

    if next(budget, None) is None:
        raise RecursionError
    if isinstance(node, yaml.ScalarNode):
        return str(node.value) if node.style else _yaml_scalar(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_yaml_value(child, budget) for child in node.value]
    pairs = {str(key.value): _yaml_value(value, budget) for key, value in node.value}
    merged = pairs.get("<<")
    if isinstance(merged, dict):
        del pairs["<<"]
        return {**merged, **pairs}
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
        return list(document[lists[0]])
    found = f"several lists ({', '.join(lists)})" if lists else "a mapping with no list"
    raise UsageError(f"{source} holds {found}. Give a file with one list of inputs, or a .jsonl file of rows.")
