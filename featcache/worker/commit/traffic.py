"""Shows the supervisor that an upload or a download still moves, however slowly."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
import sys
import threading
import time
from contextlib import suppress

from featcache.worker.protocol import Slot, Stage

_PAUSE = 0.25  # seconds
_TCP_INFO = struct.Struct("120xQQ")  # Linux's, up to the bytes that were acknowledged and those that were received


def watch_traffic(slot: Slot, *, uploads: bool) -> None:
    def watch() -> None:
        while True:
            time.sleep(_PAUSE)
            if uploads and slot.committing:
                slot.traffic = _traffic()
            elif slot.stage == Stage.FETCH:
                traffic = _traffic()
                slot.traffic = traffic and traffic + _written()  # to unpack a download takes time too

    if sys.platform == "linux":
        threading.Thread(target=watch, daemon=True).start()


def _written() -> int:
    with suppress(OSError, ValueError, KeyError), open("/proc/self/io") as file:
        return int(dict(map(str.split, file))["wchar:"])
    return 0


def _traffic() -> int:
    """Over this process's open connections. A socket object would change their blocking mode, so libc is asked."""
    total = 0
    with suppress(OSError, AttributeError):
        getsockopt = ctypes.CDLL(None).getsockopt
        for descriptor in os.listdir("/proc/self/fd"):
            info = ctypes.create_string_buffer(_TCP_INFO.size)
            size = ctypes.c_uint32(_TCP_INFO.size)
            if getsockopt(int(descriptor), socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
                total += sum(_TCP_INFO.unpack(info.raw))
    return total
