"""An S3 server on loopback, behind a proxy that counts requests and can delay them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import ROOT
from featcache.storage import open_store
from tests.storage import servers
from tests.storage.proxy import Proxy


@contextlib.contextmanager
def bucket(folder: Path) -> Iterator[tuple[str, Proxy]]:
    """The server's own endpoint, and the proxy, which is where `s3://bucket` now leads."""
    os.environ["PATH"] += os.pathsep + str(ROOT / ".tools/seaweedfs/bin")
    if not servers.has_seaweedfs():
        sys.exit("This needs SeaweedFS: micromamba create -p .tools/seaweedfs -c conda-forge seaweedfs")
    (folder / "server").mkdir()
    with servers.s3_server(folder / "server") as endpoint, contextlib.closing(Proxy(endpoint)) as proxy:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(servers.s3_variables(proxy.url))
        # The server takes seconds over its first writes, to make room.
        open_store("s3://bucket").write("first", bytes(1 << 20))
        yield endpoint, proxy
