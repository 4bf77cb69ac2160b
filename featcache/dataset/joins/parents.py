"""A cache that was built from another's samples remembers which, so that a join can tell when it lags behind."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence

from featcache.dataset.chain import Chain
from featcache.dataset.reader import Reader
from featcache.format import layout


def parents_of(chain: Chain) -> str:
    """For a plan: the features that are read, with their producers, by their manifest's digest."""
    read: dict[str, dict[str, str]] = {}
    for reader in chain.readers:
        footer = reader.source.footer
        read.setdefault(footer.digest, {}).update({name: footer.features[name] for name in reader.features})
    return json.dumps(read, sort_keys=True)


def warn_of_outdated(readers: Sequence[Reader]) -> None:
    present = {reader.source.footer.digest for reader in readers}
    for child in (reader.source for reader in readers if reader.source.footer.parents):
        parents = json.loads(child.footer.parents)
        for features in (features for digest, features in parents.items() if digest not in present):
            for source in (reader.source for reader in readers):
                footer = source.footer
                if source is child or footer.digest in parents or not features.keys() <= footer.features.keys():
                    continue
                # A copy has another digest, but keeps its producers.
                if features.items() <= footer.features.items() and layout.copy_in(source.store):
                    continue
                warnings.warn(
                    f"{child.store.url} was computed from another version of {source.store.url} than the one it is "
                    "joined with, so it may be out of date. Run its build again, which computes only what has changed.",
                    stacklevel=3,
                )
                return
