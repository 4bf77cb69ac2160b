"""Files that lie in tar and zip archives. A recipe with `_reads_archives` is given each of their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import featcache as fc
from featcache.inputs.rows.formats.archives import ArchiveRow

ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")


class Packed(NamedTuple):
    """One member."""

    name: str
    archive: str
    data: bytes

    def __str__(self) -> str:
        return f"{self.name} in {self.archive}"


def samples_in(
    row: ArchiveRow, choices: Sequence[tuple[str, ...]], sample: Callable[[Packed], fc.Sample]
) -> fc.Sample | list[fc.Sample]:
    """A sample for each member with one of the suffixes. Of `choices`, the first that matches any member is used."""
    members = [Packed(row.names[extension], row.archive, data) for extension, data in row.items()]
    for suffixes in choices:
        if samples := [sample(member) for member in members if member.name.lower().endswith(suffixes)]:
            return samples if len(samples) > 1 else samples[0]
    raise fc.Skip(f"the recipe reads no member of the kind {', '.join(row)}")


def text_in(data: bytes, where: object) -> str:
    try:
        return data.decode("utf-8-sig").strip()
    except UnicodeError:
        raise fc.Error(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
