"""A running node's heartbeat, for `info`, `index --wait` and `clean`. What is done is never taken from it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from dataclasses import asdict, dataclass, fields, replace

import psutil

from featcache.errors import StorageError
from featcache.format.layout import PROGRESS
from featcache.format.many_files import map_files
from featcache.progress import Status
from featcache.storage import Store
from featcache.units import show_some

_LONGEST_PAUSE = 20  # seconds between beats; the first come sooner
_SILENCE = 600  # seconds without a beat after which a run on another machine counts as dead


@dataclass
class Run:
    id: str
    rank: int
    num_nodes: int  # 0 in an elastic build
    state: str = "running"  # or finished, failed or stopped
    host: str = ""
    pid: int = 0
    born: float = 0.0  # tells its process from a later one with the same id
    started: float = 0.0
    updated: float = 0.0
    computed: int = 0
    skipped: int = 0
    failed: int = 0
    fraction: float = 0.0
    workers: int = 0
    memory: int = 0

    @property
    def path(self) -> str:
        return f"{PROGRESS}/{self.id}.json"

    @property
    def host_name(self) -> str:
        return self.host.partition(" ")[0]

    @property
    def is_live(self) -> bool:
        if self.state != "running":
            return False
        if self.host != _host():
            return time.time() < self.updated + _SILENCE
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 60 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def _host() -> str:
    """Containers may share a host name and still not see each other's processes."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def read_run(store: Store, run: str) -> Run | None:
    """None if it has no heartbeat that can be read."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        found = json.loads(store.read(f"{PROGRESS}/{run}.json", 0, 1 << 16))
        found["id"] = run
        kinds = {"str": str, "int": int, "float": float}
        return Run(**{field.name: kinds[str(field.type)](found[field.name]) for field in fields(Run)})
    return None


def is_live(store: Store, run: str) -> bool:
    found = read_run(store, run)
    return found is not None and found.is_live


def read_runs(store: Store) -> list[Run]:
    """Oldest first."""
    names = [name.removesuffix(".json") for name in store.names(PROGRESS) if name.endswith(".json")]
    runs = [run for run in map_files(store, lambda name: read_run(store, name), names) if run]
    return sorted(runs, key=lambda run: run.started)


def show_runs(runs: list[Run], limit: int = 5) -> str:
    """By their ranks, or where they are elastic, by their hosts."""
    ranks = sorted({run.rank for run in runs if run.num_nodes})
    hosts = sorted({run.host_name for run in runs if not run.num_nodes})
    parts = [f"rank {show_some(ranks, limit=limit)}"] if ranks else []
    parts += [f"elastic nodes on {show_some(hosts, limit=limit)}"] if hosts else []
    return " and ".join(parts)


class Heartbeat:
    """The first beat is written before any shard, so `clean` can never meet a file of a run that it cannot see."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store = store
        self._run = replace(
            run, host=_host(), pid=os.getpid(), born=psutil.Process().create_time(), started=time.time()
        )
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Heartbeat:
        self._write()
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._run.state = "finished" if kind is None else "failed" if issubclass(kind, Exception) else "stopped"
        self._ended.set()
        self._thread.join(2 if kind else None)

    def update(self, status: Status) -> None:
        vars(self._run).update(status._asdict())

    def _beat(self) -> None:
        pause = 1
        ended = False
        while not ended:
            ended = self._ended.wait(pause)
            pause = min(pause + 1, _LONGEST_PAUSE)
            with contextlib.suppress(StorageError):  # the workers meet the same fault, and report it
                self._write()

    def _write(self) -> None:
        self._run.updated = time.time()
        self._store.write(self._run.path, json.dumps(asdict(self._run)).encode())
