"""Trains, validates and resumes with each library on two CPU processes, under torchrun: CACHE FOLDER [WORD].

Each cell returns what this rank saw, which goes to FOLDER/<rank>.json. WORD keeps the cells whose names have it.
"""

import gc
import itertools
import json
import logging
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import featcache as fc
from featcache.torch import BudgetSampler, Sampler, collate, loader

TRAIN, VAL, BATCH = 48, 37, 4  # Validation divides neither by the ranks nor by the batch size.
EPOCHS, STEPS, STOP = 3, 6, 2  # A run is stopped after STOP of epoch 1's STEPS.
KEPT = []  # Persistent workers that the garbage collector finds, in a Trainer's cycles, take five seconds to stop.


def kept(batches):
    if batches.persistent_workers:
        KEPT.append(batches)
    return batches


@dataclass
class Make:
    """One way to make loaders."""

    ds: fc.Dataset
    kind: str
    workers: int = 0
    persistent: bool = False

    def __call__(self, shuffle=True, stock=DataLoader, batch_size=BATCH):
        view = self.ds[: TRAIN if shuffle else VAL]
        options = {"num_workers": self.workers, "persistent_workers": self.persistent}
        if self.kind == "loader":
            return kept(loader(view, batch_size, shuffle=shuffle, **options))
        if self.kind == "budget" and shuffle:
            return stock(view, batch_sampler=BudgetSampler(view, "seconds", 30), collate_fn=collate, **options)
        return stock(view, batch_size, sampler=Sampler(view, shuffle=shuffle), collate_fn=collate, **options)


def ids(batches, count=None):
    return [number for batch in itertools.islice(batches, count) for number in batch["id"].tolist()]


def holder(batches):
    """What has the state and the epoch: our loader, or else the sampler."""
    if hasattr(batches, "set_epoch"):
        return batches
    return batches.sampler if batches.batch_size else batches.batch_sampler


def look_on_one_rank(batches):
    if dist.get_rank() == 0:
        next(iter(batches))


def with_ddp(make, _):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))

    def train(batches, epoch, count=None):
        holder(batches).set_epoch(epoch)
        seen = []
        for batch in itertools.islice(batches, count):
            model(batch["fixed"]).sum().backward()
            seen += ids([batch])
        return seen

    whole, stopped, resumed = make(), make(), make()
    look_on_one_rank(whole)
    epochs = [train(whole, epoch) for epoch in range(EPOCHS)]
    before = train(stopped, 1, STOP)
    holder(resumed).load_state_dict(holder(stopped).state_dict())
    return {"epochs": epochs, "val": ids(make(False)), "resumed": [before + train(resumed, 1), train(resumed, 2)]}


def with_torchdata(make, _):
    def at(epoch, batches):
        holder(batches).set_epoch(epoch)
        return batches

    whole, stopped, resumed = (make(stock=StatefulDataLoader) for _ in range(3))
    epochs = [ids(at(epoch, whole)) for epoch in range(EPOCHS)]
    before = ids(at(1, stopped), STOP)
    resumed.load_state_dict(stopped.state_dict())
    after = [before + ids(at(1, resumed)), ids(at(2, resumed))]
    return {"epochs": epochs, "val": ids(make(False, StatefulDataLoader)), "resumed": after}


