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

from featcache.errors import UsageError
from featcache.inputs import left_out
from featcache.inputs.content import GZIP, read_content
from featcache.inputs.filesystem import public
from featcache.inputs.lists.csv_file import HEAD, is_table, read_table
from featcache.inputs.lists.csv_rows import LINE_END, lines_of
from featcache.inputs.lists.json_yaml import read_json, read_yaml
from featcache.inputs.names import Item
from featcache.inputs.paths_or_items import names_a_file
from featcache.inputs.text import UTF_8, encoding_of
from featcache.storage import is_remote, open_store

_BINARY = {b"PK\x03\x04": "a spreadsheet or a zip file", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"PAR1": "Parquet"}
_BLANK = " \t\n\xa0\u200b\u3000\ufeff\x1a\x0c"
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_REMARK = re.compile(r"(?<=\S)\s+#(\s.*)?$")
_NOT_YAML = re.compile(r"^(?![\s#]|- |---|[\w-]+:(\s*$| \d)|$)", re.M)  # a line that no YAML list has
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_list(location: str, source: str, storage_options: Mapping[str, object] | None) -> list[Item]:
    """The entries of the file at `location`, or of standard input for `-`. Messages call it `source`."""
    text = _decode(_read(location, source, storage_options), source)
    suffix = os.path.splitext(public(location).lower().removesuffix(".gz"))[1]
    if text.endswith("\0"):  # from find -print0
        entries: list[Item] = [entry for entry in text.split("\0") if entry.strip()]
    elif "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{source}, line {line}: a NUL character is in the text. Remove it.")
    else:
        entries = _parse(text, suffix, source)
    # A file's name may be any bytes. Other text in an unknown encoding would reach the job garbled.
    if (bad := _UNDECODED.search(text)) and not all(_may_stay(entry) for entry in entries):
        line = text.count("\n", 0, bad.start()) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8 or UTF-16 text. Save the list as UTF-8.")
    return entries


def _may_stay(entry: Item) -> bool:
    if isinstance(entry, str):
        return not _UNDECODED.search(entry) or names_a_file(entry) or os.path.lexists(entry)
    return not _UNDECODED.search(json.dumps(entry, ensure_ascii=False))


def _read(location: str, source: str, storage_options: Mapping[str, object] | None) -> bytes:
    try:
        if location == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("`-` reads the list of inputs from standard input, but nothing is piped in.")
            data = sys.stdin.buffer.read() if hasattr(sys.stdin, "buffer") else sys.stdin.read().encode()
        elif is_remote(location):
            data = read_content(open_store(location, storage_options))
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
            raise UsageError(
                f"{source} is {kind}, not a list. Save it as CSV, JSON Lines or text. For the rows of Parquet or "
                "the members of a zip file, give it as --rows (fc.rows in Python)."
            )
    encoding = encoding_of(data, may_hold_nul=True)
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == UTF_8 else "strict")
    except UnicodeError:
        raise UsageError(
            f"{source} starts as {encoding} text, but is cut off or mixes encodings. Save it as UTF-8."
        ) from None
    if re.search("[\x01-\x08]|\0\0", text[:4096]):
        raise UsageError(f"{source} is a binary file, not a list. If it is an input itself, give it without the @.")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _parse(text: str, suffix: str, source: str) -> list[Item]:
    # A list may be pasted from Markdown.
    if (fence := re.match(r"\s*```\w*(?=[\r\n])", text)) and text.rstrip().endswith(("\n```", "\r```")):
        text = text.rstrip()[fence.end() : -3]
    # A table's cells keep their line ends. Everything else is read with plain ones.
    plain = LINE_END.sub("\n", text) if "\r" in text else text
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(plain, source, lines=suffix != ".json")
    if suffix in (".yaml", ".yml"):
        return read_yaml(plain, source)
    head = list(islice((line for line in _stripped_lines(plain) if line and line[0] != "#"), HEAD))
    if suffix in _DELIMITERS or is_table(head):
        rows = read_table(text, source, _DELIMITERS.get(suffix))
        if rows is not None:
            return list(rows)
    elif head and head[0][0] in "[{":
        try:
            return read_json(plain, source, lines=False)
        except UsageError:
            if re.match(r'[\[{]\s*("|\{|$)', head[0]):  # else it is text, such as `[music] hello`
                raise
    elif head and suffix != ".txt" and re.match(r"---$|- |[\w-]+:$", head[0]) and not _NOT_YAML.search(plain):
        return read_yaml(plain, source)
    return list(_text(plain, source))


def _stripped_lines(text: str) -> Iterator[str]:
    return (line.strip(_BLANK) for line in lines_of(text))


def _text(text: str, source: str) -> list[str]:
    lines = []
    for number, line in enumerate(_stripped_lines(text), 1):
        if line.startswith("#"):
            left_out.note("comment line", left_out.line_of(source, number, line))
        elif line:
            lines.append(line)
    # A remark after a token is a comment. In lines of prose, a # is part of the line.
    if any(" #" in line or "\t#" in line for line in lines):
        bare = [_REMARK.sub("", line) for line in lines]
        if all(" " not in line or line[0] in _QUOTES for line in bare):
            for line, kept in zip(lines, bare):
                if line != kept:
                    left_out.note("comment", f"{line[:80]!r} in {source}", "after an entry")
            lines = bare
    return [_unquote(line) if line[0] in _QUOTES else line for line in lines]


def _unquote(line: str) -> str:
    close = _QUOTES[line[0]]
    return line[1:-1] if len(line) > 2 and line[-1] == close and close not in line[1:-1] else line
