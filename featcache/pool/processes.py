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
import tempfile
import threading
import warnings
from typing import Any, Callable, NamedTuple, Union

import cloudpickle
import psutil

from featcache.errors import UsageError
from featcache.job.ship import dump_job
from featcache.job.stages import Stages
from featcache.pool import forkserver
from featcache.storage.local import writing
from featcache.threads import thread_defaults
from featcache.worker.protocol import Channel, Fatal, FromWorker, Greeting, Slot, ToWorker, WorkerConfig

# The current folder leaves the path, where a user's `signal.py` would hide the real one; the job's loading restores it.
_BOOT = """import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
from featcache.pool.forkserver import main
main(*sys.argv[2:])"""


class Said(NamedTuple):
    process: Process
    message: FromWorker


class Exited(NamedTuple):
    """A worker's last event, after all that it said."""

    process: Process
    status: int  # a signal's number, if negative


class Signalled(NamedTuple):
    """The supervisor's own process got a signal."""

    number: int


Event = Union[Said, Exited, Signalled]


class Process:
    """One worker, from outside."""

    def __init__(
        self, channel: Channel[ToWorker, FromWorker], slot: Slot, scratch: str, events: queue.SimpleQueue[Event]
    ) -> None:
        self.pid = 0  # until it has started
        self.slot = slot
        self.scratch = scratch
        self._channel = channel
        self._events = events
        self._is_doomed = False
        self._is_gone = False
        self._mail: queue.SimpleQueue[ToWorker | Exited] = queue.SimpleQueue()
        self._reader = _thread(self._read)
        _thread(self._write)

    def send(self, message: ToWorker) -> None:
        """Never waits: a stuck worker must not hold up the supervisor."""
        self._mail.put(message)

    def _write(self) -> None:
        while not isinstance(message := self._mail.get(), Exited):
            try:
                self._channel.send(message)
            except Exception as error:
                self._events.put(Said(self, Fatal(UsageError(f"Cannot send an input to a worker: {error}."))))
        self._reader.join()
        self._channel.close()

    def _read(self) -> None:
        while message := self._channel.receive():
            self._events.put(Said(self, message))

    def started(self, pid: int) -> None:
        self.pid = pid
        if self._is_doomed:
            self.kill()

    def kill(self) -> None:
        self._is_doomed = True
        if not self.pid or self._is_gone:
            return
        if hasattr(os, "killpg"):
            forkserver.kill_group(self.pid)
        else:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self.pid).kill()

    def ended(self, status: int) -> None:
        self._is_gone = True
        self._reader.join(2)  # a process that the job started may hold the pipe open
        self._mail.put(Exited(self, status))
        self._events.put(Exited(self, status))


class Pool:
    """With `owns_process`, this process has done nothing but import the job, so the fork server may fork from it."""

    def __init__(self, stages: Stages, *, owns_process: bool) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.server_pid = 0
        self.owns_process = owns_process
        self._stages = stages
        self._serials = itertools.count()
        self._running: dict[int, Process] = {}
        self._control: socket.socket | None = None
        self._watcher: threading.Thread | None = None
        self._lock = threading.Lock()
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        spoiled = owns_process and cuda is not None and cuda.is_initialized()  # CUDA survives no fork
        self._forks = sys.platform == "linux" and os.environ.get("FEATCACHE_START") != "spawn" and not spoiled
        self._pickled = None if owns_process and self._forks else dump_job(stages.job)
        with writing(tempfile.gettempdir()):
            self.scratch = tempfile.mkdtemp(prefix="featcache-")
        if self._forks:
            self._start_server(fork=owns_process)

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
            if not self._running:
                forkserver.kill_group(self.server_pid)  # it may still be importing a job that has nothing to do
            self._watcher.join(5)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _launch(self, role: str, number: int, **options: Any) -> subprocess.Popen[bytes]:
        job_file = os.path.join(self.scratch, "job")
        with writing(job_file):
            if not os.path.exists(job_file):
                os.makedirs(self.scratch, exist_ok=True)
                with open(job_file, "wb") as file:
                    file.write(self._pickled or dump_job(self._stages.job))
        home = os.path.abspath(os.path.join(__file__, "..", "..", ".."))  # this featcache, even if it is not installed
        command = [sys.executable, "-c", _BOOT, home, job_file, role, str(number)]
        return subprocess.Popen(command, env={**os.environ, **thread_defaults(os.environ)}, **options)

    def _start_server(self, *, fork: bool) -> socket.socket:
        ours, theirs = socket.socketpair()
        wait: Callable[[], object]
        with theirs:
            if fork:
                sys.stdout.flush()
                sys.stderr.flush()
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # of threads that a library's import started
                    pid = os.fork()
                if not pid:
                    ours.close()
                    forkserver.run(self._stages, theirs, self.scratch)
                wait = lambda: os.waitpid(pid, 0)  # noqa: E731
            else:
                launched = self._launch("server", theirs.fileno(), pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
                pid, wait = launched.pid, launched.wait
        self.server_pid, self._control = pid, ours
        self._watcher = _thread(lambda: self._watch_server(ours, wait))
        return ours

    def _watch_server(self, control: socket.socket, wait: Callable[[], object]) -> None:
        with contextlib.suppress(OSError), control.makefile("rb") as reports:
            while len(report := reports.read(forkserver.REPORT.size)) == forkserver.REPORT.size:
                serial, pid, status = forkserver.REPORT.unpack(report)
                with self._lock:
                    process = self._running[serial] if status == forkserver.RUNNING else self._running.pop(serial)
                if status == forkserver.RUNNING:
                    process.started(pid)
                else:
                    process.ended(status)
        with self._lock:  # its workers die with it, and the next start makes another
            orphans, self._running = self._running, {}
            self._control = None
            control.close()
        for process in orphans.values():
            process.kill()
            process.ended(-signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            wait()

    def start(self, config: WorkerConfig, number: int, max_samples: int) -> Process:
        serial = next(self._serials)
        scratch = os.path.join(self.scratch, str(serial))
        with writing(scratch):
            os.makedirs(scratch)
            slot = Slot.open(os.path.join(scratch, "slot"), create=True)
        with self._lock:
            process = (self._fork if self._forks else self._spawn)(serial, slot, scratch)
            self._running[serial] = process
        process.send(Greeting(config, number, max_samples, scratch))
        return process

    def _fork(self, serial: int, slot: Slot, scratch: str) -> Process:
        control = self._control or self._start_server(fork=False)
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(control, [serial.to_bytes(8, "little")], [theirs.fileno()])
        return Process(Channel(*forkserver.files_of(ours), cloudpickle.dumps), slot, scratch, self.events)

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

        _thread(watch)
        return process


def _thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
