"""Elastic builds on five nodes: one ten times slower, one that joins late and, in the long build, one that is killed.

The ideal is the time at which the nodes, each from its launch to its end, would have slept through every sample once.
A build's time runs until its last node has exited, and so includes start-up, indexing and what the killed node lost.
"""

from __future__ import annotations

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import featcache as fc
from benchmarks.bucket import bucket
from benchmarks.elastic_jobs import SECONDS
from benchmarks.report import ROOT, Target, arguments, limit, part, table, targets, work_folder
from tests.builder.elastic import crowd

WORKERS = 2
LATENCY = 0.02
JOBS = {
    "sample": "one sample an input",
    "generator": "generators of 10 samples",
    "Listed": "one input with 90% of the samples",
}


class Machine(NamedTuple):
    slowness: float = 1
    joins: float = 0  # as parts of the ideal time
    leaves: float = 1


class Scenario(NamedTuple):
    ideal: float
    machines: list[Machine]
    limit: float


LONG = Scenario(120, [Machine(), Machine(), Machine(slowness=10), Machine(joins=0.25), Machine(leaves=0.5)], 1.25)
SHORT = Scenario(15, [Machine(), Machine(), Machine(slowness=10), Machine(joins=0.25), Machine()], 1.6)
SCENARIOS = {"long": LONG, "short": SHORT}
USUAL = [("long", "S3", "generator"), ("short", "disk", "sample"), ("short", "S3", "Listed")]


def inputs_of(job: str, samples: int) -> list[object]:
    if job == "sample":
        return list(range(samples))
    small = samples if job == "generator" else samples // 10
    bounds = sorted({*range(0, small, 10), small, samples})
    return [list(pair) for pair in zip(bounds, bounds[1:])]


def build(folder: Path, out: str, job: str, scenario: Scenario) -> tuple[float, float]:
    """The seconds, and the share of samples that were computed again, but for those that a killed node lost."""
    capacity = sum((machine.leaves - machine.joins) / machine.slowness for machine in scenario.machines)
    samples = round(capacity * WORKERS * scenario.ideal / SECONDS)
    folder.mkdir()
    (folder / "inputs.json").write_text(json.dumps(inputs_of(job, samples)))
    command = [sys.executable, "-m", "featcache", "build", f"benchmarks.elastic_jobs:{job}", "--elastic"]
    command += ["--inputs", f"@{folder}/inputs.json", "--out", out, "--workers", str(WORKERS)]
    killed = [number for number, machine in enumerate(scenario.machines) if machine.leaves < 1]
    events = [(machine.joins, number) for number, machine in enumerate(scenario.machines)]
    events += [(scenario.machines[number].leaves, number) for number in killed]

    nodes: dict[int, subprocess.Popen[bytes]] = {}
    began = time.monotonic()
    try:
        for at, number in sorted(events):
            time.sleep(max(0, began + at * scenario.ideal - time.monotonic()))
            if number in nodes:
                nodes[number].send_signal(signal.SIGKILL)
                continue
            own = {
                "NUMBER": number,
                "SLOWNESS": scenario.machines[number].slowness,
                "CALLS": folder / f"{number}.calls",
            }
            with open(folder / f"{number}.log", "wb") as output:
                env = os.environ | {name: str(value) for name, value in own.items()}
                nodes[number] = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
        for number, node in nodes.items():
            if node.wait(10 * scenario.ideal) and number not in killed:
                raise AssertionError((folder / f"{number}.log").read_text())
        seconds = time.monotonic() - began
    finally:
        for node in nodes.values():
            node.kill()

    dataset = fc.open(out)
    served = dataset.__getitems__(range(len(dataset)))
    if [sample["number"] for sample in served] != list(range(samples)):
        raise AssertionError("the cache has other samples than a plain loop gives")
    made = Counter(sample["node"] for sample in served)
    calls = {int(path.stem): len(path.read_text().split()) for path in folder.glob("*.calls")}
    return seconds, sum(count - made[number] for number, count in calls.items() if number not in killed) / samples


