"""Starts and ends worker processes, and turns all that they say and suffer into one queue of events.

The standard pools will not do: `multiprocessing.Pool` hangs, and `ProcessPoolExecutor` fails every pending task,
when one worker is killed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
from typing import Any, Callable

import cloudpickle

from featcache.environment import worker_defaults
from featcache.errors import UsageError
from featcache.job import callers_values
from featcache.job.ship import dump_job
from featcache.job.stages import Stages
from featcache.pool import forkserver, hazards, parcel, signals
from featcache.pool.process import Event, Process, Signalled, start_thread
from featcache.pool.scratch import make_scratch
from featcache.progress import say
from featcache.storage.local import opening, writing
from featcache.worker.channel import Channel
from featcache.worker.protocol import Greeting, Slot, WorkerConfig

_SLOW_IMPORT = 60.0  # seconds
# The current folder leaves the path, where a user's `signal.py` would hide the real one; the job's loading restores it.
_BOOT = """import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
from featcache.environment import WORKERS_MODULES, preload
preload(*WORKERS_MODULES, "featcache.pool.forkserver")
from featcache.pool.forkserver import main
main(*sys.argv[2:])"""


class Pool:
    """With `owns_process`, this process has done nothing but import the job, so the fork server may fork from it."""

    is_inline = False  # whether workers run in this process, where they cannot be measured, timed out or killed

    def __init__(self, stages: Stages, *, owns_process: bool) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.server_pid = 0
        self.owns_process = owns_process
        self.stages = stages
        self._serials = itertools.count()
        self._running: dict[int, Process] = {}
        self._control: socket.socket | None = None
        self._watcher: threading.Thread | None = None
        self._lock = threading.Lock()
        self._verdicts: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._bindings: list[callers_values.Binding] = []
        self._sources_of_rows: dict[str, str] | None = None  # None unless the inputs are rows
        self._is_ready = False
        self._forks = sys.platform == "linux" and os.environ.get("FEATCACHE_START") != "spawn" and not self.is_inline
        self._hazard = hazards.hazard() if self._forks and owns_process and not hazards.is_forced() else None
        self._forks = self._forks and not self._hazard
        self.scratch = make_scratch()
        self._has_job = owns_process and self._forks  # whether the fork server has it without a parcel
        if self._forks:
            self._start_server(fork=owns_process)

    def load(self, sources: dict[str, str], bindings: list[callers_values.Binding]) -> None:
        """Once the job is fingerprinted: the files as they were read for that, and the values that it reaches."""
        self._bindings = bindings
        parcel.put(self.scratch, parcel.SOURCES, sources)
        if not self._has_job:
            self._pack_job()
        self._nudge_server()

    def load_rows(self, sources: dict[str, str], bindings: list[callers_values.Binding]) -> None:
        """Likewise, with what the rows' dataset reaches. The dataset is packed only if workers are needed."""
        self._bindings = bindings
        self._sources_of_rows = sources

    def prepare(self) -> None:
        """Before the first worker. It waits for the job's import, and finds out whether workers may be forked."""
        if self._is_ready:
            return
        self._is_ready = True
        if self._sources_of_rows is not None:
            parcel.put_rows(self.scratch, self._sources_of_rows, self.stages.dataset)
        if not self._has_job:
            self._pack_values()
        if self._forks:
            self._nudge_server()
            verdict = self._await_server()
            self._hazard = verdict.decode().strip()
            if verdict != b"\n":  # if the server has died instead, the workers will say why
                self._forks = False
                self.server_pid = 0
                self._pack_for_new_interpreters()
        if self._hazard:
            say(
                f"Starting each worker as a new interpreter: the job's import {self._hazard}, which a fork does not "
                "survive. To let workers share the import, write the job as an fc.Job, and move that into its setup."
            )

    def _pack_job(self) -> None:
        try:
            parcel.put(self.scratch, parcel.JOB, dump_job(self.stages.job))
        except UsageError as error:
            if self._hazard:
                raise UsageError(f"The job's import {self._hazard}, so no worker can be forked. {error}") from None
            raise

    def _pack_values(self) -> None:
        parcel.put(self.scratch, parcel.VALUES, callers_values.pack(self._bindings, scratch=self.scratch))

    def _pack_for_new_interpreters(self) -> None:
        """The fork server that had the job from this process is gone."""
        if self._has_job:
            self._pack_job()
            self._pack_values()
            self._has_job = False

    def _nudge_server(self) -> None:
        if control := self._control:
            with contextlib.suppress(OSError):
                control.sendall(b".")

    def _await_server(self) -> bytes:
        try:
            return self._verdicts.get(timeout=_SLOW_IMPORT)
        except queue.Empty:
            say("The workers are still importing the job.")
        return self._verdicts.get()

    def drive(self, supervise: Callable[[], None]) -> None:
        """Run a supervisor's loop, for which signals become events."""
        with signals.deferred(lambda number: self.events.put(Signalled(number))):
            supervise()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for process in list(self._running.values()):
            process.kill()
        if (control := self._control) and self._watcher:
            with contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_WR)
            if not self._running and self.server_pid:
                forkserver.kill_group(self.server_pid)  # it may still be importing a job that has nothing to do
            self._watcher.join(5)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _launch(self, role: str, number: int, **options: Any) -> subprocess.Popen[bytes]:
        home = os.path.abspath(os.path.join(__file__, "..", "..", ".."))  # this featcache, even if it is not installed
        command = [sys.executable, "-c", _BOOT, home, self.scratch, role, str(number)]
        return subprocess.Popen(command, env={**os.environ, **worker_defaults(os.environ)}, **options)

    def _start_server(self, *, fork: bool) -> socket.socket:
        ours, theirs = socket.socketpair()
        wait: Callable[[], object]
        with theirs:
            if fork:
                with signals.held_back():
                    pid = hazards.fork()
                    if not pid:
                        ours.close()
                        forkserver.run(self.stages, theirs, self.scratch)
                wait = lambda: os.waitpid(pid, 0)  # noqa: E731
            else:
                launched = self._launch("server", theirs.fileno(), pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
                pid, wait = launched.pid, launched.wait
        self.server_pid, self._control = pid, ours
        self._watcher = start_thread(lambda: self._watch_server(ours, wait))
        return ours

    def _watch_server(self, control: socket.socket, wait: Callable[[], object]) -> None:
        verdict = b""
        with contextlib.suppress(OSError), control.makefile("rb") as reports:
            if verdict := reports.readline():
                self._verdicts.put(verdict)
            while len(report := reports.read(forkserver.REPORT.size)) == forkserver.REPORT.size:
                serial, pid, status = forkserver.REPORT.unpack(report)
                with self._lock:
                    process = self._running[serial] if status == forkserver.RUNNING else self._running.pop(serial)
                if status == forkserver.RUNNING:
                    process.started(pid)
                else:
                    process.ended(status)
        if not verdict:
            self._verdicts.put(b"")
        with self._lock:  # its workers die with it, and the next start makes another
            orphans = [self._running.pop(serial) for serial in list(self._running) if self._forks]
            self._control = None
            control.close()
        for process in orphans:
            process.kill()
            process.ended(-signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            wait()

    def start(self, config: WorkerConfig, number: int, started: int, max_samples: int) -> Process:
        serial = next(self._serials)
        scratch = os.path.join(self.scratch, str(serial))
        with writing(scratch):
            os.makedirs(scratch)
            slot = Slot.open(os.path.join(scratch, "slot"), create=True)
        with self._lock, opening(scratch):
            process = (self._fork if self._forks else self._spawn)(serial, slot, scratch)
            self._running[serial] = process
        process.send(Greeting(config, number, started, max_samples, scratch))
        return process

    def _fork(self, serial: int, slot: Slot, scratch: str) -> Process:
        control = self._control or self._replace_server()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(control, [serial.to_bytes(8, "little")], [theirs.fileno()])
        return Process(Channel(*forkserver.files_of(ours), cloudpickle.dumps), slot, scratch, self.events)

    def _replace_server(self) -> socket.socket:
        """By now this process has threads, so the new one is a new interpreter."""
        self._pack_for_new_interpreters()
        control = self._start_server(fork=False)
        control.sendall(b"..")
        self._await_server()
        return control

    def _spawn(self, serial: int, slot: Slot, scratch: str) -> Process:
        child = self._launch(
            "worker", os.getpid(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert child.stdin and child.stdout
        process = Process(Channel(child.stdout, child.stdin, cloudpickle.dumps), slot, scratch, self.events)
        process.started(child.pid)

        def watch() -> None:
            status = child.wait()
            with self._lock:
                del self._running[serial]
            process.ended(status)

        start_thread(watch)
        return process
