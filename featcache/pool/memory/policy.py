"""How many workers fit under the cap, and which must go. It sees numbers only, and touches no process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Optional

# Parts of the cap. Between the first two, nothing changes, so the pool does not flap.
_ADMIT = 0.85  # below it, workers are added
_RETIRE = 0.9
_HOLD = 0.95  # above it, the others wait for one that is leaving
_BRINK = 0.97  # above it, even the last worker retires if it grows
_GRACE = 1.04  # up to it, nobody is killed while one is leaving
_PRIOR = 1 << 30  # bytes that a worker is taken to need until one has shown what it does
_EARLY = 3  # samples, in which a worker shows its need and has not yet leaked
_SLOW = 10.0  # seconds after which it has shown its need without finishing any
_MEMORY = 600.0  # seconds for which one outlier holds the number of workers down
_LEAD = 0.05  # seconds that a worker takes to commit and leave
_SLACK = 16 << 20
ENDLESS = 1 << 62


@dataclass(eq=False)
class Use:
    """One worker's memory over its life."""

    born: float
    size: int = 0
    peak: int = 0
    early: int = 0  # the peak during its first samples
    samples: int = 0
    setup: Optional[float] = None  # seconds that it took to get ready
    leaving: bool = False
    seen: float = 0.0
    soon: int = 0  # its size by the time it could be gone, if it keeps growing

    def observe(self, now: float, size: int, samples: int) -> None:
        gain = (size - self.size) * _LEAD / max(now - self.seen, 0.005)
        self.size = size
        self.peak = max(self.peak, size)
        self.seen = now
        if self.samples < _EARLY:
            self.early = self.peak
        self.samples = samples
        self.soon = size + int(min(gain, size / 4)) if size > self.early + _SLACK // 2 else size

    @property
    def grows(self) -> bool:
        return self.size > self.early * 1.2 + _SLACK and self.size > 0.9 * self.peak


@dataclass
class Decision:
    room: int = 0  # for this many more workers
    retire: list[Use] = field(default_factory=list)  # each commits and exits, when it has finished its sample
    kill: list[Use] = field(default_factory=list)
    hold: bool = False  # the others wait for those that are leaving


class Policy:
    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.max_samples = ENDLESS  # after which a new worker retires by itself: for leaks too fast to watch
        self._unsuspecting_max = ENDLESS  # what that was before the last sign of a leak
        self._needs: list[tuple[float, int]] = []  # when each was seen, falling in size

    @property
    def need(self) -> int:
        """What one worker needs, or 0 while that is unknown."""
        return self._needs[0][1] if self._needs else 0

    def _learn(self, now: float, size: int) -> None:
        self._needs = [(at, known) for at, known in self._needs if known > size and now - at < _MEMORY] + [(now, size)]

    def _learn_from_excess(self, now: float, use: Use) -> None:
        """A worker has passed the cap alone: by a leak, or by one sample, which a new worker then tries first."""
        if use.samples:
            self._unsuspecting_max = self.max_samples
            self.max_samples = max(1, min(self.max_samples, use.samples) // 2)
            self._learn(now, use.early)
        else:  # that sample fails, so what was learnt from its growth must not slow the others
            self.max_samples = self._unsuspecting_max = max(self.max_samples, self._unsuspecting_max)
            self._needs = []

    def decide(self, now: float, base: int, uses: Sequence[Use]) -> Decision:
        proven = [use for use in uses if use.samples or (use.setup is not None and now - use.born > use.setup + _SLOW)]
        for use in proven:
            # Memory that came back is what a sample takes. What only grows may be a leak, and is not planned for.
            self._learn(now, use.early)
            if use.size < 0.75 * use.peak:
                self._learn(now, use.peak)
                use.peak = use.size
            use.early = min(use.early, use.peak) if use.samples >= _EARLY else use.early
        decision = Decision()
        total = base + sum(use.size for use in uses)

        alive = sorted(uses, key=lambda use: use.size)
        while alive and total > self.cap * (_GRACE if any(use.leaving for use in alive) else 1):
            use = alive.pop()
            decision.kill.append(use)
            if base + use.size <= self.cap:
                self._learn(now, use.size)
            else:
                self._learn_from_excess(now, use)
            total -= use.size

        staying = [use for use in alive if not use.leaving]
        while staying and self._planned(base, staying) > _RETIRE * self.cap:
            use = max(staying, key=lambda use: (use.grows, use.size if use.grows else use.born))
            is_brimming = use.size > use.early + _SLACK // 2 and base + use.soon > _BRINK * self.cap
            if len(staying) == 1 and not (use.grows or is_brimming):
                break
            staying.remove(use)
            decision.retire.append(use)
            if use.grows and now - use.born < max(10.0, 20 * (use.setup or 0)):
                self._learn(now, use.size)  # to replace it this often would cost more than to run fewer
        decision.hold = total > _HOLD * self.cap and len(staying) < len(alive)
        if not decision.kill and not decision.retire:
            decision.room = self._room(base, uses, len(proven))
        return decision

    def note_departure(self, base: int, use: Use) -> None:
        """A worker that lived its whole life with room to spare earns the next a longer one."""
        if use.samples >= self.max_samples and base + use.peak < self.cap / 2:
            self.max_samples += self.max_samples // 2 + 1

    def _planned(self, base: int, uses: Sequence[Use]) -> int:
        return base + sum(max(use.size, use.soon, self.need) for use in uses)

    def _room(self, base: int, uses: Sequence[Use], proven: int) -> int:
        free = _ADMIT * self.cap - self._planned(base, uses)
        unproven = len(uses) - proven
        # The first inputs may be the small ones, so the crew at most doubles, unless there is room to be far wrong.
        room = int(free // max(self.need, _PRIOR)) - unproven
        if self.need:
            room = max(room, min(int(free // self.need), max(proven, 1, int(free // (4 * self.need))) - unproven))
        return max(room, 0 if uses else 1)

    def fitting(self, base: int, need: int) -> int:
        return max(1, int((_ADMIT * self.cap - base) // max(need, 1)))
