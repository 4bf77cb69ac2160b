"""Whether a process that has imported a job is safe to fork, and what a forked one must put right. Linux only."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import sys
import threading
import warnings

_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator, which prepares for a fork
_GPU_RUNTIMES = ("/dev/nvidia-uvm", "/dev/kfd")  # NVML, which survives a fork, opens neither


def _descriptors() -> dict[int, str]:
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


_INHERITED = _descriptors()  # this module is imported before any job


def is_forced() -> bool:
    return os.environ.get("FEATCACHE_START") == "force-fork"


def opened_since_start() -> dict[int, str]:
    return {number: target for number, target in _descriptors().items() if _INHERITED.get(number) != target}


def _mode(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def hazard(ours: int | None = None) -> str | None:
    """What the job's import did that no fork survives. `ours` is a descriptor of featcache's own."""
    opened = {number: target for number, target in opened_since_start().items() if number != ours}
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if (cuda and cuda.is_initialized()) or any(target.startswith(_GPU_RUNTIMES) for target in opened.values()):
        return "started CUDA"
    if threads := _threads():
        return f"started threads ({threads})"
    for number, target in opened.items():
        if target.startswith("socket:") and _is_conversation(number):
            return "opened a connection"
        if target == "anon_inode:[eventpoll]":
            return "made an event loop"
        if target.startswith("pipe:") and _mode(number) & os.O_ACCMODE != os.O_WRONLY:
            return "opened a pipe"
    return None


def _is_conversation(descriptor: int) -> bool:
    """Workers that shared it would read each other's answers. A log's datagrams get none."""
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        return copy.type != socket.SOCK_DGRAM


def _thread_names() -> dict[int, str]:
    names = {}
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names[int(task)] = file.read().strip()
    # tqdm's monitor only redraws bars.
    idle = [thread.native_id for thread in threading.enumerate() if type(thread).__name__ == "TMonitor"]
    own = [threading.get_native_id(), *idle]
    return {task: name for task, name in names.items() if task not in own and name not in _HARMLESS_THREADS}


def _threads() -> str:
    """A fork keeps none of a pool's threads, and the pool's next use waits for them for ever."""
    if _thread_names():  # a pool that is ready for a fork, as OpenBLAS's is, ends its threads before one
        if not (pid := fork()):
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    pythons = {thread.native_id: thread.name for thread in threading.enumerate()}
    with open("/proc/self/comm") as file:
        unnamed = file.read().strip()
    names = [pythons.get(task, "native" if name == unnamed else name) for task, name in _thread_names().items()]
    return ", ".join(sorted({name.rstrip("0123456789-_ ") or name for name in names})[:3])


def fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which have been looked at
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)  # JAX's, of the same
        return os.fork()


def files_to_reopen() -> list[int]:
    """Forked processes share each open file's offset, so one's seek would move another's read."""
    found = []
    for number in opened_since_start():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(number).st_mode) and _mode(number) & os.O_ACCMODE != os.O_WRONLY:
                found.append(number)
    return found


def reopen(descriptors: list[int]) -> None:
    """Give each file an offset of its own, at the same place, since its buffers rely on that. Deleted ones too."""
    for number in descriptors:
        own = os.open(f"/proc/self/fd/{number}", _mode(number) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK))
        os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number, inheritable=os.get_inheritable(number))
        os.close(own)
