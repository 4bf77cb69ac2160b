"""From driving logs to a trained model, in a few seconds and with no data to download.

    python jobs/demo.py [FOLDER]

Writes synthetic logs in nuPlan's format to FOLDER/logs, builds them into FOLDER/cache as two nodes, indexes the
cache, and trains a tiny planner from it. A second run finds the work done and goes straight to training.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from make_nuplan_logs import write_logs

import featcache as fc
from featcache.torch import loader

NODES = 2
EPOCHS = 5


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


def make_logs(logs):
    if not logs.exists():
        logs.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=logs.parent) as scratch:  # so that Ctrl-C leaves no half of a log
            write_logs(Path(scratch, "logs"), logs=4, agents=24)
            Path(scratch, "logs").rename(logs)
    print(f"{logs} holds {len(list(logs.glob('*.db')))} synthetic logs in nuPlan's format.\n")


def build(logs, cache):
    """On a cluster, each of these runs on a machine of its own. They never talk to each other."""
    command = ["build", "nuplan", "--inputs", logs, "--out", cache, "--workers", 1]
    finish(*[start(*command, NUM_NODES=NODES, NODE_RANK=rank) for rank in range(NODES)])
    finish(start("index", cache))


def ego_only(sample):
    return {"past": sample["generic_agents"]["ego"][0], "future": sample["trajectory"]["data"][:, :2]}


def train(cache):
    """Predict the ego's next 8 s from its last 1.5 s, and validate on a log that training never sees."""
    dataset = fc.open(cache, features=["generic_agents", "trajectory"], transform=ego_only)
    print(dataset)
    *seen, unseen = sorted(dataset.tag("log").unique().to_pylist())
    training = loader(dataset.filter(log=seen), 64, shuffle=True, stack=["past", "future"])
    validation = loader(dataset.filter(log=unseen), 256, stack=["past", "future"])

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(5 * 7, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16 * 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def errors(batch):
        """Each sample's mean distance from the path that was driven, in metres."""
        return (10 * model(batch["past"]).view(-1, 16, 2) - batch["future"]).norm(dim=2).mean(dim=1)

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
    make_logs(folder / "logs")
    build(folder / "logs", folder / "cache")
    train(folder / "cache")


if __name__ == "__main__":
    main()
