"""Train a small motion forecaster on the `av2` recipe's batches.

    featcache build av2 --inputs argoverse2/train --out av2-train --set agents=history --set map_details=true
    python jobs/train_av2.py av2-train

Each agent's history and each lane becomes a token. The target's token attends to them all, and gives six futures.
"""

import argparse
import itertools

import torch
from torch import nn

import featcache as fc
from featcache.torch import loader

AGENTS = ["history", "history_valid", "types", "future", "future_valid"]
LANES = ["lane_boundaries", "lane_marks"]
WIDTH, MODES, FUTURE = 64, 6, 60
SCALE = 20  # metres that count as 1


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


class Forecaster(nn.Module):
    def __init__(self, lane_points):
        super().__init__()
        self.history = mlp(50 * 6, WIDTH)
        self.kind = nn.Embedding(10, WIDTH)
        self.boundary = mlp(lane_points * 2, WIDTH)
        self.mark = nn.Embedding(15, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.head = mlp(WIDTH, MODES * (FUTURE * 2 + 1))

    def forward(self, batch):
        """The target's futures (B, MODES, 60, 2) in metres, and their scores (B, MODES)."""
        states = torch.cat([batch["history"] / SCALE, batch["history_valid"][..., None]], -1)
        agents = self.history(states.flatten(2)) + self.kind(batch["types"])
        sides = self.boundary(batch["lane_boundaries"][..., :2].flatten(3) / SCALE) + self.mark(batch["lane_marks"])
        tokens = torch.cat([agents, sides.mean(2)], 1)
        is_padding = ~torch.cat([batch["history_mask"], batch["lane_boundaries_mask"]], 1)
        target = agents[:, :1]
        context, _ = self.attention(target, tokens, tokens, key_padding_mask=is_padding)
        modes = self.head(target + context).view(len(tokens), MODES, -1)
        return modes[..., 1:].unflatten(-1, (FUTURE, 2)) * SCALE, modes[..., 0]


def losses(futures, scores, batch):
    """Only the nearest future is trained, and the scores learn to pick it. The first loss is minADE in metres."""
    truth, valid = batch["future"][:, :1, :, :2], batch["future_valid"][:, :1]
    errors = ((futures - truth).norm(dim=-1) * valid).sum(-1) / valid.sum(-1).clamp(min=1)
    least, nearest = errors.min(1)
    return least.mean(), nn.functional.cross_entropy(scores, nearest)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    ds = fc.open(args.cache, features=AGENTS + LANES)
    if not ds[0]["future_valid"].any():
        parser.error(f"{args.cache} has no futures to learn from. Is it the test split?")
    # Naming the ragged axis gives a mask even where all the samples of a small cache have one shape.
    batches = loader(ds, args.batch_size, shuffle=True, pad={"history": 0, "lane_boundaries": 0})
    model = Forecaster(lane_points=ds[0]["lane_boundaries"].shape[2])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    for step, batch in enumerate(itertools.islice(epochs, args.steps)):
        distance, choice = losses(*model(batch), batch)
        optimizer.zero_grad()
        (distance + choice).backward()
        optimizer.step()
        print(f"step {step}: minADE {distance.item():.3f} m")


if __name__ == "__main__":
    main()
