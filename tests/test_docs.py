"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import featcache as fc
from tests.manual import ONE_CORE, PAGES, ROOT, blocks, blocks_for, run, stand_in, unmarked_blocks
from tests.recipes.av2.av2_files import write_scenario
from tests.recipes.lidar.lidar_files import random_frame, write_kitti, write_waymo
from tests.storage.conftest import s3, s3_proxy  # noqa: F401

DASK, MERGING = blocks_for(__file__)
# These pages need files or names from their reader, so each has a test of its own below.
OWN_TEST = {
    "README.md",
    "driving-recipes.md",
    "inspecting.md",
    "nuplan-training.md",
    "recipes.md",
    "storage.md",
    "training.md",
}


def examples(name):
    (page,) = (page for page in PAGES if page.name == name)
    return unmarked_blocks(page)


def link(folder, name, target):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).symlink_to(target)


def keys(cache):
    return fc.open(cache).tag("key").to_pylist()


@pytest.mark.parametrize("name", [page.name for page in PAGES if unmarked_blocks(page) and page.name not in OWN_TEST])
def test_a_pages_examples_run_in_order(name, tmp_path, request):
    if any("s3://" in block.code for block in examples(name)):
        request.getfixturevalue("s3")
    run(tmp_path, *examples(name))


def test_the_readme(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/words.txt").write_text("one three")
    (tmp_path / "mine.py").write_text(
        "class MyDataset:\n"
        "    def __init__(self, folder): self.words = open(folder + 'words.txt').read().split()\n"
        "    def __len__(self): return len(self.words)\n"
        "    def __getitem__(self, index): return len(self.words[index])\n"
    )
    printed = run(tmp_path, "from mine import MyDataset", *examples("README.md"), "print(list(dataset))")
    assert printed.endswith("[3, 5]\n")
    for cache in "cache", "shared/cache":
        assert [bytes(sample["ids"]) for sample in fc.open(tmp_path / cache)] == [b"A CAT\n", b"TWO DOGS\n"]


def test_the_page_on_inspecting(tmp_path):
    pytest.importorskip("xarray")
    *first, last = examples("inspecting.md")
    imports, _, expression = last.code.rstrip().rpartition("\n")
    printed = run(tmp_path, *first, imports, f"print(({expression}).sel(city='oslo').values.tolist())")
    assert printed.endswith("[13.5, 0.0, 0.5]\n")  # the mean of frames 0, 3, ... 27


def test_the_page_on_training(tmp_path):
    pytest.importorskip("accelerate")
    names = """
import accelerate, torch
accelerator = accelerate.Accelerator(cpu=True)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters())
"""
    check = """
accelerator.save_state("saved")
train.set_epoch(0)
accelerator.load_state("saved")
assert epoch == 9 and train.epoch >= 9, train.epoch
"""
    run(tmp_path, names, *examples("training.md"), check)


def test_the_page_on_storage(tmp_path, s3):  # noqa: F811
    fc.build(lambda n: {"n": n}, tmp_path / "points", inputs=range(640), workers=0, shard_size="1K")
    s3._replace(url="s3://bucket/points").put(tmp_path / "points")
    parts = ["import multiprocessing\nmultiprocessing.set_start_method('fork')"]  # the examples have no guard
    for block in examples("storage.md"):
        parts.append(block)
        if "for batch in" in block.code:
            parts.append("assert batch['n'].shape == (64,)\ndel batch")
    run(tmp_path, *parts)
    assert list((tmp_path / "nvme/featcache/featcache").iterdir())


def test_the_last_of_four_nodes_merges_its_cache_with_the_others(tmp_path, s3, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text("import os\n\ndef points(path):\n    return {'size': os.path.getsize(path)}\n")
    Path("velodyne").mkdir()
    for number in range(1, 13):
        Path(f"velodyne/{number:02}.bin").write_bytes(bytes(number))
    for rank in 2, 0, 1:
        fc.build("job.py:points", f"node{rank}", inputs="velodyne/", node_rank=rank, num_nodes=4, workers=0)
        s3._replace(url="s3://bucket/merged").put(Path(f"node{rank}"))
    with pytest.raises(fc.BuildError, match="rank 3 of 4"):
        fc.index("s3://bucket/merged")
    upload = "import s3fs, sys; s3fs.S3FileSystem().put(sys.argv[1] + '/', sys.argv[2], recursive=True)"
    stand_in(tmp_path, "aws", f'''[[ "$1 $2" == "s3 sync" ]]\npython -c "{upload}" "$3" "$4"''')
    run(tmp_path, MERGING, RANK=3)
    assert [sample["size"] for sample in fc.open("s3://bucket/merged")] == list(range(1, 13))
    assert fc.build("job.py:points", "s3://bucket/merged", inputs="velodyne/", workers=0).computed == 0


def test_a_dask_client_builds_from_a_bucket_into_a_bucket(tmp_path, s3):  # noqa: F811
    distributed = pytest.importorskip("distributed")
    write_scenario(tmp_path, "a")
    s3._replace(url="s3://bucket/av2").put(tmp_path)
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}, "host": "127.0.0.1"}
    with distributed.Client(processes=False, protocol="tcp://", threads_per_worker=1, n_workers=1, **quiet) as client:
        exec(DASK.code, {"fc": fc, "distributed": SimpleNamespace(Client=lambda address: client)})
    assert keys("s3://bucket/cache") == ["a"]


