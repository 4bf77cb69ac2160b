"""Train a small regression model on a cache with DistributedDataParallel, and resume it exactly after a stop.

    featcache build jobs/train_ddp.py:toy --out cache/ --inputs jobs/train_ddp.py
    torchrun --nproc-per-node 2 jobs/train_ddp.py cache/ --checkpoint model.pt

Run it again, on any number of processes, and it goes on with the samples that it has not yet trained on.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import featcache as fc
from featcache.torch import loader


def toy(_):
    """A job for trying the script: clouds of 5 to 40 points, whose target is a linear function of their centre."""
    random = np.random.default_rng(0)
    for number in range(2000):
        points = (random.normal(size=3) + random.normal(size=(random.integers(5, 41), 3))).astype("f4")
        target = points.mean(0) @ np.array([1, -2, 3], "f4")
        yield fc.Sample(data={"points": points, "target": target}, tags={"log": f"log{number // 50}"})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 1)

    def forward(self, points, mask):
        """(B,) from padded points (B, N, 3) and their mask (B, N)."""
        centre = (points * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(centre)[:, 0]


def squared_errors(model, batch, device):
    batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
    return (model(batch["points"], batch["points_mask"]) - batch["target"]) ** 2


@torch.no_grad()
def validate(model, batches, device):
    """The mean error over every sample, and their count. Ranks differ in their batches, so they meet at the end."""
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for batch in batches:
        errors = squared_errors(model, batch, device)
        sums[0] += errors.sum()
        sums[1] += len(errors)
    dist.all_reduce(sums)
    return float(sums[0] / sums[1]), int(sums[1])


def save(path, **state):
    """One rank's state serves all. Replacing the file keeps the last checkpoint whole if the job dies meanwhile."""
    if dist.get_rank() == 0:
        torch.save(state, f"{path}.new")
        os.replace(f"{path}.new", path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("--checkpoint", type=Path, default=Path("model.pt"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    parser.add_argument("--workers", type=int, default=2, help="for each process")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    parser.add_argument("--stop-after", type=int, help="save and stop at this step, as before a time limit")
    args = parser.parse_args()

    gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpu else "gloo")
    say = print if dist.get_rank() == 0 else lambda *_: None

    parts = fc.open(args.cache).split({"train": 0.9, "val": 0.1}, by="log", seed=0)
    train = loader(parts["train"], args.batch_size, shuffle=True, num_workers=args.workers, pin_memory=gpu)
    val = loader(parts["val"], args.batch_size, shuffle=False, num_workers=args.workers, pin_memory=gpu)

    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    step = 0
    if args.checkpoint.exists():
        state = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        train.load_state_dict(state["loader"])
        step = state["step"]
        say(f"resumed at step {step}")
    parallel = DistributedDataParallel(model)

    def checkpoint():
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": train.state_dict()}
        save(args.checkpoint, step=step, **states)

    for epoch in range(train.epoch, args.epochs):
        for batch in train:
            optimizer.zero_grad()
            squared_errors(parallel, batch, device).mean().backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0 or step == args.stop_after:
                checkpoint()
            if step == args.stop_after:
                say(f"stopped at step {step}")
                return
        # The bare model: DistributedDataParallel's forward may wait for ranks that have no batch left.
        loss, count = validate(model, val, device)
        say(f"epoch {epoch}: loss {loss:.6f} on {count} samples")
        checkpoint()


if __name__ == "__main__":
    try:
        main()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
