"""What `index` says of a cache whose samples were not all made alike."""

from __future__ import annotations

import numpy as np

from featcache.errors import BuildError
from featcache.format.fingerprint import show_differences
from featcache.format.manifest import Footer
from featcache.format.provenance.reader import read_all_provenance
from featcache.format.schema import NUMERIC, settle
from featcache.ledger.history import history_of
from featcache.ledger.ledger import Ledger
from featcache.ledger.merge.footer import schema_of_whole_shards
from featcache.ledger.report import MAKE_NODES_ALIKE
from featcache.progress import say
from featcache.storage import Store
from featcache.units import show_some

_MIXED = ("mixed", NUMERIC)


def refuse_mixtures(store: Store, ledger: Ledger) -> None:
    """There is no job here to probe with, so this goes by the verdicts that the nodes have left."""
    provenance = read_all_provenance(store)
    for number, producer in enumerate(ledger.plan.producers):
        history = history_of(ledger, number, provenance)
        for one, other, reason in history.conflicts():
            raise BuildError(
                f"{store.url} mixes two kinds of result for {producer.label}: those of {history.whose(one)} and "
                f"of {history.whose(other)} differ in {reason}. {MAKE_NODES_ALIKE}"
            )
        if uncompared := history.uncompared():
            say(
                f"Warning: the runs that built {producer.label} differ ({show_differences(uncompared)}), and none has "
                "compared their samples. To compare them, run `featcache build` once more."
            )


def warn_of_other_listings(ledger: Ledger) -> None:
    """Only for `index`. A build knows its job's context, and has listed every input under it."""
    if ledger.contexts is not None or ledger.plan.selection:
        return
    receipts = ledger.receipts
    settings = [pattern.context.partition(":")[2] for pattern in receipts.pattern_list]  # none without a `samples`
    if len(set(settings) - {""}) < 2:
        return
    closing = ledger.entries.at(ledger.entries.closed > 0)
    names, numbers = np.unique(settings, return_inverse=True)
    own = numbers[receipts.pattern_numbers[closing.receipt]]
    listed = [len(np.unique(closing.place[own == number])) for number in range(len(names))]
    if max(listed) < len(np.unique(closing.place)):
        say(
            "Warning: some inputs were listed with other compare=False settings than the rest. If such a setting "
            "chooses samples, the cache mixes two choices: build again with the same settings on all nodes."
        )


def tell_of_mixed_forms(ledger: Ledger, footer: Footer) -> None:
    """The schema describes whole shards, so a repaired sample's old form goes on deciding that of batches."""
    odd = {path: leaf for path, leaf in settle(footer.schema).items() if len(path) == 1 and leaf.kind in _MIXED}
    whole = schema_of_whole_shards(ledger) if odd else None
    served = odd if whole is None else settle(whole)
    replaced = [path for path in odd if path not in served or served[path].kind != odd[path].kind]
    for path, leaf in odd.items():
        if path not in replaced and leaf.kind == "mixed" and leaf.dtype not in ("", "mixed") and leaf.low == ():
            say(
                f"{path[0]!r} is a number in some samples and not in others, so batches hold it as a list. If some "
                f"are None by mistake, find them: [ds.key(i) for i, s in enumerate(ds) if s[{path[0]!r}] is None], "
                "where ds = fc.open(...)."
            )
    if names := [repr(path[0]) for path in replaced]:
        say(
            f"Warning: {show_some(names)} has values of several types, perhaps only in samples that were since "
            "replaced or dropped. Those still count, so batches hold it as a list or in the widest type. If all now "
            "have one type, name it in the loader's stack= or pad=, or build with --redo and any new word."
        )
