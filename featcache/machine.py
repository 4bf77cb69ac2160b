"""The cores and the memory that this process may really use."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")


def usable_cores(local_processes: int = 1) -> int:
    """The least of the affinity, the cgroups' quotas and Slurm's grant, as one of `local_processes` that share them."""
    mine = _affinity(0)
    # A launcher that bound each process has divided already, so only the set they were all cut from is shared out.
    granted = _slurm("CPUS_ON_NODE")
    pool = granted or max(mine, _affinity(os.getppid()))
    shares = [mine, pool // local_processes, _slurm("CPUS_PER_TASK") or mine]
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            shares.append(math.ceil(int(words[0]) / int(words[1])) // _sharers(group, local_processes))
    return max(1, min(shares))


def memory_limit(local_processes: int = 1) -> int:
    """This process's part, in bytes, of the tightest limit, or else of the physical memory."""
    limits = [limit // _sharers(group, local_processes) for group, limit in _memory_limits()]
    return min([*limits, _granted_memory() // local_processes])


def usable_memory(local_processes: int = 1) -> int:
    """Bytes that this process and its children may hold in all, given what others hold now. It has no safety margin."""
    ours = _held(local_processes)
    shares = [_granted_memory() // local_processes, (psutil.virtual_memory().available + ours) // local_processes]
    for group, limit in _memory_limits():
        others = max(0, _unreclaimable(group) - ours)
        shares.append((limit - others) // _sharers(group, local_processes))
    return max(0, int(min(shares)))


def _affinity(pid: int) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(pid))
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # Windows has this one, and macOS neither
        return len(psutil.Process(pid or None).cpu_affinity() or ()) or 1
    return (os.cpu_count() or 1) if pid == 0 else 1


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "").strip()
    return int(value) if value.isdecimal() else 0


def _granted_memory() -> int:
    """Slurm's grant on this node, which not every cluster enforces with a cgroup. It counts in MiB, and 0 means all."""
    cpus = _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or 1
    granted = (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus) << 20
    physical = int(psutil.virtual_memory().total)
    return min(granted or physical, physical)


def _held(local_processes: int) -> int:
    """Private, anonymous bytes of this process tree and of the launcher's other ranks, which have their own part."""
    me = psutil.Process()
    processes = {me}
    with contextlib.suppress(OSError, psutil.Error):
        top = me.parent() if local_processes > 1 else me
        processes.update((top or me).children(recursive=True))
    total = 0
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):
            info = process.memory_full_info()
            total += min(info.uss, info.rss - getattr(info, "shared", 0))
    return total


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in _cgroups("memory"):
        words = [_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits = [int(word) for word in words if word.isdigit()]
        # In version 1 this tells of ancestors that a container cannot see.
        if inherited := _statistics(group).get("hierarchical_memory_limit"):
            limits.append(inherited)
        if limits:
            yield group, min(limits)


def _unreclaimable(group: Path) -> int:
    """A cgroup's use, less the page cache, which the kernel drops before it kills."""
    used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
    stats = _statistics(group)
    cache = sum(stats.get(f"total_{n}", stats.get(n, 0)) for n in ("active_file", "inactive_file", "slab_reclaimable"))
    return int(used) - cache if used.isdigit() else 0


def _statistics(group: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", _read(group / "memory.stat"), re.M)}


def _sharers(group: Path, local_processes: int) -> int:
    """How many ranks a cgroup holds: all of this machine's, unless it is one Slurm task's own."""
    return 1 if re.fullmatch(r"task_\d+", group.name) else local_processes


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in both versions. There are none off Linux."""
    paths = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(_PROC / "cgroup"), re.M):
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) \S+ (\S+)$", _read(_PROC / "mountinfo"), re.M)
    for root, mount, version, options in mounts:
        if version in paths and (version == "cgroup2" or controller in options.split(",")):
            root, mount = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text) for text in (root, mount))
            # A container mounts its own cgroup as the top, while the path may still be the host's.
            below = paths[version].relative_to(root).parts if paths[version].is_relative_to(root) else ()
            for depth in range(1 if ".." in below else len(below) + 1):
                yield Path(mount, *below[:depth])


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
