"""Streams the entries of a lhotse manifest: JSON Lines, a JSON list or YAML, gzipped or not."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Generator, Iterator
from typing import IO, Any, Union

import yaml

import featcache as fc
from featcache.inputs import left_out
from featcache.inputs.filesystem import public
from featcache.inputs.text import check_text, open_text

SUFFIXES = tuple(kind + packing for kind in (".jsonl", ".ndjson", ".json", ".yaml", ".yml") for packing in ("", ".gz"))

Unparsed = Union[str, dict[str, Any]]  # an entry's JSON text, or its fields as YAML gave them

_GAP = re.compile(r"[\s,\ufeff]*")
_LONGEST = 64 << 20  # characters of one entry, beyond which a broken file is not searched for the entry's end


def is_manifest(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def entries(path: str) -> Generator[tuple[str, Unparsed], None, None]:
    """Each entry's place in the file, and the entry for `parse`. A line stays text, so passing over it is cheap."""
    with open_text(path) as file:
        if re.search(r"\.ya?ml(\.gz)?$", path.lower()):
            yield from _yaml_entries(file, path)
            return
        first = next((line for line in iter(lambda: _clean(file, 1 << 20), None) if line), "")
        if not first:
            raise fc.Error(f"{path} is empty. Write the manifest again, or leave it out of --inputs.")
        file.seek(0)
        # JSON Lines often hide behind `.json`, and lists behind `.jsonl`, so the first line decides.
        if first.startswith("[") or first == "{":
            yield from _json_entries(file, path)
            return
        for number, line in enumerate(file, 1):
            line = line.strip(" \t\n\ufeff\x1a")
            if line.startswith(("#", "//")):
                left_out.note("comment line", left_out.line_of(public(path), number, line))
            elif line:
                yield f"{path}, line {number}", line


def _clean(file: IO[str], limit: int) -> str | None:
    line = file.readline(limit)
    return line.strip() if line else None


def parse(entry: Unparsed, where: str) -> dict[str, Any]:
    if isinstance(entry, str):
        check_text(entry, where)
        try:
            entry = json.loads(entry.rstrip(","))
        except json.JSONDecodeError as error:
            raise fc.Error(f"{where} is not JSON ({error.msg}: column {error.colno}). Is it cut off?") from None
    if not isinstance(entry, dict) or "id" not in entry:
        raise fc.Error(
            f"{where} has no `id`, so it is no lhotse cut or recording. Give lhotse manifests or sound files."
        )
    return entry


def _json_entries(file: IO[str], path: str) -> Iterator[tuple[str, Unparsed]]:
    """The items of a list, or indented objects one after another, decoded one at a time."""
    decoder, text, at, in_list = json.JSONDecoder(), "", 0, False
    numbers = itertools.count(1)
    while True:
        at = gap.end() if (gap := _GAP.match(text, at)) else at
        if text.startswith("]" if in_list else "[", at):
            in_list, at = not in_list, at + 1
            continue
        try:
            _, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            text, at = text[at:], 0
            if len(text) < _LONGEST and (more := file.read(max(1 << 16, len(text)))):
                text += more
                continue
            if text or in_list:
                raise fc.Error(f"{path}, entry {next(numbers)} is not JSON ({error.msg}). Is it cut off?") from None
            return
        yield f"{path}, entry {next(numbers)}", text[at:end]
        at = end


def _yaml_entries(file: IO[str], path: str) -> Iterator[tuple[str, Unparsed]]:
    try:
        loaded = yaml.load(file.read(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, UnicodeError) as error:
        raise fc.Error(f"{path} is not YAML in UTF-8: {error}") from None
    for number, entry in enumerate(loaded if isinstance(loaded, list) else [loaded], 1):
        yield f"{path}, entry {number}", entry
