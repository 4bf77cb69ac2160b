import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.dataset import stored
from tests.dataset.logs import Logs, model, names
from tests.format.samples import build, exact

ROWS = model(range(20))


def files(folder):
    return {path.relative_to(folder): path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def flip(path, at=1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def sample(n):
    """Compressible from 300 on; `x` has one shape below 200."""
    wave = np.zeros(400, "f4") + n if n >= 300 else np.random.default_rng(n).random(400, "f4")
    tree = {"words": ["a", str(n)], 3: (None, 2**70, b"\0"), "empty": np.zeros((0, 2), "i2")}
    features = {"n": n, "x": np.full(2 if n < 200 else n % 3, n, "u2"), "wave": wave, "tree": tree}
    return features if n % 100 else {"n": n}


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    """Samples 0 to 399, in caches whose shards are typed, ragged, packed and compressed."""
    folder = tmp_path_factory.mktemp("unlike")
    parts = [(1, 100, {"codec": "none"}), (100, 200, {"pack": True}), (201, 300, {}), (301, 400, {"codec": "zstd"})]
    numbers = []
    for first, end, options in parts:
        numbers += range(first, end)
        samples = [fc.Sample(f"k{n}", sample(n), {"half": n / 2 if first > 1 else n}) for n in range(first, end)]
        build(folder / str(first), samples, shard_size="120K", **options)
    return [folder / str(first) for first, _, _ in parts], numbers


@settings(max_examples=25)
@given(
    features=st.none() | st.lists(st.sampled_from(["n", "x", "wave", "tree"]), unique=True),
    part=st.slices(397),
    seed=st.none() | st.integers(0, 9),
)
def test_a_copy_holds_what_the_view_gives(unlike, tmp_path_factory, features, part, seed):
    paths, numbers = unlike
    order = np.arange(len(numbers)) if seed is None else np.random.default_rng(seed).permutation(len(numbers))
    view = fc.concat([fc.open(path, features=features) for path in paths]).subset(order)[part]
    wanted = [numbers[at] for at in order[part]]
    copied = fc.copy(view, tmp_path_factory.mktemp("copy"))
    kept = [{name: value for name, value in sample(n).items() if name in view.features} for n in wanted]
    assert exact(list(copied)) == exact(kept)
    assert copied.tags.select(["key", "half"]).to_pylist() == [
        {"key": f"k{n}", "half": n if n < 100 else n / 2} for n in wanted
    ]
    assert (copied.features, copied.schema) == (view.features, view.schema)


def test_unlike_shards_in_a_shuffle_become_few_that_zarr_reads(unlike, tmp_path, cli):
    paths, numbers = unlike
    order = np.random.default_rng(0).permutation(len(numbers))
    view = fc.concat([fc.open(path, features=["n"]) for path in paths]).subset(order)
    fc.copy(view, tmp_path)
    (shard,) = (tmp_path / "shards").iterdir()
    assert "Intact" in cli("verify", tmp_path).stdout
    zarr = pytest.importorskip("zarr", minversion="3")
    assert zarr.open_group(shard, mode="r")["n"][:].tolist() == [numbers[at] for at in order]


def test_bfloat16_stays_so_when_it_leaves_a_packed_record(tmp_path):
    torch = pytest.importorskip("torch")
    values = [torch.arange(n, dtype=torch.bfloat16) / 3 for n in range(1, 4)]
    build(tmp_path / "cache", [{"x": value, "y": 1} for value in values], pack=True)
    fc.copy(fc.open(tmp_path / "cache", features="x"), tmp_path / "copy")
    for read, value in zip(fc.open(tmp_path / "copy", tensors=True), values):
        assert read["x"].dtype == torch.bfloat16
        assert read["x"].tolist() == value.tolist()


def test_a_join_with_new_tags_and_a_copy_of_that(cache, tmp_path):
    keys = [row["key"] for row in ROWS]
    build(tmp_path / "more", [fc.Sample(key, {"upper": key + "!", "pose": 1}) for key in keys[::-1]], pack=True)
    view = fc.join([fc.open(cache, tags="key"), fc.open(tmp_path / "more")], clash="first")
    view = view.with_tags({"key": keys, "label": range(200)}).filter(step=[1, 2])
    first = fc.copy(view, tmp_path / "first")
    assert len(list((tmp_path / "first/shards").iterdir())) <= 3
    second = fc.copy(first[::-1], tmp_path / "second")[::-1]
    for copied in (first, second):
        assert copied.tags.to_pylist() == [row | {"label": n} for n, row in enumerate(ROWS) if row["step"] in (1, 2)]
        assert set(copied[0]) == {"name", "pose", "points", "upper"}
        assert (copied["7-2"]["upper"], copied["7-2"]["pose"].tolist()) == ("7-2!", [7, 2])
    assert fc.open(tmp_path / "second", features="upper")[0] == {"upper": "19-2!"}


def test_a_copy_keeps_the_numbering_and_warns_of_a_transform(tmp_path):
    fc.build(lambda n: {"n": n}, tmp_path / "cache", inputs=range(9), workers=1)
    view = fc.open(tmp_path / "cache", transform=str)[8:]
    with pytest.warns(UserWarning, match="not what the transform makes"):
        copied = fc.copy(view, tmp_path / "copy")
    assert list(copied) == [{"n": 8}]
    assert stored.numbering(copied) == stored.numbering(view) != ""


KILLED = """
import os, signal, sys, featcache as fc
from featcache.storage import LocalStore
publish, calls = LocalStore.publish, []
def dying(*arguments, **options):
    calls.append(1)
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    publish(*arguments, **options)
LocalStore.publish = dying
fc.copy(fc.open(sys.argv[1])[int(sys.argv[3]) :], sys.argv[2], workers=1)
"""


@pytest.mark.parametrize("first", [0, 1])
def test_a_killed_copy_goes_on(large, tmp_path, cli, capsys, first):
    out, view = tmp_path / "copy", fc.open(large)[first:]
    assert subprocess.run([sys.executable, "-c", KILLED, large, out, str(first)]).returncode == -signal.SIGKILL
    with pytest.raises(fc.CacheError, match="has not finished"):
        fc.open(out)
    for command in ("info", "verify", "index"):
        assert "Run the same copy again" in cli(command, out, status=1).stderr
    cli("clean", out)
    before = {path: inode for path, inode in files(out).items() if ".tmp" not in str(path)}
    fc.copy(view, out)
    assert "pieces are left" in capsys.readouterr().err
    assert before.items() <= files(out).items()
    assert not list(out.rglob(".tmp*"))
    copied = fc.open(out)
    assert copied.columns(range(0, len(view), 7))["n"].tolist() == list(range(first, 140_000, 7))
    assert copied.tags == view.tags
    assert (copied.digest == view.digest) == (first == 0)

    before = files(out)
    assert fc.copy(view, out).digest == fc.copy(view, tmp_path / "elsewhere").digest
    assert files(out) == before
    os.truncate(min(out.glob("shards/*/n/c.0")), 100)
    fc.copy(view, out)
    assert "Intact" in cli("verify", out).stdout


def test_several_callers_make_one_copy(cache, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        copies = list(threads.map(lambda _: fc.copy(fc.open(cache), tmp_path / "copy"), range(3)))
    assert [names(each) for each in copies] == [[row["key"] for row in ROWS]] * 3


@pytest.mark.parametrize("step", [1, 2, 9000])
def test_a_damaged_sample_is_named_and_can_be_left_out(large, tmp_path, step):
    shutil.copytree(large, tmp_path / "cache")
    file = next(path for path in tmp_path.glob("cache/shards/*/n/c.0") if path.read_bytes()[:8] == bytes(8))
    flip(file, 18_000 * 12 + 1)
    view = fc.open(tmp_path / "cache")[:30_000:step]
    with pytest.raises(fc.CorruptError, match=r"'k18000'.*fails its checksum"):
        fc.copy(view, tmp_path / "copy")
    assert not (tmp_path / "copy/manifest.parquet").exists()
    numbers = [n for n in range(0, 30_000, step) if n != 18_000]
    rest = fc.copy(fc.open(tmp_path / "cache").subset(numbers), tmp_path / "rest")
    assert rest.columns(range(len(rest)))["n"].tolist() == numbers


@pytest.mark.parametrize(("files", "message"), [("shards/*/n/c.0", "'k18000'"), ("manifests/*", "damaged column")])
def test_damage_stops_the_copy_of_a_whole_cache(large, tmp_path, files, message):
    shutil.copytree(large, tmp_path / "cache")
    for path in (tmp_path / "cache").glob(files):
        if path.suffix == ".parquet" or path.read_bytes()[:8] == bytes(8):
            flip(path, 18_000 * 12 + 1)
    with pytest.raises(fc.CorruptError, match=message):
        fc.copy(fc.open(tmp_path / "cache"), tmp_path / "copy")
    assert not (tmp_path / "copy/manifest.parquet").exists()


def test_large_samples_and_rows_that_are_no_longer_served(tmp_path, cli):
    def job(n):
        return {"noise": np.random.default_rng(n).bytes(3_000_000 + n)}

    fc.build(job, tmp_path / "cache", inputs=range(7), workers=1)
    assert [each["noise"] for each in fc.copy(fc.open(tmp_path / "cache"), tmp_path / "all")] == [
        job(n)["noise"] for n in range(7)
    ]
    fc.build(job, tmp_path / "cache", inputs=range(6), workers=1, prune=True)
    assert fc.copy(fc.open(tmp_path / "cache"), tmp_path / "six")[5] == job(5)
    assert sum(path.stat().st_size for path in tmp_path.glob("six/shards/*/*/c.0")) < 19_000_000


def test_info_verify_and_clean(cache, tmp_path, cli):
    cli("copy", cache, tmp_path)
    facts = json.loads(cli("info", tmp_path, "--json").stdout)
    assert (facts["samples"], facts["complete"], facts["copy"]) == (200, True, True)
    assert "this is a copy" in cli("info", tmp_path).stdout
    before = files(tmp_path)
    (tmp_path / "shards/.tmp-left").mkdir()
    assert "Removed 1 " in cli("clean", tmp_path, "--older-than", "0").stdout
    assert files(tmp_path) == before
    assert "Intact" in cli("verify", tmp_path).stdout

    flip(min(tmp_path.glob("shards/*/pose/c.0.0")))
    assert "0-0" in cli("verify", tmp_path, status=1).stdout
    assert "Run the same copy again" in cli("verify", tmp_path, "--repair").stdout
    cli("copy", cache, tmp_path)
    assert "Intact" in cli("verify", tmp_path).stdout
    assert exact(list(fc.open(tmp_path))) == exact(list(fc.open(cache)))


def test_what_is_refused_changes_nothing(cache, tmp_path):
    ds = fc.open(cache)
    fc.copy(ds[:5], tmp_path / "copy")
    before = files(tmp_path)
    for view, out, message in [
        (ds[:6], "copy", "a copy of other samples"),
        (ds[:5].with_tags({"key": ["0-0"], "a": [1]}), "copy", "a copy of other samples"),
        (fc.open(cache, features="pose")[:5], "copy", "a copy of other samples"),
        (ds, ".", "holds copy"),
        (ds, cache, "holds cache.json"),
        (ds, "copy/cache.json", "is a file"),
        (fc.concat([ds, ds[7:]]), "new", "both have the key"),
        (cache, "new", "takes a Dataset"),
    ]:
        with pytest.raises(fc.UsageError, match=message):
            fc.copy(view, tmp_path / out)
    with pytest.raises(fc.UsageError, match="is a copy"):
        fc.build(Logs(), tmp_path / "copy", inputs=[0], workers=1)
    assert files(tmp_path) == before


def test_the_command_chooses_features_and_samples(cache, tmp_path, cli):
    (tmp_path / "keys.txt").write_text("5-2\n3-1\n3-3\n4-1\n5-2\n")
    words = ["--features", "name", "pose", "--where", "step=1", "step=2", "--keys", "@keys.txt", "0-1"]
    assert "holds 4 samples" in cli("copy", cache, "a", *words, cwd=tmp_path).stdout
    assert names(fc.open(tmp_path / "a")) == ["5-2", "3-1", "4-1", "0-1"]
    assert fc.open(tmp_path / "a").features == ["name", "pose"]
    cli("copy", "--features", "pose,name", "--where=log=log2", cache, tmp_path / "b", "--where", "speed=1.5")
    assert names(fc.open(tmp_path / "b")) == ["2-0"]
    for words, message in [
        (["--where", "step"], "TAG=VALUE"),
        (["--where", "step=one"], "'step' is int"),
        (["--where", "steps=1"], "no tag 'steps'"),
        (["--where", "log=log77"], "No sample is chosen"),
        (["--keys", "0-0", "77-7"], "1 key that the cache lacks: '77-7'"),
        (["--features", "poses"], "no feature 'poses'"),
        (["--workers", "0"], "1 or more"),
    ]:
        assert message in cli("copy", cache, tmp_path / "c", *words, status=2).stderr
    assert not os.path.exists(tmp_path / "c")


def test_a_cache_of_release_1(tmp_path):
    ds = fc.open(Path(__file__).parent.parent / "released/stored/parts")
    assert exact(list(fc.copy(ds, tmp_path))) == exact(list(ds))
