"""Train a small detector on the `kitti` recipe's batches, pasting in objects from the object database.

    featcache build kitti --inputs @kitti/ImageSets/train.txt --out kitti-frames --set camera_view=true
    featcache build kitti --inputs @kitti/ImageSets/train.txt --out kitti-objects --set objects=true
    python jobs/train_kitti.py kitti-frames kitti-objects

The model sees a grid from above, and marks the cell of each object's centre with its class and its box.
"""

import argparse
import functools
import itertools

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn

import featcache as fc
from featcache.torch import loader

WANTED = [15, 10, 10]  # objects in a frame after pasting, for the recipe's first classes: Car, Pedestrian, Cyclist
NAMES = ["Car", "Pedestrian", "Cyclist"]
CELL, CELLS = 0.8, 96  # metres, and cells along each side
CORNER = torch.tensor([0, -CELL * CELLS / 2])


def inside(points, box):
    """Which of the points lie in the box."""
    x, y, z = (points[:, :3] - box[:3]).T
    cos, sin = np.cos(box[6]), np.sin(box[6])
    return (abs(cos * x + sin * y) <= box[3] / 2) & (abs(cos * y - sin * x) <= box[4] / 2) & (abs(z) <= box[5] / 2)


def may_touch(box, others):
    """Whether the circle round the box, seen from above, meets that of another."""
    reach = (np.hypot(box[3], box[4]) + np.hypot(others[:, 3], others[:, 4])) / 2
    return (np.hypot(*(others[:, :2] - box[:2]).T) < reach).any()


def paste(frame, databases):
    """The frame with objects from other frames, each where it was recorded. `databases` has a view for each class."""
    points, boxes, labels = frame["points"], frame["boxes"], frame["labels"]
    for label, database in enumerate(databases):
        missing = max(WANTED[label] - (labels == label).sum(), 0)
        # The loader gives each of its workers another seed for torch.
        for row in torch.randperm(len(database))[:missing].tolist():
            drawn = database[row]
            if not may_touch(drawn["box"], boxes):
                points = np.concatenate([points[~inside(points, drawn["box"])], drawn["points"]])
                boxes, labels = np.vstack([boxes, drawn["box"]]), np.append(labels, label)
    return {"points": points, "boxes": boxes, "labels": labels}


def cells_of(xy, mask):
    """For places (B, N, 2): which lie on the grid, and of those the sample and the cell's x and y number."""
    cells = ((xy - CORNER) / CELL).floor()
    on_grid = mask & ((cells >= 0) & (cells < CELLS)).all(-1)
    return on_grid, on_grid.nonzero()[:, 0], *cells[on_grid].long().T


class Detector(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.point = nn.Sequential(nn.Linear(4, width), nn.ReLU())
        self.grid = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, len(NAMES) + 8, 5, padding=2),
        )
        nn.init.constant_(self.grid[-1].bias[: len(NAMES)], -4)  # nearly all cells are empty

    def forward(self, points, mask):
        """(B, CELLS, CELLS, classes + 8). The pillars are made here, since pasting has changed the points."""
        on_grid, sample, x, y = cells_of(points[..., :2], mask)
        kept = points[on_grid]
        features = self.point(torch.cat([(kept[:, :2] - CORNER) % CELL, kept[:, 2:]], 1))
        pillar = ((sample * CELLS + x) * CELLS + y)[:, None].expand_as(features)
        grid = features.new_zeros(len(points) * CELLS**2, features.shape[1]).scatter_reduce(0, pillar, features, "amax")
        return self.grid(grid.view(len(points), CELLS, CELLS, -1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def loss_of(output, batch):
    """The loss for each object, and how many there are."""
    on_grid, sample, x, y = cells_of(batch["boxes"][..., :2], batch["boxes_mask"] & (batch["labels"] < len(NAMES)))
    boxes, scores = batch["boxes"][on_grid], output[..., : len(NAMES)]
    centres = torch.zeros_like(scores)
    centres[sample, x, y, batch["labels"][on_grid]] = 1
    heading = boxes[:, 6:]
    wanted = torch.cat([(boxes[:, :2] - CORNER) % CELL, boxes[:, 2:6], heading.sin(), heading.cos()], 1)
    loss = nn.functional.binary_cross_entropy_with_logits(scores, centres, reduction="sum")
    loss = loss + (output[sample, x, y, len(NAMES) :] - wanted).abs().sum()
    return loss / max(len(boxes), 1), len(boxes)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("frames")
    parser.add_argument("objects")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    # Objects of other frames may be the validation set's.
    is_of_these_frames = pc.field("frame").isin(fc.open(args.frames).tag("key").to_pylist())
    objects = fc.open(args.objects).filter(is_of_these_frames & (pc.field("points") >= 5))
    databases = [objects.filter(pc.field("class") == name) for name in NAMES]
    if any(len(database) and database[0]["label"] != label for label, database in enumerate(databases)):
        parser.error(f"Build both caches with `classes` that start with {','.join(NAMES)}, as the default does.")
    augment = functools.partial(paste, databases=databases)
    frames = fc.open(args.frames, features=["points", "boxes", "labels"], transform=augment)
    batches = loader(frames, args.batch_size, shuffle=True, pad={"points": 0, "boxes": 0}, num_workers=args.workers)
    model = Detector()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    for step, batch in enumerate(itertools.islice(epochs, args.steps)):
        loss, count = loss_of(model(batch["points"], batch["points_mask"]), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f} on {count} objects")


if __name__ == "__main__":
    main()