def test_the_page_on_recipes(tmp_path, shared):
    pytest.importorskip("soundfile")
    audio = shared / "data/audio"
    link(tmp_path, "LibriSpeech/dev-clean/2412/153948/2412-153948-0000.flac", audio / "2412-153948-0000.flac")
    shutil.copy(audio / "cuts.jsonl.gz", tmp_path / "cuts_train.jsonl.gz")
    for sound in [*audio.glob("*.wav"), *audio.glob("*.flac")]:
        link(tmp_path, sound.name, sound)
    check = "assert batch['fbank'].shape == (*batch['fbank_mask'].shape, 80)"
    run(tmp_path, *examples("recipes.md"), check, **ONE_CORE)
    assert [sample["fbank"].shape for sample in fc.open(tmp_path / "dev")] == [(1166, 80)]  # 11.66 seconds
    assert fc.open(tmp_path / "train").tag("sampling_rate").to_pylist() == [16000] * 5


def test_the_page_on_nuplan_training(tmp_path, shared):
    link(tmp_path, "old_cache", shared / "nuplan/legacy-cache")
    run(tmp_path, *examples("nuplan-training.md"))
    assert sorted(keys(tmp_path / "cache")) == sorted(path.name for path in tmp_path.glob("old_cache/*/*/*"))


def write_kitti_with_image_sets(folder):
    """Four frames to train on, and one each to validate and to test. Frame N has N + 3 cars."""
    image = pytest.importorskip("PIL.Image").new("L", (1200, 370))
    sets = {"train": range(4), "val": [4], "test": [0]}
    (folder / "ImageSets").mkdir(parents=True)
    for name, numbers in sets.items():
        (folder / f"ImageSets/{name}.txt").write_text("".join(f"{number:06}\n" for number in numbers))
        split = folder / ("testing" if name == "test" else "training")
        (split / "image_2").mkdir(parents=True, exist_ok=True)
        for number in numbers:
            points, boxes = random_frame(number, boxes=3 + number)
            write_kitti(split, f"{number:06}", points, None if name == "test" else boxes, ["Car"] * len(boxes))
            image.save(split / f"image_2/{number:06}.png")


def test_the_page_on_driving_recipes(tmp_path, shared):
    link(tmp_path, "argoverse2/train", shared / "data/av2")
    link(tmp_path, "scenes/train.zarr", shared / "data/l5kit/single_scene.zarr")
    write_kitti_with_image_sets(tmp_path / "kitti")
    for name in "train_0", "val_0":
        write_waymo(tmp_path / "waymo", name, *random_frame(0, boxes=2, columns=6), ["VEHICLE", "CYCLIST"])
    check = "assert len(drawn) == 15 and batch['points'].shape[2] == 4 and batch['boxes'].shape[2] == 7"
    printed = run(tmp_path, *examples("driving-recipes.md"), check, **ONE_CORE)

    scenarios = sorted(path.parent.name for path in shared.glob("data/av2/*/*.parquet"))
    assert keys(tmp_path / "av2-train") == keys(tmp_path / "av2-qcnet") == scenarios
    assert fc.open(tmp_path / "av2-qcnet")[0]["lane_boundaries"].shape[1:] == (2, 20, 3)
    assert fc.open(tmp_path / "lyft-train")[0]["target_positions"].shape == (50, 2)
    assert keys(tmp_path / "waymo-objects") == ["train_0/0", "train_0/1"]
    assert len(keys(tmp_path / "kitti-objects")) == 3 + 4 + 5 + 6
    assert sorted(fc.open(tmp_path / "kitti-all").tag("image_set").to_pylist()) == ["test", *["train"] * 4, "val"]

    errors = np.array(re.findall(r"minADE (\S+)", printed), float)
    assert len(errors) == 15 and errors[-1] < 0.8 * errors[0]
    losses = np.array(re.findall(r"loss (\S+) on \d+ objects", printed), float)
    assert len(losses) == 5 and losses[-1] < losses[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_marked_block_names_its_test_or_says_why_it_has_none(page):
    for block in blocks(page):
        if block.marker.startswith("run by "):
            assert "= blocks_for(__file__)" in (ROOT / block.marker.removeprefix("run by ")).read_text("utf-8")
        elif block.marker:
            assert re.match(r"not run: \w", block.marker), "Write <!-- not run: REASON --> or <!-- run by FILE -->"


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
