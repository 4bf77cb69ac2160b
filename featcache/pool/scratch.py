"""A build's temporary folder. Its name says whose it is, so that a later build can remove what a killed one left."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile

import psutil

from featcache.storage.local import writing


def make_scratch() -> str:
    prefix = "featcache-"
    if machine := _machine():
        _remove_abandoned(machine)
        prefix += f"{machine}-{os.getpid()}-"
    with writing(tempfile.gettempdir()):
        return tempfile.mkdtemp(prefix=prefix)


def _machine() -> str:
    """Equal only where a process id means the same process. Machines and containers may share one TMPDIR."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return hashlib.sha256(f"{boot.read()}{os.readlink('/proc/self/ns/pid')}".encode()).hexdigest()[:12]
    except OSError:
        return ""


def _remove_abandoned(machine: str) -> None:
    own = re.compile(rf"featcache-{machine}-(\d{{1,9}})-\w+")
    with contextlib.suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if (found := own.fullmatch(entry.name)) and not psutil.pid_exists(int(found[1])):
                shutil.rmtree(entry.path, ignore_errors=True)