def with_fabric(make, folder, use_distributed_sampler=True):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    loaders = make(), make(), make(), make(False)
    whole, stopped, resumed, val = fabric.setup_dataloaders(*loaders, use_distributed_sampler=use_distributed_sampler)
    look_on_one_rank(whole)
    epochs = [ids(whole) for _ in range(EPOCHS)]
    ids(stopped)
    before = ids(stopped, STOP)
    fabric.save(folder / "state", {"loader": holder(stopped)})
    fabric.load(folder / "state", {"loader": holder(resumed)})
    look_on_one_rank(resumed)
    return {"epochs": epochs, "val": ids(val), "resumed": [before + ids(resumed), ids(resumed)]}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.seen = defaultdict(list)
        self.validated = []

    def training_step(self, batch, _):
        self.seen[self.current_epoch] += ids([batch])
        return self.layer(batch["fixed"]).sum()

    def validation_step(self, batch, _):
        if self.current_epoch == 0:
            self.validated += ids([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def with_lightning(make, folder, stock=DataLoader, **options):
    """Lightning saves a loader's state but not a sampler's, so a stock DataLoader resumes at an epoch's start."""
    has_state = hasattr(make(stock=stock), "state_dict")
    stop = STOP if has_state else 0

    def fit(callbacks, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"callbacks": callbacks, "enable_checkpointing": bool(callbacks), "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet, **saving, **options
        )
        module = Module()
        trainer.fit(module, make(stock=stock), make(False), ckpt_path=checkpoint)
        return module

    whole = fit([ModelCheckpoint(folder, "{step}", every_n_train_steps=STEPS + stop if stop else None, save_top_k=-1)])
    resumed = fit([], folder / f"step={STEPS + stop}.ckpt")
    after = [whole.seen[1][: stop * BATCH] + resumed.seen[1], resumed.seen[2]]
    return {"epochs": list(whole.seen.values()), "val": whole.validated, "resumed": after}


def accelerator(**options):
    return accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options))


def with_accelerate(make, folder, resume="state", **options):
    make = partial(make, batch_size=2 * BATCH if options.get("split_batches") else BATCH)
    made_before = make()
    first = accelerator(**options)
    whole, val = first.prepare(made_before, make(False))
    if not options:
        look_on_one_rank(whole)
    epochs = [ids(whole) for _ in range(EPOCHS)]
    assert len(whole) == len(list(whole))
    gathered = [number for batch in val for number in first.gather_for_metrics(batch["id"]).tolist()]
    assert gathered == list(range(VAL))

    def start():
        own, batches = accelerator(**options), make()
        if resume == "state":
            own.register_for_checkpointing(holder(batches))
        return own, own.prepare(batches)

    saver, stopped = start()
    ids(stopped)
    before = ids(stopped, STOP)
    saver.save_state(folder)
    saver.wait_for_everyone()
    restorer, resumed = start()
    restorer.load_state(folder)
    if resume != "state":
        resumed.set_epoch(1)
    rest = restorer.skip_first_batches(resumed, STOP) if resume == "skip" else resumed
    return {"epochs": epochs, "val": gathered[dist.get_rank() :: 2], "resumed": [before + ids(rest), ids(resumed)]}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.seen = []

    def forward(self, id, fixed):
        if self.training:
            self.seen += id.tolist()
        return {"loss": self.layer(fixed).sum(), "ids": id}


def trainer(folder, ds, **methods):
    settings = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        save_steps=STEPS + STOP,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to=[],
    )
    return type("Trainer", (transformers.Trainer,), methods)(Model(), settings, collate, train_dataset=ds[:TRAIN])


def with_trainer(make, folder, way):
    def prepared(self, *_, shuffle):
        return kept(self.accelerator.prepare(make(shuffle)))

    methods = {
        "dataset": {},
        "sampler": {"_get_train_sampler": lambda self, *_: Sampler(self.train_dataset)},
        "prepared": {
            "get_train_dataloader": lambda self: prepared(self, shuffle=True),
            "get_test_dataloader": lambda self, _: prepared(self, shuffle=False),
        },
        "as it is": {"get_train_dataloader": lambda self: make()},
    }[way]
    whole, resumed = (trainer(folder, make.ds, **methods) for _ in range(2))
    whole.train()
    dist.barrier()
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{STEPS + STOP}"))
    predicted = whole.predict(make.ds[:VAL]).predictions[1].tolist()
    assert predicted == list(range(VAL))

    def by_epoch(seen):
        return [seen[start : start + STEPS * BATCH] for start in range(0, len(seen), STEPS * BATCH)]

    epochs = by_epoch(whole.model.seen)
    after = by_epoch(epochs[1][: STOP * BATCH] + resumed.model.seen)
    return {"epochs": epochs, "val": predicted[dist.get_rank() :: 2], "resumed": after}


