"""From driving logs to a trained model, in a few seconds and with no data to download.

    python jobs/demo.py [FOLDER]

Writes synthetic logs and maps in nuPlan's format to FOLDER/logs and FOLDER/maps, builds them into FOLDER/cache as
two nodes, indexes the cache, and trains a tiny planner on planTF's feature. A second run finds the work done and goes
straight to training.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from make_nuplan_map import write_logs_and_maps

import featcache as fc
from featcache.torch import loader

NODES = 2
EPOCHS = 5
RED = 2  # among planTF's lights
SETTINGS = ["native=trajectory,agents,plantf", "plantf_radius=50", "plantf_max_agents=4", "plantf_float32=true"]


def start(*arguments, **variables):
    """Show a featcache command as one would type it, and start it."""
    arguments = list(map(str, arguments))
    print(
        "$", *(f"{name}={value}" for name, value in variables.items()), "featcache", shlex.join(arguments), flush=True
    )
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen([sys.executable, "-m", "featcache", *arguments], env=environment)


def finish(*commands):
    if any([command.wait() for command in commands]):  # noqa: C419 (wait for all, even after a failure)
        sys.exit("The demo stopped, because that command failed.")
    print()


def make_data(logs, maps):
    if logs.exists() != maps.exists():
        sys.exit(f"Only one of {logs} and {maps} is there. Give the demo another folder, or delete {logs.parent}.")
    if not logs.exists():
        logs.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=logs.parent) as scratch:  # so that Ctrl-C leaves no half of a log
            for made, place in zip(write_logs_and_maps(scratch, logs=4, agents=24), (logs, maps)):
                made.rename(place)
    print(f"{logs} holds {len(list(logs.glob('*.db')))} synthetic logs in nuPlan's format, and {maps} their maps.\n")


def build(logs, maps, cache):
    """On a cluster, each of these runs on a machine of its own. They never talk to each other."""
    command = ["build", "nuplan", "--inputs", logs, "--out", cache, "--set", f"map_root={maps}", *SETTINGS]
    finish(*[start(*command, "--workers", 1, NUM_NODES=NODES, NODE_RANK=rank) for rank in range(NODES)])
    finish(start("index", cache))


class Planner(torch.nn.Module):
    """The ego's next 8 s, from its state and the lanes around it."""

    def __init__(self):
        super().__init__()
        self.lane = torch.nn.Sequential(torch.nn.Linear(4 * 2 + 2, 32), torch.nn.ReLU())
        self.head = torch.nn.Sequential(torch.nn.Linear(32 + 7, 64), torch.nn.ReLU(), torch.nn.Linear(64, 80 * 2))

    def forward(self, state, road):
        centres = road["point_position"][:, :, 0, ::5].flatten(2) / 50  # (batch, lanes, 4 points * 2)
        flags = torch.stack([road["polygon_on_route"], road["polygon_tl_status"] == RED], dim=2)
        is_lane = road["valid_mask"].any(dim=2, keepdim=True)  # False where the loader has padded
        lanes = self.lane(torch.cat([centres, flags], dim=2)) * is_lane
        return 10 * self.head(torch.cat([lanes.amax(dim=1), state], dim=1)).view(-1, 80, 2)


def train(cache):
    """Validates on a log, and so a city, that training never sees."""
    dataset = fc.open(cache, features=["plantf"])
    print(dataset)
    *seen, unseen = sorted(dataset.tag("log").unique().to_pylist())
    training = loader(dataset.filter(log=seen), 64, shuffle=True)
    validation = loader(dataset.filter(log=unseen), 256)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Planner()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def errors(batch):
        """Each sample's mean distance from the path that was driven, in metres."""
        scene = batch["plantf"]
        driven = scene["agent"]["target"][:, 0, :, :2]  # the ego is the first agent
        return (model(scene["current_state"], scene["map"]) - driven).norm(dim=2).mean(dim=1)

    for epoch in range(EPOCHS + 1):
        for batch in training if epoch else ():
            optimizer.zero_grad()
            errors(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            error = torch.cat([errors(batch) for batch in validation]).mean()
        print(f"after {epoch * len(training):3} steps: {error:4.1f} m from the driven path, on a held-out log")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("demo"), help="default: demo")
    folder = parser.parse_args().folder
    make_data(folder / "logs", folder / "maps")
    build(folder / "logs", folder / "maps", folder / "cache")
    train(folder / "cache")


if __name__ == "__main__":
    main()
