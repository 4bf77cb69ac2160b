"""Progress on standard error: a bar on a terminal or in a notebook, and a plain line now and then in a log."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from featcache.units import show_count, show_duration, show_size

if TYPE_CHECKING:
    from tqdm import tqdm

_FIRST_PAUSE = 2.0  # seconds between lines in a log
_LONGEST_PAUSE = 60.0
_WINDOW = 30.0  # seconds over which the rate is taken
_bars: list[tqdm[NoReturn]] = []
_reword: ContextVar[Callable[[str], str]] = ContextVar("reword", default=str)


class Status(NamedTuple):
    computed: int
    skipped: int
    failed: int
    fraction: float  # of this run's work that is done; 0 while that is unknown
    workers: int
    memory: int
    elsewhere: int = 0  # samples that the other nodes of an elastic build have dealt with meanwhile

    @property
    def attempts(self) -> int:
        return self.computed + self.skipped + self.failed


@contextmanager
def reworded(reword: Callable[[str], str]) -> Iterator[None]:
    """Within the block, passes every text that this thread gives to `say` through `reword`."""
    token = _reword.set(reword)
    try:
        yield
    finally:
        _reword.reset(token)


def say(text: str) -> None:
    text = _reword.get()(text)
    if not text:
        return
    try:
        if _bars:
            _bars[-1].write(text, file=sys.stderr)
        else:
            print(text + "\n", end="", file=sys.stderr, flush=True)  # in one write, since ranks may share a log
    except OSError:  # a closed pipe or a full log must not end a build
        pass


def _has_columns() -> bool:
    """Whether standard error is a terminal with room for a bar. Under `docker run -t` it may have none."""
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns > 0
    except (AttributeError, OSError, ValueError):
        return False


def _is_debugged(thread: int) -> bool:
    """Whether it stands at the prompt of pdb, or of a debugger that is built like it."""
    frame = sys._current_frames().get(thread)
    while frame and frame.f_globals.get("__name__") != "bdb":
        frame = frame.f_back
    return frame is not None


class Progress:
    """With `beside_job`, the job runs on this thread. A bar would cover what it prints, so lines are written."""

    def __init__(self, title: str, *, beside_job: bool = False) -> None:
        self._job_thread = threading.get_ident() if beside_job else None
        self._title, self._started = title, time.monotonic()
        self._pause = _FIRST_PAUSE
        self._due = self._started + self._pause
        self._history = deque([(self._started, 0)])
        self._bar: tqdm[NoReturn] | None = None
        if not beside_job and (_has_columns() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            tqdm.monitor_interval = 0
            self._bar, self._due = tqdm(total=1.0, bar_format="{desc}", dynamic_ncols=True, leave=False), 0
            _bars.append(self._bar)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            _bars[:] = [bar for bar in _bars if bar is not self._bar]
            self._bar.close()

    def show(self, status: Status) -> None:
        now, history = time.monotonic(), self._history
        if now > history[-1][0] + 1:
            history.append((now, status.computed))
        while len(history) > 2 and history[1][0] < now - _WINDOW:
            history.popleft()
        if now < self._due and (self._bar is None or status.fraction < 1):
            return
        if self._job_thread and _is_debugged(self._job_thread):
            return
        rate = (status.computed - history[0][1]) / max(now - history[0][0], 1e-3)
        done = f"{show_count(status.computed, 'sample')} done"
        if status.elsewhere:
            done = f"{show_count(status.elsewhere, 'sample')} tried by other nodes; here {status.computed:,} done"
        parts = [done, f"{rate:,.{0 if rate >= 10 else 2}f} samples/s"]
        is_known = status.fraction > 1e-9
        if status.workers and not self._job_thread:
            parts += [show_count(status.workers, "worker"), show_size(status.memory)]
        parts += [
            f"{count:,} {word}" for count, word in ((status.skipped, "skipped"), (status.failed, "failed")) if count
        ]
        if is_known:
            parts.append(f"ETA {show_duration((now - self._started) * max(0, 1 / status.fraction - 1))}")
        if self._bar is None:
            title = f"{self._title} {status.fraction:.0%}" if is_known else self._title
            say(f"{title}: {', '.join(parts)}")
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._due = now + self._pause
        else:
            self._bar.n, self._due = min(status.fraction, 1), now + 0.2
            self._bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if is_known else "{desc}"
            self._bar.set_description_str(", ".join(parts))