def cut_short(make, _):
    """accelerate's own count stands still where each epoch is left early."""
    batches = accelerator().prepare(make())
    return {"starts": [ids(batches, 2) for _ in range(EPOCHS)]}


def skip_with_no_epoch(make, _):
    own = accelerator()
    ids(own.skip_first_batches(own.prepare(make()), STOP))


def other_ranks(make, _):
    len(accelerator().prepare(loader(make.ds, BATCH, rank=0, num_replicas=3)))


def unprepared_evaluation(make, folder):
    trainer(folder, make.ds, get_eval_dataloader=lambda self, _: make(False)).evaluate(make.ds[:VAL])


def resume_with_larger_steps(make, folder):
    stopped, resumed = (trainer(folder, make.ds, get_train_dataloader=lambda self: make()) for _ in range(2))
    stopped.train()
    dist.barrier()
    resumed.args.gradient_accumulation_steps = 3
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{STEPS + STOP}"))
    return {"trained": len(resumed.model.seen)}


def cells(ds):
    ours, stock, budget = (Make(ds, kind) for kind in ("loader", "stock", "budget"))
    ours_workers, stock_workers = Make(ds, "loader", 1, persistent=True), Make(ds, "stock", 1)
    both = {"loader": ours, "stock": stock, "loader, workers": ours_workers, "stock, workers": stock_workers}
    libraries = {
        "DDP": with_ddp,
        "torchdata": with_torchdata,
        "Lightning": with_lightning,
        "Fabric": with_fabric,
        "accelerate": with_accelerate,
        "accelerate skip_first_batches": partial(with_accelerate, resume="skip"),
        "accelerate stateful": partial(with_accelerate, resume="stateful", use_stateful_dataloader=True),
        "Trainer prepared": partial(with_trainer, way="prepared"),
        "Trainer unprepared": partial(with_trainer, way="as it is"),
    }
    for (library, run), (kind, make) in itertools.product(libraries.items(), both.items()):
        if library != "torchdata" or make.kind == "stock":
            yield f"{library}: {kind}", run, make
    for library in ("DDP", "torchdata", "accelerate", "accelerate skip_first_batches"):
        yield f"{library}: budget", libraries[library], budget
    yield "Fabric: budget", partial(with_fabric, use_distributed_sampler=False), budget
    yield "Lightning: torchdata", partial(with_lightning, stock=StatefulDataLoader), stock_workers
    yield "Lightning, no distributed sampler", partial(with_lightning, use_distributed_sampler=False), ours
    yield "Fabric, no distributed sampler", partial(with_fabric, use_distributed_sampler=False), ours
    yield "accelerate split_batches", partial(with_accelerate, split_batches=True), ours
    yield "accelerate dispatch_batches", partial(with_accelerate, dispatch_batches=True), ours
    yield "accelerate seedable", partial(with_accelerate, use_seedable_sampler=True), ours
    yield "Trainer: train_dataset", partial(with_trainer, way="dataset"), stock
    yield "Trainer: _get_train_sampler", partial(with_trainer, way="sampler"), stock
    yield "cut short", cut_short, stock_workers
    for run in (skip_with_no_epoch, other_ranks, unprepared_evaluation, resume_with_larger_steps):
        yield run.__name__, run, ours


def main(cache, folder, word=""):
    gc.freeze()  # or each collection, here and in the libraries, would walk through all that they have imported
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {}
    for number, (name, run, make) in enumerate(cells(fc.open(cache, features=["id", "fixed"]))):
        if word in name:
            print(name, flush=True)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    result = run(make, Path(folder) / str(number)) or {}
                except fc.UsageError as error:
                    result = {"error": str(error)}
            ours = [str(each.message) for each in caught if Path(fc.__file__).parent in Path(each.filename).parents]
            results[name] = {**result, "warnings": ours}
            if KEPT:
                gc.collect()
                KEPT.clear()
    (Path(folder) / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
