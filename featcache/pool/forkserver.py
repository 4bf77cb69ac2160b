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

from featcache.errors import UsageError
from featcache.format.chunks.codec import blosc
from featcache.job.generators import Generator, find_generators
from featcache.job.stages import Stages
from featcache.pool import hazards, parcel
from featcache.worker.channel import Channel, WorkerChannel
from featcache.worker.protocol import Fatal

REPORT = struct.Struct("<qqq")  # a worker's serial number, its process id, and its exit status or RUNNING
RUNNING = 1 << 32
_PR_SET_PDEATHSIG = 1


def files_of(connection: socket.socket) -> tuple[IO[bytes], IO[bytes]]:
    """A reader and a writer, which keep the socket open."""
    with connection:
        return connection.makefile("rb"), connection.makefile("wb")


def run(stages: Stages | None, control: socket.socket, scratch: str) -> NoReturn:
    """Fork a worker for each socket that arrives. When the supervisor is gone, however it went, end them all.

    First the supervisor sends two bytes: when the job may be loaded, and when workers are needed. The answer is a
    line that says why no fork is safe, or an empty one. With `stages`, this process is a fork of the supervisor.
    """
    workers: dict[int, int] = {}
    try:
        os.setpgid(0, 0)  # Ctrl-C is the supervisor's to answer
        signal.signal(signal.SIGTERM, lambda *_: None)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        job = _prepared(stages, control, scratch)
        files = hazards.files_to_reopen()
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        blosc()
        generators = find_generators()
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
                pid = _fork(job, descriptors[0], [control, woken, wake], files, generators)
                workers[pid] = int.from_bytes(serial, "little")
                control.sendall(REPORT.pack(workers[pid], pid, RUNNING))
    except ConnectionError:
        pass
    except BaseException:
        if not _is_abandoned(control):  # else another build may have removed the scratch folder
            traceback.print_exc()
    finally:
        for pid in workers:
            kill_group(pid)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _is_abandoned(control: socket.socket) -> bool:
    poll = select.poll()
    poll.register(control, select.POLLHUP)
    return bool(poll.poll(0))


def _prepared(stages: Stages | None, control: socket.socket, scratch: str) -> Stages | UsageError:
    def wait() -> None:
        if not control.recv(1):
            raise ConnectionError

    wait()
    parcel.take_sources(scratch)
    job = stages or parcel.take_job(scratch)
    wait()
    hazard = None
    if stages is None:
        job = parcel.take_values(scratch, job)
    job = parcel.take_rows(scratch, job)
    if stages is None or stages.dataset is not None:
        hazard = None if hazards.is_forced() else hazards.hazard(ours=control.fileno())
    control.sendall(f"{hazard or ''}\n".encode())
    if hazard:
        os._exit(0)
    return job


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


def _fork(
    stages: Stages | UsageError,
    descriptor: int,
    inherited: list[socket.socket],
    files: list[int],
    generators: list[Generator],
) -> int:
    parent = os.getpid()
    pid = hazards.fork()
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
        hazards.reopen(files)
        _start(stages, Channel(*files_of(socket.socket(fileno=descriptor))), generators)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, even in a call that holds the interpreter's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def _start(stages: Stages | UsageError, channel: WorkerChannel, generators: list[Generator]) -> NoReturn:
    if isinstance(stages, UsageError):
        channel.send(Fatal(stages))
        os._exit(1)
    from featcache.worker.worker import serve  # preloaded, as one of WORKERS_MODULES

    serve(stages, channel, generators)


def main(scratch: str, role: str, number: str) -> NoReturn:
    """In a new interpreter. `number` is the fork server's socket, or the process id of a worker's parent."""
    if role == "server":
        os.set_inheritable(int(number), False)
        run(None, socket.socket(fileno=int(number)), scratch)
    _die_with(int(number))
    channel: WorkerChannel = Channel(open(os.dup(0), "rb"), open(os.dup(1), "wb"))  # noqa: SIM115
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # what the job prints must stay out of the channel
    parcel.take_sources(scratch)
    job = parcel.take_values(scratch, parcel.take_job(scratch))
    _start(parcel.take_rows(scratch, job), channel, find_generators())
