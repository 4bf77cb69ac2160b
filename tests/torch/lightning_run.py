"""Trains under Lightning on two CPU processes, stops in mid-epoch and resumes: CACHE FOLDER STRATEGY.

Each rank appends what it saw to FOLDER/<rank>.jsonl.
"""

import json
import multiprocessing
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import featcache as fc
from featcache.torch import BudgetSampler, Sampler, collate, loader


class Model(lightning.LightningModule):
    def __init__(self, folder, run):
        super().__init__()
        self.folder, self.run = folder, run
        self.layer = torch.nn.Linear(6, 1)

    def note(self, stage, batch, loss=None):
        row = {"run": self.run, "stage": stage, "epoch": self.current_epoch, "ids": batch["id"].tolist(), "loss": loss}
        with (self.folder / f"{self.global_rank}.jsonl").open("a") as file:
            print(json.dumps(row), file=file)

    def training_step(self, batch, _):
        x = batch["fixed"].flatten(1)
        loss = ((self.layer(x)[:, 0] - x.sum(1)) ** 2).mean()
        self.note("train", batch, loss.item())
        return loss

    def validation_step(self, batch, _):
        self.note("val", batch)

    def predict_step(self, batch, _):
        self.note("predict", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Estimating(Model):
    """As for a schedule. Lightning then sets the loader up before it reads the checkpoint."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class BudgetModel(Model):
    """Makes its loader in a hook, where Lightning patches DataLoader's methods."""

    def train_dataloader(self):
        return loader(self.ds, batch_sampler=BudgetSampler(self.ds, "seconds", 60))


def trainer(folder, run, strategy, every=1, **options):
    saver = ModelCheckpoint(folder / run, "{step}", every_n_train_steps=every, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    devices = 1 if strategy == "auto" else 2
    if strategy == "ddp_spawn":  # The same launcher and the same pickles, without an import in each rank of each run.
        multiprocessing.set_forkserver_preload(["lightning", "torch._dynamo", "featcache.torch"])
        strategy = DDPStrategy(start_method="forkserver")
    return lightning.Trainer(accelerator="cpu", devices=devices, strategy=strategy, callbacks=saver, **quiet, **options)


def loaders(ds):
    """One of ours and a stock one. Workers would follow ddp_spawn in spawning, and import Lightning in each epoch."""
    train = loader(ds, 8, shuffle=True, num_workers=1, multiprocessing_context="fork")
    return train, DataLoader(ds, 101, sampler=Sampler(ds, shuffle=False), collate_fn=collate)


def main(cache, folder, strategy):
    ds, folder = fc.open(cache), Path(folder)
    trainer(folder, "stopped", strategy, max_steps=18).fit(Model(folder, "stopped"), *loaders(ds))
    resumed = trainer(folder, "resumed", strategy, max_epochs=3)
    resumed.fit(Model(folder, "resumed"), *loaders(ds), ckpt_path=folder / "stopped" / "step=18.ckpt")
    if strategy == "ddp":
        resumed.predict(Model(folder, "resumed"), loader(ds, 16))
        model = BudgetModel(folder, "budget")
        model.ds = ds
        trainer(folder, "budget", strategy, max_epochs=2, limit_val_batches=0).fit(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
