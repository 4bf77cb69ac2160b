"""Which receipts exist, and their first documents: from memory, from the summary, or else from their files."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from featcache.format.layout import RUN
from featcache.format.receipt import each_receipt, list_receipts
from featcache.ledger.receipts.summary import WORTH_A_SUMMARY, read_summary
from featcache.ledger.receipts.table import Ids, Receipts, as_ids
from featcache.ledger.spans import among
from featcache.storage import Store

_PAGE = 1000  # names that an object store lists in one request


class ReceiptReader:
    """Of the receipts that existed when it was made."""

    def __init__(self, store: Store, known: Receipts, *, tries_summary: bool = True) -> None:
        self._store = store
        self._summary = None if tries_summary else Receipts.of([])
        self.ids = as_ids(list_receipts(store))
        self.receipts = known.where(among(known.ids, self.ids))  # those that were read so far

    def read(self, ids: Ids) -> Receipts:
        """All that were read so far, with these."""
        unread = ids[~self.receipts.places_of(ids)[1]]
        if self._summary is None and len(unread) >= WORTH_A_SUMMARY:
            self._summary = read_summary(self._store)
        if self._summary:
            places, is_there = self._summary.places_of(unread)
            is_wanted = np.zeros(len(self._summary), bool)
            is_wanted[places] = True
            self.receipts = self.receipts.plus(self._summary.where(is_wanted))
            unread = unread[~is_there]
        self.receipts = self.receipts.plus(each_receipt(self._store, [name.decode() for name in unread.tolist()]))
        return self.receipts


def with_new_receipts(store: Store, known: Receipts, runs: Collection[str]) -> Receipts:
    """The known ones, and those that some runs have written since."""
    if not store.is_local and len(runs) <= 1 + len(known) // _PAGE:
        names = [name for run in runs for name in list_receipts(store, run)]
    else:
        wanted = set(runs)
        names = [name for name in list_receipts(store) if name[:RUN] in wanted]
    is_known = known.places_of(as_ids(names))[1]
    return known.plus(each_receipt(store, [name for name, skip in zip(names, is_known.tolist()) if not skip]))
