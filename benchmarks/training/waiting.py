"""The share of its time that a training loop with a fixed step waits for data, from warm, cold and S3 caches."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from benchmarks.bucket import bucket
from benchmarks.peers import fresh, pages, workloads
from benchmarks.peers.adapters import BATCH, Adapter, Featcache, LitData, Streaming
from benchmarks.peers.hosts import prepare_environment
from benchmarks.report import arguments, log, part, table, work_folder
from benchmarks.training.loop import STEP, Epoch, train
from tests.storage import servers

LATENCY = 0.02
WARM, COLD, S3 = "warm: in the page cache", "cold: on the disk", f"on S3, {LATENCY * 1e3:.0f} ms away"
# Waiting for a bucket needs no core, so more workers than cores may help there.
WORKERS = {WARM: (0, 2), COLD: (0, 2), S3: (0, 2, 4)}
QUICK = {WARM: (0,), COLD: (2,), S3: (0, 2)}


def url_of(adapter: Adapter) -> str:
    return f"s3://bucket/{adapter.folder.name}"


def upload(adapter: Adapter, endpoint: str) -> None:
    client = servers.s3_client(endpoint)
    for path in pages.files(adapter.folder):
        client.put_object(Bucket="bucket", Key=str(path.relative_to(adapter.folder.parent)), Body=path.read_bytes())


def best_epoch(adapter: Adapter, place: str, counts: tuple[int, ...], local: Path) -> tuple[int, Epoch]:
    """The number of workers with which the epoch ends soonest, and that epoch."""
    epochs = {}
    for workers in counts:
        with part(f"{adapter.name}, {place}, {workers} workers"):
            shutil.rmtree(local, ignore_errors=True)
            local.mkdir()
            os.sync()
            if place == WARM:
                pages.load(adapter.folder)
            if place == COLD:
                pages.make_cold(adapter.folder)
            epochs[workers] = Epoch(
                *fresh.run(train, adapter, workers, url_of(adapter) if place == S3 else None, local)
            )
            log(f"{epochs[workers].share:.1%} of waiting, with {epochs[workers].first:.2f} s to the first batch")
    return min(epochs.items(), key=lambda item: item[1].waited)


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    adapters, cells = [], {}
    with work_folder("waiting") as folder, contextlib.ExitStack() as stack:
        prepare_environment(folder)
        workload = workloads.make("vector", folder / "source", 8 if quick else 64, 64)
        workload = workload.repeated(2560 if quick else 20_480)
        for library in (Featcache, LitData, Streaming):
            with part(f"writing {library.name}"):
                fresh.run(fresh.write, adapter := library(workload, folder / library.__name__))
                adapters.append(adapter)
        for place, counts in WORKERS.items():
            with part(place):
                if place == S3:
                    endpoint, proxy = stack.enter_context(bucket(folder))
                    for adapter in adapters:
                        upload(adapter, endpoint)
                    proxy.set(latency=LATENCY)
                for adapter in adapters:
                    with contextlib.suppress(ValueError):  # Every epoch has failed, and has said so.
                        workers, epoch = best_epoch(adapter, place, QUICK[place] if quick else counts, folder / "local")
                        cells[adapter, place] = f"**{epoch.share:.1%}** ({epoch.first:.2f} s, {workers})"
    rows = ([adapter.name, *(cells.get((adapter, place)) for place in WORKERS)] for adapter in adapters)
    table(["**time spent waiting** (first batch, workers)", *WORKERS], rows)
    print(
        f"One shuffled epoch of {len(workload):,} vector samples ({workload.gigabytes:.1f} GB), in batches of {BATCH}. "
        f"A step sleeps {STEP * 1e3:.0f} ms, so the loop asks for {BATCH / STEP:,.0f} samples a second. The share "
        "includes opening and the wait for the first batch, but no imports. Each library ran once with no workers, "
        "once with 2 and, on S3, once with 4. The epoch with the least waiting is shown.\n"
    )


if __name__ == "__main__":
    main()
