"""Files that an input names in its content, as a part of a manifest names sounds. A change to one changes the input.

Unlike companions, they differ between the parts of one file, they may be gone once the cache is built, and the first
release did not stamp them. So the change token of such an input has fields, from the highest bits:

    32 bits  a digest of the input's own token and of the files' stamps
    12 bits  `_MARK`, which tells it from an input's own token
     8 bits  a digest of the input's own token
    12 bits  a digest of the files' sizes

Receipts hold these tokens, so they must stay as they are.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from featcache.errors import Error
from featcache.format.document import digest
from featcache.inputs.download import options_in_force
from featcache.inputs.filesystem import FileTree, Stamp, absolute
from featcache.inputs.find import Inputs, NamedFiles
from featcache.inputs.rows.files import FileBlock
from featcache.storage import is_remote

MARK_BITS, OWN_BITS, SIZE_BITS = 0xFFF00000, 0x000FF000, 0x00000FFF
_MARK = 0xA5D00000
_SERVER = re.compile(r"[^/]*://[^/]*")
_LOCAL = ""  # in place of a server


def with_named_files(inputs: Inputs, files_named_by: Callable[[object], list[str]]) -> Inputs:
    """`files_named_by` gives the paths at which an input's or a row's files may lie."""
    tokens = inputs.change_tokens.copy()
    traits = np.zeros(len(tokens), np.int64)
    newest = np.zeros(len(tokens), np.int64)
    stamper = _Stamper()
    for place, value in enumerate(inputs.values):
        paths = [path for item in _items_in(value) for path in files_named_by(item)]
        if not paths:
            continue
        stamps, newest[place] = stamper.stamps(list(dict.fromkeys(paths)))
        own = tokens.item(place)
        # Of rows, the token follows the content and not the time, so another one is never a copy's.
        sizes = [own if isinstance(value, FileBlock) else 0, *(stamp.size for stamp in stamps)]
        traits[place] = _MARK | (_number(own) & OWN_BITS) | (_number(sizes) & SIZE_BITS)
        if stamps:
            tokens[place] = (_number([own, *map(list, stamps)]) << 32) | traits.item(place)
    if not traits.any():
        return inputs
    return replace(inputs, change_tokens=tokens, named=NamedFiles(inputs.change_tokens, traits, newest))


def _number(value: object) -> int:
    """A digest, as a signed number of 32 bits."""
    return int(digest(value)[:8], 16) - (1 << 31)


def _items_in(value: object) -> Iterator[object]:
    if not isinstance(value, FileBlock):
        yield value
    elif not value.is_in_archive:
        yield from (row for _, _, row in value.rows(None))


class _Stamper:
    def __init__(self) -> None:
        self._trees = {_LOCAL: FileTree(None, None)}
        self._failed: set[str] = set()  # servers, which are not waited for again

    def stamps(self, paths: list[str]) -> tuple[list[Stamp], int]:
        """Of those that exist, and the latest time of the local ones. There are none if some cannot be asked for."""
        by_server = defaultdict(list)
        for path in paths:
            match = _SERVER.match(path) if is_remote(path) else None
            by_server[match[0] if match else _LOCAL].append(path if path.startswith("/") else absolute(path))
        if self._failed & by_server.keys():
            return [], 0
        found: dict[str, list[Stamp]] = {}
        for server, some in by_server.items():
            if server not in self._trees:
                self._trees[server] = FileTree(None, options_in_force(some[0]), fetches=False)
            try:
                self._trees[server].prefetch(some)
                found[server] = [stamp for stamp in self._trees[server].stamps(some) if stamp and stamp.size]
            except (Error, OSError):  # a sample that needs the file fails, and says why
                self._failed |= {server} - {_LOCAL}
                return [], 0
        newest = max((stamp.change_token for stamp in found.get(_LOCAL, ())), default=0)
        # Two of the paths may lead to one file.
        return list(dict.fromkeys(stamp for some in found.values() for stamp in some)), newest
