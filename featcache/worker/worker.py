"""A worker process: it lists inputs, computes their samples and writes them, until it is told to stop."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from bisect import bisect_right
from typing import Any, Callable, NoReturn

from featcache.causes import Cause, cause_of
from featcache.errors import BuildError, Error, StorageError, UsageError
from featcache.format.plan import UNLISTED
from featcache.format.receipt import LISTING
from featcache.format.shard_writer import copied
from featcache.inputs.download import fetched, fsspec_defaults
from featcache.job.api import Skip
from featcache.job.stages import Stages
from featcache.worker import protocol as slots
from featcache.worker.commit import Outbox
from featcache.worker.listing import InputFailed, Listed, Part, Relisted, Skipped, listed, public_tags
from featcache.worker.protocol import COMPUTED, ORDER, OTHERS, STAGE, STEP, UNIT, WRITE, Channel, Terms, Work, open_slot

_REPORTED = 300  # failures that a worker tells of at once; all are in its receipts
_PART = 65_536  # rows
_CHANGED = Cause(
    "The input's samples are not those that the selection was made from. `samples` must list the same each time; "
    "if the input changed, run `featcache plan --save` or the build again."
)
_REUSED = Cause("`samples` yielded one object twice as its data, but a batch holds many. Yield a new one each time.")


def serve(stages: Stages, channel: Channel) -> NoReturn:
    greeting = channel.receive()
    if greeting is None:
        os._exit(0)
    worker = Worker(stages, channel, *greeting)
    try:
        worker.run()
    except BaseException as error:
        worker.abort(error)


class Worker:
    def __init__(self, stages: Stages, channel: Channel, terms: Terms, number: int, life: int, scratch: str) -> None:
        self._stages, self._channel, self._terms, self._scratch = stages, channel, terms, scratch
        self._slot = open_slot(os.path.join(scratch, "slot"))
        self._tasks: queue.SimpleQueue[list[Work] | None] = queue.SimpleQueue()
        self._everything = tuple(range(len(stages.producers)))
        self._batch: list[tuple[int, Work, Listed]] = []
        self._waiting: list[tuple[Callable[..., None], tuple[Any, ...]] | None] = []  # None: the batch's next sample
        self._units = self._status = 0
        self._life = life  # samples
        self._box = terms.store and Outbox(terms.store, terms, stages, scratch, self._slot, channel, self.abort)
        os.environ["FEATCACHE_WORKER"] = str(number)

    @property
    def _outbox(self) -> Outbox:
        assert self._box
        return self._box

    def run(self) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: None)  # the supervisor has it too, and says when to stop
        signal.signal(signal.SIGTERM, self._terminated)
        if hasattr(os, "register_at_fork"):  # a process that the job forks must never commit this one's samples
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        threading.Thread(target=self._listen, daemon=True).start()
        with fsspec_defaults(self._terms.storage_options, self._terms.urls):
            self._stages.order(list(self._terms.producers))
            self._set_up()
            while True:
                self._slot[STAGE] = slots.IDLE
                self._channel.send("idle")
                task = self._tasks.get()
                if task is None:
                    self._stop()
                (self._build if self._box else self._list)(task)

    def _set_up(self) -> None:
        self._slot[STAGE] = slots.SETUP
        try:
            self._stages.job.setup()
        except UsageError as error:
            self.abort(error)
        except BaseException as error:
            self._channel.send("unready", cause_of(error))
            _exit(1)

    def _listen(self) -> None:
        """In a thread, so that what is computed can be committed while the job is busy with the next sample."""
        try:
            while message := self._channel.receive():
                if message[0] == "task":
                    self._tasks.put(message[1])
                elif message[0] == "stop":
                    self._stop()
                elif self._box:
                    self._box.commit()
        except BaseException as error:
            self.abort(error)
        os._exit(1)  # the supervisor is gone

    def _terminated(self, number: int, _: Any) -> None:
        self._status = 128 + number
        if self._slot[STAGE] not in (slots.IDLE, WRITE):  # there, this very thread may be half-way through a write
            self._stop()
        self._slot[ORDER] = slots.RETIRE
        self._tasks.put(None)

    def _stop(self) -> NoReturn:
        if self._box:
            self._box.lock.acquire()  # for good
            self._box.commit(wait=True)
        _exit(self._status)

    def abort(self, error: BaseException) -> NoReturn:
        """For a fault that is not one sample's, and so ends the build."""
        ours = isinstance(error, Error) and type(error).__module__ == Error.__module__
        self._channel.send("fatal", error if ours else BuildError(f"A worker failed.\n{cause_of(error).text}"))
        _exit(1)

    def _obey(self, *, may_leave: bool) -> None:
        slot = self._slot
        slot[STAGE] = WRITE
        while slot[ORDER] == slots.HOLD:
            time.sleep(0.01)
        if may_leave and (slot[ORDER] == slots.RETIRE or slot[COMPUTED] >= self._life):
            self._leave()

    def _leave(self) -> NoReturn:
        self._flush()
        self._slot[STAGE] = WRITE
        if not self._status:
            self._channel.send("leaving")
        self._stop()

    def _visit(self, work: Work, use: Callable[[Work, Any], None]) -> None:
        """Give `use` the input, as a local copy if it is remote."""
        self._slot[UNIT] = self._units
        self._units += 1
        if work.blamed and (cause := work.blamed.get(LISTING)):
            raise InputFailed(Cause(cause))
        if not work.fetch:
            use(work, work.value)
            return
        self._slot[STAGE] = slots.FETCH
        with contextlib.ExitStack() as stack:
            try:
                value = stack.enter_context(fetched(work.value, self._scratch, self._terms.storage_options))
            except StorageError as error:
                raise InputFailed(cause_of(error)) from None
            stack.callback(self._flush)
            use(work, value)

    def _list(self, task: list[Work]) -> None:
        rows: list[Any] = []
        parts, listings = [], {}

        def gather(work: Work, value: Any) -> None:
            digest = 0
            for position, digest, key, tags, data in listed(self._stages, work, value, self._slot):  # noqa: B007
                if type(data) is not Skipped:
                    rows.append((work.place, position, key, tags))
                    self._slot[COMPUTED] += 1
                if len(rows) >= _PART:
                    parts.append(Part.of(rows))
                    rows.clear()
            listings[work.place] = digest

        for work in task:
            try:
                self._visit(work, gather)
            except InputFailed as failure:
                listings[work.place] = UNLISTED
                self._report(work, None, failure.cause)
        self._slot[STAGE] = WRITE
        self._channel.send("listed", parts + ([Part.of(rows)] if rows else []), listings)
        self._channel.send("committed", len(task), None)

    def _build(self, task: list[Work]) -> None:
        for work in task:
            try:
                self._visit(work, self._build_input)
            except InputFailed as failure:
                self._fail_input(work, failure.cause)
            if self._slot[ORDER] or self._slot[COMPUTED] >= self._life:
                self._obey(may_leave=True)
        self._flush()

    def _build_input(self, work: Work, value: Any) -> None:
        try:
            if work.checkpoint[0] and self._stages.lists_cheaply:
                # Checked first, so that no sample of another listing can be committed under the old revision.
                for sample in listed(self._stages, work, value, self._slot):
                    if sample[0] >= work.checkpoint[0]:
                        break
            self._walk(work, value)
        except Relisted:
            work = work.restarted()
            try:
                self._walk(work, value)
            except InputFailed as failure:
                self._fail_input(work, failure.cause)

    def _walk(self, work: Work, value: Any) -> None:
        slot, is_plain = self._slot, not (work.held or work.cursor) and work.chosen is None and work.stripe[1] == 1
        position, digest, producers, clock = -1, 0, self._everything, time.perf_counter_ns
        before, account = clock(), slots.FIRSTS if slot[slots.WARM_UP] else slots.WARM_UP
        for sample in listed(self._stages, work, value, slot):
            position, digest = sample[0], sample[1]
            if is_plain or (producers := self._lacking(work, position)):
                self._take(work, sample, producers)
                slot[account] += (now := clock()) - before
                before, account = now, OTHERS
                if slot[ORDER] or slot[COMPUTED] >= self._life:
                    # Where listing is the work, whoever went on from here would have to do it all again.
                    self._obey(may_leave=self._stages.lists_cheaply)
        slot[slots.FIRSTS] += clock() - before
        if work.chosen_from not in (None, digest):
            raise InputFailed(_CHANGED)
        self._record(self._outbox.close, work, position + 1, digest)

    def _lacking(self, work: Work, position: int) -> tuple[int, ...]:
        stripe, stripes = work.stripe
        # Stripes widen with the position: a short input is still shared out, and a long one keeps long runs.
        block = position >> max(0, position.bit_length() - stripes.bit_length() - 4)
        if position < work.cursor or block % stripes != stripe:
            return ()
        if work.chosen is not None and not bisect_right(work.chosen, position) & 1:
            return ()
        if work.held is None:
            return self._everything
        return tuple([number for number, held in enumerate(work.held) if not bisect_right(held, position) & 1])

    def _take(self, work: Work, sample: Listed, producers: tuple[int, ...]) -> None:
        position, data = sample[0], sample[4]
        if type(data) is Skipped:
            self._leave_out(work, sample, -1, Skip(data.reason))
        elif work.blamed and position in work.blamed:
            self._take_blamed(work, sample, producers, work.blamed[position])
        elif self._stages.batch_size and not work.singly:
            if self._batch and data is self._batch[-1][2][4] and type(data).__name__ in ("dict", "list", "ndarray"):
                raise InputFailed(_REUSED)
            self._batch.append((self._slot[UNIT], work, sample))
            self._waiting.append(None)
            if len(self._batch) >= self._stages.batch_size:
                self._flush()
        else:
            if self._waiting:
                self._flush()
            self._compute(work, sample, producers)

    def _take_blamed(self, work: Work, sample: Listed, producers: tuple[int, ...], cause: str | None) -> None:
        """A sample that killed a worker once is tried as a new worker's first, and committed before the next."""
        if cause:
            self._leave_out(work, sample, -1, Error(cause))
        elif self._batch or slots.attempts(self._slot):
            self._leave()
        else:
            self._compute(work, sample, producers)
            self._outbox.commit(wait=True)

    def _compute(self, work: Work, sample: Listed, producers: tuple[int, ...]) -> None:
        slot, stages, producer = self._slot, self._stages, 0
        if stages.lists_cheaply:
            slot[STAGE], slot[slots.POSITION] = slots.COMPUTE, sample[0]
            slot[STEP] += 1
        try:
            if stages.batch_size:
                features = [stages.flat(self._call_batch([sample[4]])[0])]
            else:
                features = []
                for producer in producers:
                    if features:  # the next feature may fill the same buffers
                        features[-1] = copied(features[-1])
                    features.append(stages.produce(producer, sample[4]))
        except BaseException as error:
            self._leave_out(work, sample, producer, error)
        else:
            self._add(work, sample, producers, features)

    def _add(self, work: Work, sample: Listed, producers: tuple[int, ...], features: list[Any]) -> None:
        position, digest, key, tags, _ = sample
        self._slot[STAGE] = WRITE
        self._outbox.add(work, position, digest, key, public_tags(tags), producers, features)
        self._slot[COMPUTED] += 1

    def _call_batch(self, items: list[Any]) -> list[Any]:
        results: Any = self._stages.job.compute_batch(items)
        if isinstance(results, dict) or results is None or len(results := list(results)) != len(items):
            raise Error(f"compute_batch must return a list with one dict for each of the {len(items)} items it got.")
        return list(results)

    def _flush(self) -> None:
        """Compute the batch, and record all that waited for it, in order."""
        batch, waiting, slot = self._batch, self._waiting, self._slot
        if not batch:
            return
        self._batch, self._waiting, unit = [], [], slot[UNIT]
        slot[STAGE] = slots.BATCH
        slot[STEP] += 1
        try:
            results: list[Any] = self._call_batch([sample[4] for _, _, sample in batch])
        except BaseException as error:
            results = [error if len(batch) == 1 else ...] * len(batch)
        answered = zip(batch, results)
        for call in waiting:
            if call:
                self._record(call[0], *call[1])
                continue
            (slot[UNIT], work, sample), result = next(answered)
            if result is ...:  # one at a time, to find whose fault it was
                self._compute(work, sample, (0,))
            else:
                self._add_result(work, sample, result)
        slot[UNIT] = unit

    def _add_result(self, work: Work, sample: Listed, result: Any) -> None:
        try:
            result = result if isinstance(result, BaseException) else [self._stages.flat(result)]
        except Error as error:
            result = error
        if isinstance(result, BaseException):
            self._leave_out(work, sample, 0, result)
        else:
            self._add(work, sample, (0,), result)

    def _record(self, call: Callable[..., None], *arguments: Any) -> None:
        if self._waiting:
            self._waiting.append((call, arguments))
        else:
            self._slot[STAGE] = WRITE
            call(*arguments)

    def _leave_out(self, work: Work, sample: Listed, producer: int, error: BaseException) -> None:
        position, digest, key, _, _ = sample
        self._slot[STAGE] = WRITE
        if isinstance(error, Skip):
            self._slot[slots.SKIPPED] += 1
            self._record(self._outbox.leave_out, work, position, digest, None, producer, Cause(str(error)[:1000]))
        else:
            cause = cause_of(error)
            self._record(self._outbox.leave_out, work, position, digest, key, producer, cause)
            self._report(work, key, cause)

    def _fail_input(self, work: Work, cause: Cause) -> None:
        self._record(self._outbox.fail, work, cause)
        self._report(work, None, cause)

    def _report(self, work: Work, key: str | None, cause: Cause) -> None:
        self._slot[STAGE] = WRITE
        self._slot[slots.FAILED] += 1
        if self._slot[slots.FAILED] <= _REPORTED:
            self._channel.send("failed", work.name, key, cause)


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
