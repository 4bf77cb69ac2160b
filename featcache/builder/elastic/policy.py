"""How much a node claims, gives up and waits. It sees numbers only."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Optional

from featcache.builder.elastic import line
from featcache.builder.elastic.board import Beat
from featcache.ledger.spans import NO_SPANS, Spans
from featcache.pool.supervisor import COMMIT_SECONDS
from featcache.worker.protocol import WHOLE

_MUCH_SLOWER = 2.0  # times another node's step
_SLACK_SECONDS = 1.0  # so that short steps are not done twice for a hiccup
_HANDOVER_SECONDS = 0.25
_SHORT_PART = WHOLE // 8  # is claimed whole, since a piece of it may have no sample. Its worker may cut it again.
_UNMEASURED_SECONDS = 600.0  # that a step may take, where no node has finished one


class Crowd(NamedTuple):
    """The nodes that are alive, this one among them."""

    nodes: int
    takers: int  # that have no work
    position: float  # this node's among them, from 0 to under 1, so that nodes which claim at once do so apart


class Appetite(NamedTuple):
    idle: int  # workers
    lead: int  # the length of the line that would keep the workers busy while the next claim is made
    follows: Optional[int]  # the end of the last claim, from which to go on if that is possible


def choose(free: Spans, unclaimed: Spans, crowd: Crowd, appetite: Appetite, *, splits: bool) -> Spans:
    """What to claim.

    Claims shrink with what is free, so a node makes few, and the last ones are small. A claim also covers the finished
    inputs between its free ones, so that it is few stretches.
    """
    total = free.length
    idle, lead, follows = appetite
    ahead = line.floor(max(total // (2 * crowd.nodes), min(2 * lead, total // crowd.nodes)))
    size = max(ahead, min(max(idle * WHOLE, lead * (idle > 0)), -(-total // crowd.takers)))
    if not size:
        return NO_SPANS
    if follows is not None and _goes_on(free & ~Spans.between(0, follows), unclaimed, follows):
        start = follows
    else:
        start = free.point_at(min(int(total * crowd.position), total - size))
    first_input = Spans.between(line.floor(start), line.floor(start) + WHOLE)
    # Only the node that runs an input knows whether parts of it are worth having, so no other makes the first cut.
    may_cut = splits and size < WHOLE and 0 < (free & first_input).length < WHOLE
    start = start if may_cut else line.floor(start)
    offset = (free & Spans.between(0, start)).length
    last = free.point_at(min(offset + size, total) - 1)
    is_in_first = line.floor(last) == line.floor(start)
    end = last + 1 if may_cut and is_in_first else line.floor(last) + WHOLE
    chosen = Spans.between(start, end)
    is_short = free.ends - free.starts < _SHORT_PART
    chosen |= Spans(free.starts[is_short], free.ends[is_short]).touching(chosen)
    return (chosen & unclaimed).touching(free)


def _goes_on(free: Spans, unclaimed: Spans, point: int) -> bool:
    """Whether something is free between the point and the next claim."""
    return (unclaimed.touching(Spans.between(point, point + 1)) & free).length > 0


def share_to_release(mine: Beat, workers: int, starved: Sequence[Beat]) -> float:
    """The fraction of this node's work to give up, so that it and the nodes that have none finish together."""
    theirs = sum(beat.starved * (mine.step / beat.step if mine.step and beat.step else 1) for beat in starved)
    return theirs / (theirs + workers)


def units_to_release(units: int, mine: Beat, workers: int, starved: Sequence[Beat]) -> int:
    """Rounded up, unless the waiting nodes are much slower than this one."""
    exact = units * share_to_release(mine, workers, starved)
    return int(exact) if all(_is_much_slower(beat, mine) for beat in starved) else math.ceil(exact)


def should_yield(mine: Beat, starved: Sequence[Beat]) -> bool:
    """Whether to leave what is free to a much faster node that is waiting for it."""
    return any(_is_much_slower(mine, beat) for beat in starved)


def _is_much_slower(one: Beat, other: Beat) -> bool:
    return 0 < _MUCH_SLOWER * other.step < one.step - _HANDOVER_SECONDS


def is_overdue(age: float, mine: Beat, starved: Sequence[Beat], leniency: float = 1) -> bool:
    """Whether a step that has taken `age` so far should be begun again by a waiting node."""
    known = [beat.longest for beat in starved if beat.longest] or [mine.longest or _UNMEASURED_SECONDS]
    expected_rest = mine.step - age
    return max(age, expected_rest) > leniency * _MUCH_SLOWER * min(known) + _SLACK_SECONDS


def pause(elapsed: float, nodes: int, looking_seconds: float = 0) -> float:
    """Seconds between looks: a small part of the build's time, and longer in a crowd, whose listings are long."""
    return max(0.2, min(elapsed / 200, 10), nodes / 40, 4 * looking_seconds)


def commit_seconds(elapsed: float) -> float:
    """Seconds between commits: few enough that a killed node loses a small part of its work, even in a short build."""
    return max(3, min(elapsed / 6, COMMIT_SECONDS))
