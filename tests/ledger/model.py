"""The rules of docs/format.md for one input at a time, in dicts and sets."""

from collections import defaultdict, namedtuple
from itertools import permutations
from types import SimpleNamespace

from featcache.format.document import unpack_texts
from featcache.format.plan import UNLISTED
from featcache.format.receipt import LISTING, UNKNOWN, Entry, Outcome
from tests.ledger.histories import TIMELESS

Said = namedtuple("Said", ["id", "number", "receipt", *Entry._fields])


def read(plan, receipts, context=None, served=()):
    """What is known of each input, in the plan's order. `served` has the manifest's (shard, producer, row)."""
    producers = [producer.id for producer in plan.producers]
    voids = {(shard, of, row) for r in receipts for shard, of, first, end in r.voids for row in range(first, end)}
    said = defaultdict(list)
    for receipt in sorted(receipts, key=lambda receipt: receipt.id):
        for number, name in enumerate(unpack_texts(receipt.names) if set(receipt.producers) & set(producers) else []):
            said[name].append(Said(receipt.id, number, receipt, *receipt.entries[number].tolist()))
    inputs = []
    for place, name in enumerate(unpack_texts(plan.texts)):
        highest = max((entry.revision for entry in said[name]), default=-1)
        origins = {entry.origin for entry in said[name] if entry.revision == highest} or {0}
        rivals = [attempt(plan, place, said[name], highest, origin) for origin in origins]
        for one in rivals:
            account(one, plan, place, voids, served, bool(closers_of(one)))
        inputs.append(max(rivals, key=merits))
    outdated = {context for one in inputs for context in outdated_by(one)}
    for place, one in enumerate(inputs):
        closers = {entry.receipt.context for entry in closers_of(one)}
        account(one, plan, place, voids, served, closers - outdated if context is None else context in closers)
    return inputs


def merits(one):
    """Of the origins of one revision, the greatest counts."""
    worked = [entry for entry in one.own if entry.listed or entry.closed]
    first = min((one.said.index(entry) for entry in worked or one.own), default=0)
    failures = len(one.failures) if one.ended else 0
    is_empty = one.done and not one.built
    return one.done, one.ended, -failures, one.tried, any(one.kept.values()), is_empty, bool(worked), -first


def account(one, plan, place, voids, served, listed):
    producers = [producer.id for producer in plan.producers]
    one.wanted = set(range(one.listed))
    if plan.selection:
        counts, positions, listings = plan.selection
        one.wanted = set(positions[counts[:place].sum() :][: counts[place]].tolist())
        is_closed = any(entry.closed for entry in one.entries)
        one.is_misread = is_closed and listings[place] not in (UNLISTED, one.listing)
        listed = ((is_closed and not one.is_misread) or not counts[place]) and listings[place] != UNLISTED
    one.rows = {producer: rows_of(one, producer, voids) for producer in producers}
    one.kept = {producer: keep_served(one.rows[producer], producer, served) for producer in producers}
    one.tags = rows_of(one, None, voids) if one.retags else one.rows[producers[0]]
    if one.retags:
        keep_served(one.tags, None, served)
    tally(one, producers, bool(listed))


def keep_served(rows, producer, served):
    """Where the manifest serves some row of a sample, no other will do. Returns those samples' positions."""
    kept = {at: {(shard, row) for shard, row in own if (shard, producer, row) in served} for at, own in rows.items()}
    rows.update({at: own for at, own in kept.items() if own})
    return {at for at, own in kept.items() if own}


def attempt(plan, place, said, revision, origin):
    one = SimpleNamespace(said=said, revision=revision, origin=origin, entries=[], listed=0, listing=0, stale=False)
    one.retags, one.is_misread = 0, False
    one.own = entries = [entry for entry in said if (entry.revision, entry.origin) == (revision, origin)]
    if not said:
        return one
    furthest = max(reversed(entries), key=lambda entry: (entry.listed, entry.closed, entry.retags, entry.pairing))
    retags = max(entry.retags for entry in entries)
    level = [(a, b) for a, b in permutations(entries, 2) if a.listed == b.listed]
    one.stale = (
        any(a.listing != b.listing for a, b in level if a.retags == b.retags == retags)
        or any(UNKNOWN != a.pairing != b.pairing != UNKNOWN for a, b in level)
        or any(a.closed and a.listed < b.listed for a, b in permutations(entries, 2))
        or plan.sizes[place] not in {entry.size for entry in entries}
    )
    if not one.stale:
        one.entries, one.listed, one.retags = entries, furthest.listed, retags
        one.listing = furthest.listing if furthest.retags == retags else UNKNOWN
    return one


def closers_of(one):
    return [entry for entry in one.entries if entry.closed and entry.retags == one.retags]


def outdated_by(one):
    """The contexts that listed this very input otherwise than it is listed now."""
    closers = closers_of(one)
    others = [
        e
        for e in one.said
        if closers and e.closed and e.change_token == closers[-1].change_token and e.listing != one.listing
    ]
    return {entry.receipt.context for entry in others} - {entry.receipt.context for entry in closers}


def rows_of(one, producer, voids):
    """For each position, every (shard, row) that holds it. Without a producer, that holds its latest tags alone."""
    found = defaultdict(set)
    for entry in one.entries:
        receipt = entry.receipt
        samples = [(of, first + k) for of, first, count in receipt.spans.tolist() for k in range(count)]
        stored = producer in [written.array.producer for written in receipt.arrays]
        stored = stored if producer else not receipt.arrays and entry.retags == one.retags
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
    skipped -= set.intersection(*one.kept.values())
    missing = {at for at in one.wanted - skipped if not all(at in rows for rows in [*one.rows.values(), one.tags])}
    missing = set(one.wanted) if one.is_misread else missing
    ended = is_listed and missing <= failed.keys()
    broken = LISTING in failed and not ended
    one.ended = ended
    one.done, one.tried = is_listed and not missing, ended or broken
    one.built = set() if broken else one.wanted - missing - skipped
    one.skipped = set() if broken else one.wanted & skipped
    one.failures = [failed[LISTING]] if broken else [failed[at] for at in sorted(missing & failed.keys())]


def revise(inputs, tokens, owners, rank, *, keep, rebuild):
    """The revision that a node opens for each input whose stamp is new to it. None where it must refuse."""
    places = range(len(inputs))
    known = [{entry.change_token for entry in one.entries} for one in inputs]
    changed = {at for at in places if inputs[at].revision >= 0 and tokens[at] not in known[at]}
    timeless = {at for at in changed if {token >> 32 for token in known[at]} == {TIMELESS >> 32}}
    files = {at for at in places if inputs[at].revision >= 0 and tokens[at] >> 32} - timeless
    retimed = {at for at in files if known[at] and tokens[at] >> 32 not in {token >> 32 for token in known[at]}}
    share = {at for at in places if owners[at] == rank}
    copied = 2 * len(retimed) > len(files) and 2 * len(retimed & share) > len(files & share)
    if copied and len(retimed) > 1 and not (keep or rebuild):
        return None
    seen_alike = {owners[at] for at in places if inputs[at].revision >= 0 and at not in changed}
    worked = [(at, entry) for at in places for entry in inputs[at].entries if entry.listed or entry.closed]
    runs_alike = {entry.receipt.id for at, entry in worked if entry.change_token == tokens[at]}
    built_alike = {at for at, entry in worked if entry.receipt.id in runs_alike}
    opened = {at: inputs[at].revision + 1 for at in changed if at in share | built_alike or owners[at] in seen_alike}
    return opened | {at: inputs[at].revision for at in timeless | (retimed if copied and keep else set())}
