"""Which stored samples a probe computes again, and what they are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Optional

import numpy as np

from featcache.builder.change.compare import Samples
from featcache.builder.stored import Stored, row_at
from featcache.format.document import digest, utf8
from featcache.format.tags import READS, VARIES
from featcache.job.blocks import Tags
from featcache.ledger.ledger import Ledger
from featcache.ledger.spans import Ints, Spans

SKIPPED = "whether it is skipped"
KEYS = "which samples it gives"
TAGS = "its tags"
WHOLE = ""  # in place of a key: what is known of an input, or of a sample that may have no key
_OF_A_GENERATOR = 8  # samples that are compared
_SEARCHED = 8  # shards, for the largest sample


class Stock(NamedTuple):
    """What some receipts hold for one producer."""

    producer: int
    receipts: Sequence[int]


class Trial(NamedTuple):
    """One call of the job."""

    place: int
    position: Optional[int]  # None where the job lists and computes in one, so that a call is a whole input


class Expected(NamedTuple):
    key: Optional[str]  # of a trial that is one sample, unless it was skipped
    samples: Samples


def _spread(total: int, count: int) -> Ints:
    """Up to `count` places out of `total`, evenly spaced. An added or removed input shows at the ends."""
    return np.unique(np.linspace(total - 1, 0, min(count, total)).round().astype(np.int64))


def _with(chosen: Ints, *wanted: Ints) -> Ints:
    """Each that is wanted takes the place of another, though not of the first or the last."""
    own = dict.fromkeys(np.concatenate([chosen[:1], chosen[-1:], *wanted, chosen]).tolist())
    return np.array(sorted(list(own)[: len(chosen)]), np.int64)


def _standing_out(places: Ints, sizes: Ints, factor: float) -> Ints:
    """The place with the largest size, if that exceeds the usual one by this factor."""
    return places[[sizes.argmax()]] if len(places) and sizes.max() > factor * np.median(sizes) else places[:0]


def _spread_over(spans: Spans, count: int) -> Ints:
    return spans.points_at(_spread(spans.length, count))


class Holdings:
    """One stock's results."""

    def __init__(self, ledger: Ledger, stock: Stock, stored: Stored, *, by_sample: bool) -> None:
        self._ledger = ledger
        self._stored = stored
        self._producer = stock.producer
        self._by_sample = by_sample
        self._pieces = ledger.pieces[stock.producer]
        own = self._pieces.at(np.isin(self._pieces.receipts, stock.receipts))
        self._computed = own.spans & ledger.wanted
        skips = ledger.skips.at(np.isin(ledger.skips.receipt, stock.receipts))
        own_skips = skips.at(skips.producer == stock.producer) if by_sample else skips
        self._skipped = own_skips.points & ledger.wanted
        entries = ledger.entries.at(np.isin(ledger.entries.receipt, stock.receipts))
        self._inputs = np.unique(entries.place[(entries.listed > 0) | (entries.closed > 0)])

    def has_other_skips(self, trials: Collection[Trial]) -> bool:
        """Whether a sample was skipped that these calls do not try again."""
        line = self._ledger.line
        tried = [
            Spans.between(line[place], line[place + 1])
            if position is None
            else Spans.between(line[place] + position, line[place] + position + 1)
            for place, position in trials
        ]
        return bool((self._skipped & ~Spans.union(tried)).length)

    def choose(self, count: int) -> list[Trial]:
        """Spread evenly, but for the largest sample and one of the largest input, where a limit on length shows."""
        line = self._ledger.line
        if not self._by_sample:
            places = self._inputs[_spread(len(self._inputs), count)]
            places = _with(places, line.searchsorted(self._largest_sample, "right") - 1, self._largest(self._inputs))
            return [Trial(place, None) for place in places.tolist()]
        # A changed threshold may leave every stored sample as it is, and show only in a skipped one.
        skipped = _spread_over(self._skipped, count // 4 if len(self._computed.starts) else count)
        largest = self._largest(line.searchsorted(self._computed.starts, "right") - 1)
        firsts = self._computed.starts[self._computed.starts.searchsorted(line[largest])]
        spread = _spread_over(self._computed, count - len(skipped))
        points = np.concatenate([_with(spread, self._largest_sample, firsts), skipped])
        places = line.searchsorted(points, "right") - 1
        return list(map(Trial, places.tolist(), (points - line[places]).tolist()))

    @cached_property
    def _largest_sample(self) -> Ints:
        """Its point on the line, as far as a few shards show, or nothing where all are alike."""
        own = self._pieces.within(self._computed)
        receipts = np.unique(own.receipts)
        points, sizes = [], []
        for receipt in receipts[_spread(len(receipts), _SEARCHED)].tolist():
            of_rows = self._stored.sizes(self._producer, receipt)
            for start, end, _, row in zip(*(column.tolist() for column in own.at(own.receipts == receipt))):
                points.append(np.arange(start, end))
                sizes.append(of_rows[row : row + end - start])
        if not sizes:
            return np.zeros(0, np.int64)
        return _standing_out(np.concatenate(points), np.concatenate(sizes), 1.1)

    def _largest(self, places: Ints) -> Ints:
        """The largest of these inputs, or nothing where all are alike. An item's size is the length of its name."""
        plan = self._ledger.plan
        sizes = (plan.sizes if plan.sizes.any() else plan.texts["lengths"])[places]
        return _standing_out(places, sizes, 1.5)

    def expected(self, trial: Trial, *, has_all_keys: bool, is_named_late: bool) -> Expected | None:
        """None if the trial is not of this stock's results. With `is_named_late`, a key and tags are results too."""
        stored = self._stored
        start, end = self._ledger.line[trial.place : trial.place + 2]
        if trial.position is not None:
            point = np.array([start + trial.position])
            if self._skipped.holds(point)[0]:
                return Expected(None, {WHOLE: {SKIPPED: True}})
            row = row_at(self._pieces, point.item(0))
            if row is None or not self._computed.holds(point)[0]:
                return None
            key, tags = stored.key_and_tags(row)
            features = stored.features(self._producer, row)
            if is_named_late:
                features = with_tags(features, tags | {"key": key})
            return Expected(key, {WHOLE: {SKIPPED: False}, "sample": features})
        if trial.place not in self._inputs:
            return None
        samples: Samples = {}
        spread = _spread_over(self._computed & Spans.between(start, end), _OF_A_GENERATOR)
        largest = self._largest_sample
        for at in _with(spread, largest[(start <= largest) & (largest < end)]).tolist():
            row = row_at(self._pieces, at)
            assert row
            key, tags = stored.key_and_tags(row)
            samples[f"key {key}"] = with_tags(stored.features(self._producer, row), tags)
        if has_all_keys and self._ledger.done[trial.place]:
            samples[WHOLE] = keys_seen(list(stored.keys(self._pieces, trial.place)))
        return Expected(None, samples)


def as_stored(key: str) -> str:
    return utf8(key).decode()


def keys_seen(keys: Sequence[str]) -> dict[str, object]:
    return {KEYS: digest(sorted(map(as_stored, keys)))}


def with_tags(features: dict[str, object], tags: Tags) -> dict[str, object]:
    """A stored tag has the widest type of its shard, so a number counts by its value, and NaN as none."""
    spelled = {}
    for name, value in tags.items():
        if isinstance(value, str):
            with suppress(ValueError):
                value = float(value) if not value.lstrip("-").isdecimal() else int(value)
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        if value is not None and value == value and name not in (VARIES, READS):
            spelled[name] = as_stored(str(value))
    return features | {TAGS: spelled} if spelled else features
