import fractions
import io

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.files import Files

POINTS = np.arange(12, dtype=np.float32).reshape(4, 3)


def computed(path, **options):
    return Files(**options).compute(str(path))


def test_a_tree_of_numpy_files(tmp_path, cli):
    for name, count in ("cats/a b", 1), ("cats/é", 4), ("dogs/a b", 2):
        (tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(tmp_path / f"old/{name}.npz", points=POINTS[:count], count=count, name=name)
    for litter in "notes.txt", "._a b.npz", ".a.npz":
        (tmp_path / "old/cats" / litter).write_bytes(b"\0")
    cli("build", "files", "--inputs", tmp_path / "old", "--out", tmp_path / "cache", "--workers", 1)
    ds = fc.open(tmp_path / "cache")
    assert [(row["key"], row["folder"]) for row in ds.tags.to_pylist()] == [
        ("cats/a b.npz", "cats"),
        ("cats/é.npz", "cats"),
        ("dogs/a b.npz", "dogs"),
    ]
    np.testing.assert_equal(ds[2], {"points": POINTS[:2], "count": 2, "name": "dogs/a b"})

    pytest.importorskip("torch")
    from featcache.torch import loader

    (batch,) = loader(ds, 3, num_workers=0)
    assert batch["points_mask"].sum(1).tolist() == batch["count"].tolist() == [1, 4, 2]


def test_all_four_formats_in_one_cache(tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    old, halves = tmp_path / "old", torch.tensor([1.5, -3e20], dtype=torch.bfloat16)
    old.mkdir()
    np.save(old / "a.npy", np.asfortranarray(POINTS.astype(">f8")))
    torch.save(
        {"x": torch.tensor(POINTS, requires_grad=True).T, "meta": {"ids": [1, 2], "pair": ("a", None)}}, old / "b.pt"
    )
    torch.save(halves, old / "c.pt", _use_new_zipfile_serialization=False)
    safetensors.save_file({"x": torch.tensor(POINTS)}, old / "d.safetensors")
    safetensors.save_file({"halves": halves}, old / "e.safetensors")
    np.savez(old / "f.npz", POINTS)
    fc.build("files", tmp_path / "cache", inputs=old, workers=1)
    wide = halves.float().numpy()
    np.testing.assert_equal(
        list(fc.open(tmp_path / "cache")),
        [
            {"data": POINTS},
            {"x": POINTS.T, "meta": {"ids": [1, 2], "pair": ("a", None)}},
            {"data": wide},
            {"x": POINTS},
            {"halves": wide},
            {"arr_0": POINTS},
        ],
    )


def test_text_and_records_become_lists_and_dicts(tmp_path):
    records = np.array([(1, [2, 3])], [("id", "i4"), ("xy", "f4", 2)])
    np.savez(tmp_path / "a.npz", words=np.array([["a", "bc"]]), records=records)
    np.testing.assert_equal(
        computed(tmp_path / "a.npz"), {"words": [["a", "bc"]], "records": {"id": [1], "xy": [[2, 3]]}}
    )


def test_pickles_load_only_when_trusted(tmp_path):
    np.save(tmp_path / "a.npy", {"points": POINTS})
    with pytest.raises(fc.Error, match=r"a\.npy holds pickled.*trust=true"):
        computed(tmp_path / "a.npy")
    np.testing.assert_equal(computed(tmp_path / "a.npy", trust=True), {"points": POINTS})

    pytest.importorskip("torch").save({"third": fractions.Fraction(1, 3)}, tmp_path / "b.pt")
    with pytest.raises(fc.Error, match=r"b\.pt holds pickled.*trust=true"):
        computed(tmp_path / "b.pt")


@pytest.mark.parametrize("form", ["npy", "npz", "pt", "old.pt"])
def test_a_file_that_was_saved_to_twice_is_refused(tmp_path, form):
    path = tmp_path / f"a.{form}"
    save = {"npy": np.save, "npz": np.savez}.get(form)
    torch = None if save else pytest.importorskip("torch")

    def write(times):
        with open(path, "wb") as file:
            for _ in range(times):
                if save:
                    save(file, POINTS)
                else:
                    torch.save(torch.tensor(POINTS), file, _use_new_zipfile_serialization=form == "pt")

    write(1)
    np.testing.assert_equal([np.asarray(value) for value in computed(path).values()], [POINTS])
    write(2)
    with pytest.raises(fc.Error, match="holds more than one save"):
        computed(path)


def test_names_that_would_become_one_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", {1: 2, "1": 3})
    with pytest.raises(fc.Error, match="two names"):
        computed(tmp_path / "a.npy", trust=True)


def saved(suffix):
    file = io.BytesIO()
    if suffix == "safetensors":
        return pytest.importorskip("safetensors.numpy").save({"x": POINTS})
    if suffix == "pt":
        torch = pytest.importorskip("torch")
        torch.save(torch.tensor(POINTS), file)
    else:
        (np.save if suffix == "npy" else np.savez)(file, POINTS)
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "pt"])
@pytest.mark.parametrize("keep", [0, 3, 20, -10])
def test_a_cut_off_file_is_named(tmp_path, suffix, keep):
    (tmp_path / f"a.{suffix}").write_bytes(saved(suffix)[:keep])
    with pytest.raises(fc.Error, match=f"a.{suffix} is cut off"):
        computed(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt", "a.pkl"])
def test_a_wrong_file_is_named_and_trust_is_not_advised(tmp_path, name):
    if name == "a.pt":
        pytest.importorskip("torch")
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(fc.Error, match=f"{name} (is cut off, damaged or no|does not end in)"):
        computed(tmp_path / name)