def in_a_crowd(folder: Path, count: int, ideal: int) -> list[object]:
    """Of every eight machines, one is slow, one comes late and one is killed. They start over five seconds."""
    kinds = [crowd.Machine(slowness=3), crowd.Machine(joins=ideal / 4), crowd.Machine(dies=ideal / 2)]
    kinds += [crowd.Machine()] * 5
    machines = [kinds[n % 8]._replace(joins=kinds[n % 8].joins + 5 * n / count) for n in range(count)]
    inputs = round(sum((min(ideal, each.dies) - each.joins) / each.slowness for each in machines) / crowd.STEP)
    nodes = crowd.simulate(folder, machines, inputs, 10 * ideal)
    survivors = [node for node in nodes if not node.node.store.is_cut_off]
    committed = [place for node in nodes for place in node.taken[: node.committed]]
    if set(committed) != set(range(inputs)) or not all(node.ending for node in survivors):
        raise AssertionError("the nodes did not finish the build")
    requests = sum((node.node.store.requests for node in nodes), Counter())
    total = sum(requests.values())
    each = [requests[kind] / count for kind in ("writes", "deletions", "listings", "reads")]
    ratio = max(node.ended_at for node in survivors) / ideal
    return [count, f"{ratio:.2f}×", f"{len(committed) / inputs - 1:.1%}", f"{total:,}", total / count, *each]


def report_crowds(counts: list[int], ideal: int) -> None:
    with work_folder("elastic") as folder:
        rows = [in_a_crowd(folder / str(count), count, ideal) for count in counts]
    print(
        f"Larger builds are simulated in virtual time, with the real code for claims and receipts, and an ideal of "
        f"{ideal} s. Of every eight nodes, one is three times slower, one comes late and one is killed. Requests are "
        "counted as S3 would get them, without those for planning, shards and indexing.\n"
    )
    header = ["nodes", "ratio", "computed twice", "requests", "for each node"]
    table([*header, "of them writes", "deletions", "listings", "reads"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--all", action="store_true", help="every job, on a disk and on S3, long and short: 16 minutes")
    args = parser.parse_args()
    cases = list(itertools.product(SCENARIOS, ("disk", "S3"), JOBS)) if args.all else USUAL
    rows, goals = [], []
    with work_folder("elastic") as folder, bucket(folder) as (_, proxy):
        proxy.set(latency=LATENCY)
        for length, place, job in cases[-1:] if args.quick else cases:
            name, scenario = f"{length}-{place}-{job}", SCENARIOS[length]
            out = f"s3://bucket/{name}" if place == "S3" else str(folder / name / "cache")
            with part(name):
                seconds, repeated = build(folder / name, out, job, scenario)
                ratio = seconds / scenario.ideal
                rows.append([scenario.ideal, place, JOBS[job], seconds, f"{ratio:.2f}×", f"{repeated:.1%}"])
                goals.append(Target(f"s, {name}", scenario.ideal, seconds, ratio, at_most=scenario.limit))
                goals.append(limit(f"% computed twice, {name}", 100 * repeated, 5))
    targets(goals)
    print(__doc__.replace("\n\n", "\0").replace("\n", " ").replace("\0", "\n\n").strip(), end=" ")
    print(
        f"Each node has {WORKERS} workers, and a sample sleeps {SECONDS:g} s. The late node comes after a quarter of "
        f"the ideal time, and the kill after half. S3 is a server on loopback with {LATENCY * 1000:g} ms added.\n"
    )
    table(["ideal (s)", "cache on", "job", "took (s)", "ratio", "computed twice"], rows)
    with part("the simulated builds"):
        report_crowds(*(([8, 16], 30) if args.quick else ([16, 256], 120)))


if __name__ == "__main__":
    main()
