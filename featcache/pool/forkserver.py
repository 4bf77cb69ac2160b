"""The process that workers fork from. It has imported the job and done nothing else, so they share the import.

Where there is no fork, each worker starts here as a new process instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from typing import IO, NoReturn

from featcache.causes import cause_of
from featcache.errors import UsageError
from featcache.format.chunks.codec import blosc
from featcache.job.ship import load_job
from featcache.job.stages import Stages
from featcache.worker.protocol import Channel, Fatal, WorkerChannel
from featcache.worker.worker import serve

REPORT = struct.Struct("<qqq")  # a worker's serial number, its process id, and its exit status or RUNNING
RUNNING = 1 << 32
_PR_SET_PDEATHSIG = 1


def files_of(connection: socket.socket) -> tuple[IO[bytes], IO[bytes]]:
    """A reader and a writer, which keep the socket open."""
    with connection:
        return connection.makefile("rb"), connection.makefile("wb")


def run(stages: Stages | UsageError, control: socket.socket, scratch: str) -> NoReturn:
    """Fork a worker for each socket that arrives. When the supervisor is gone, however it went, end them all."""
    workers: dict[int, int] = {}
    try:
        os.setpgid(0, 0)  # Ctrl-C is the supervisor's to answer
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        blosc()
        gc.freeze()  # a collection in a worker would copy every page that holds an object
        while True:
            ready = select.select([control, woken], [], [])[0]
            if woken in ready:
                woken.recv(4096)
                _reap(workers, control)
            if control in ready:
                serial, descriptors, _, _ = socket.recv_fds(control, 8, 1)
                if not descriptors:
                    break
                pid = _fork(stages, descriptors[0], [control, woken, wake])
                workers[pid] = int.from_bytes(serial, "little")
                control.sendall(REPORT.pack(workers[pid], pid, RUNNING))
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        for pid in workers:
            kill_group(pid)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _reap(workers: dict[int, int], control: socket.socket) -> None:
    for pid in list(workers):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # whatever the job started
            control.sendall(REPORT.pack(workers.pop(pid), pid, os.waitstatus_to_exitcode(status)))


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have its own group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _fork(stages: Stages | UsageError, descriptor: int, inherited: list[socket.socket]) -> int:
    parent, pid = os.getpid(), os.fork()
    if pid:
        os.close(descriptor)
        return pid
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for connection in inherited:
            connection.close()
        os.setpgid(0, 0)
        os.set_inheritable(descriptor, False)
        _die_with(parent)
        _reseed()
        _start(stages, Channel(*files_of(socket.socket(fileno=descriptor))))
    finally:
        os._exit(1)


def _die_with(parent: int) -> None:
    """Even in the midst of a call that holds the interpreter's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def _reseed() -> None:
    """Forked workers would otherwise all draw the same random numbers."""
    if legacy := sys.modules.get("numpy.random"):
        legacy.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _start(stages: Stages | UsageError, channel: WorkerChannel) -> NoReturn:
    if isinstance(stages, UsageError):
        channel.send(Fatal(stages))
        os._exit(1)
    serve(stages, channel)


def _load(file: str) -> Stages | UsageError:
    try:
        with open(file, "rb") as pickled:
            return Stages(load_job(pickled.read()))
    except BaseException as error:
        advice = "Put it in a file that a new Python process can import."
        return UsageError(f"The workers cannot load the job. {advice}\n{cause_of(error).text}")


def main(job_file: str, role: str, number: str) -> NoReturn:
    """In a new interpreter. `number` is the fork server's socket, or the process id of a worker's parent."""
    if role == "server":
        os.set_inheritable(int(number), False)
        run(_load(job_file), socket.socket(fileno=int(number)), os.path.dirname(job_file))
    _die_with(int(number))
    channel: WorkerChannel = Channel(open(os.dup(0), "rb"), open(os.dup(1), "wb"))  # noqa: SIM115
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # what the job prints must stay out of the channel
    _start(_load(job_file), channel)
