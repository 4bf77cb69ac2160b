"""The rules of docs/format.md for one input at a time, in dicts and sets."""

from collections import defaultdict, namedtuple
from itertools import permutations
from types import SimpleNamespace

from featcache.format.document import unpack_texts
from featcache.format.plan import UNLISTED
from featcache.format.receipt import LISTING, Entry, Outcome

Said = namedtuple("Said", ["receipt", "number", *Entry._fields])


def read(plan, receipts, context=None):
    """What is known of each input, in the plan's order."""
    producers = [producer.id for producer in plan.producers]
    voids = {(shard, of, row) for r in receipts for shard, of, first, end in r.voids for row in range(first, end)}
    said = defaultdict(list)
    for receipt in sorted(receipts, key=lambda receipt: receipt.id):
        for number, name in enumerate(unpack_texts(receipt.names) if set(receipt.producers) & set(producers) else []):
            said[name].append(Said(receipt, number, *receipt.entries[number].tolist()))
    inputs = [revision_of(plan, place, said[name]) for place, name in enumerate(unpack_texts(plan.texts))]
    outdated = {context for one in inputs for context in outdated_by(one)}
    for place, one in enumerate(inputs):
        closers = {entry.receipt.context for entry in one.entries if entry.closed}
        one.wanted, listed = set(range(one.listed)), closers - outdated if context is None else context in closers
        if plan.selection:
            counts, positions, listings = plan.selection
            one.wanted = set(positions[counts[:place].sum() :][: counts[place]].tolist())
            listed = (closers or not one.wanted) and listings[place] != UNLISTED
        one.rows = {producer: rows_of(one, producer, voids) for producer in producers}
        tally(one, producers, bool(listed))
    return inputs


def revision_of(plan, place, said):
    one = SimpleNamespace(said=said, revision=-1, origin=0, entries=[], listed=0, listing=0, stale=False)
    if not said:
        return one
    winner = max(said, key=lambda entry: (entry.revision, bool(entry.listed or entry.closed)))
    one.revision, one.origin = winner.revision, winner.origin
    entries = [entry for entry in said if (entry.revision, entry.origin) == (one.revision, one.origin)]
    furthest = max(entries, key=lambda entry: (entry.listed, entry.closed))
    one.stale = (
        any(a.listing != b.listing for a, b in permutations(entries, 2) if a.listed == b.listed)
        or any(a.closed and a.listed < b.listed for a, b in permutations(entries, 2))
        or plan.sizes[place] not in {entry.size for entry in entries}
        or bool(
            plan.selection and furthest.closed and plan.selection.listings[place] not in (UNLISTED, furthest.listing)
        )
    )
    if not one.stale:
        one.entries, one.listed, one.listing = entries, furthest.listed, furthest.listing
    return one


def outdated_by(one):
    """The contexts that listed this very input otherwise than it is listed now."""
    closers = [entry for entry in one.entries if entry.closed]
    others = [
        e
        for e in one.said
        if closers and e.closed and e.change_token == closers[-1].change_token and e.listing != one.listing
    ]
    return {entry.receipt.context for entry in others} - {entry.receipt.context for entry in closers}


def rows_of(one, producer, voids):
    """For each position, every (shard, row) that holds it."""
    found = defaultdict(set)
    for entry in one.entries:
        receipt = entry.receipt
        samples = [(of, first + k) for of, first, count in receipt.spans.tolist() for k in range(count)]
        stored = producer in [written.array.producer for written in receipt.arrays]
        for row, (of, position) in enumerate(samples):
            if stored and of == entry.number and (receipt.id, producer, row) not in voids:
                found[position].add((receipt.id, row))
    return dict(found)


def tally(one, producers, is_listed):
    skipped, failed = set(), defaultdict(set)
    for entry in one.entries:
        receipt = entry.receipt
        for number, outcome in enumerate(map(Outcome._make, receipt.outcomes.tolist())):
            if outcome.entry == entry.number and (
                outcome.producer < 0 or receipt.producers[outcome.producer] in producers
            ):
                key = None if outcome.position == LISTING else f"key {receipt.id} {number}"
                if outcome.failed:
                    failed[outcome.position].add((key, receipt.causes[outcome.cause][0]))
                else:
                    skipped.add(outcome.position)
    missing = {at for at in one.wanted - skipped if not all(at in rows for rows in one.rows.values())}
    ended = is_listed and missing <= failed.keys()
    broken = LISTING in failed and not ended
    one.done, one.tried = is_listed and not missing, ended or broken
    one.built = set() if broken else one.wanted - missing - skipped
    one.skipped = set() if broken else one.wanted & skipped
    one.failures = [failed[LISTING]] if broken else [failed[at] for at in sorted(missing & failed.keys())]


def revise(inputs, tokens, owners, rank, *, keep, rebuild):
    """The revision that a node opens for each input whose stamp is new to it. None where it must refuse."""
    places = range(len(inputs))
    known = [{entry.change_token for entry in one.entries} for one in inputs]
    changed = {at for at in places if inputs[at].revision >= 0 and tokens[at] not in known[at]}
    files = {at for at in places if inputs[at].revision >= 0 and tokens[at] >> 32}
    retimed = {at for at in files if known[at] and tokens[at] >> 32 not in {token >> 32 for token in known[at]}}
    share = {at for at in places if owners[at] == rank}
    copied = 2 * len(retimed) > len(files) and 2 * len(retimed & share) > len(files & share)
    if copied and len(retimed) > 1 and not (keep or rebuild):
        return None
    seen_alike = {owners[at] for at in places if inputs[at].revision >= 0 and at not in changed}
    opened = {at: inputs[at].revision + 1 for at in changed if at in share or owners[at] in seen_alike}
    return opened | {at: inputs[at].revision for at in retimed if copied and keep}
