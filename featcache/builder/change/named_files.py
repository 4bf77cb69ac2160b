"""What a new change token means for an input that names other files. `inputs/named_files.py` makes those tokens."""

from __future__ import annotations

import numpy as np

from featcache.format.layout import RECEIPTS
from featcache.inputs.find import Inputs
from featcache.inputs.named_files import MARK_BITS, OWN_BITS, SIZE_BITS
from featcache.ledger.ledger import Ledger
from featcache.ledger.revisions import NamedChanges
from featcache.ledger.spans import Ints, Mask, mask_of
from featcache.storage import Store

_NEVER = np.iinfo(np.int64).max


def findings_of(inputs: Inputs, ledger: Ledger, store: Store) -> NamedChanges:
    named, entries = inputs.named, ledger.entries
    assert named
    names_files = named.traits != 0
    is_own = entries.change_token == named.own_tokens[entries.place]

    def has(which: Mask) -> Mask:
        found: Mask = names_files & mask_of(entries.place[which], len(names_files))
        return found

    def has_same(bits: int) -> Mask:
        return has(~is_own & ((entries.change_token ^ named.traits[entries.place]) & (MARK_BITS | bits) == 0))

    was_stamped = has_same(0)
    is_gone = names_files & (inputs.change_tokens == named.own_tokens)
    # Without earlier stamps, all that can tell of a change is a file that is newer than the samples.
    adopted = has(is_own) & ~was_stamped & ~is_gone
    if adopted.any():
        adopted &= named.newest <= _first_commits(ledger, store)
    resized = was_stamped & ~is_gone & ~has_same(SIZE_BITS)
    return NamedChanges(unseen=is_gone & has_same(OWN_BITS), adopted=adopted, resized=resized)


def _first_commits(ledger: Ledger, store: Store) -> Ints:
    """For each input, the time of its oldest receipt, in nanoseconds."""
    by_id = {file.name.partition(".")[0].encode(): int(file.modified * 1e9) for file in store.entries(RECEIPTS)}
    times = np.array([by_id.get(name, _NEVER) for name in ledger.receipts.ids.tolist()], np.int64)
    first = np.full(len(ledger.plan), _NEVER)
    np.minimum.at(first, ledger.entries.place, times[ledger.entries.receipt])
    return first
