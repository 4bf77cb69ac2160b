"""A running node's heartbeat, for `info`, `index --wait` and `clean`. What is done is never taken from it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from dataclasses import asdict, dataclass, fields

import psutil

from featcache.errors import StorageError
from featcache.format.layout import PROGRESS
from featcache.progress import Status
from featcache.storage import Store

_LONGEST_PAUSE = 20  # seconds between beats; the first come sooner
_SILENCE = 600  # seconds without a beat after which a run on another machine counts as dead


@dataclass
class Run:
    id: str
    rank: int
    num_nodes: int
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


def read_runs(store: Store) -> list[Run]:
    """Oldest first."""
    runs = []
    for entry in store.entries(PROGRESS):
        if entry.name.endswith(".json"):
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
                found = json.loads(store.read(f"{PROGRESS}/{entry.name}", 0, 1 << 16))
                found["id"] = entry.name.removesuffix(".json")
                kinds = {"str": str, "int": int, "float": float}
                runs.append(Run(**{field.name: kinds[str(field.type)](found[field.name]) for field in fields(Run)}))
    return sorted(runs, key=lambda run: run.started)


class Heartbeat:
    """The first beat is written before any shard, so `clean` can never meet a file of a run that it cannot see."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run, self._ended = store, run, threading.Event()
        run.host, run.pid, run.born, run.started = _host(), os.getpid(), psutil.Process().create_time(), time.time()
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
