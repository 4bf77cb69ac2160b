"""The restricted unpickler behind `nuplan-cache`."""

import collections
import io
import os
import pickle

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.nuplan.old_cache.pickles import load
from tests.recipes.nuplan.nuplan_logs import assert_same


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_scalars_and_containers(protocol):
    cube = np.arange(24, dtype="f2").reshape(2, 3, 4)
    value = {
        "arrays": [cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], np.zeros((5, 0, 8), "f4"), np.array(True)],
        "scalars": (np.float64(1.5), np.bool_(True), np.int8(-3), np.str_("ab"), np.str_(""), b"", b"\xff", None),
        "mappings": [collections.OrderedDict({2: "a"}), collections.defaultdict(list, a=[1])],
    }
    loaded = load(pickle.dumps(value, protocol), trust=False)
    np.testing.assert_equal(loaded, value)
    assert [(a.dtype, a.shape) for a in loaded["arrays"]] == [(a.dtype, a.shape) for a in value["arrays"]]
    assert list(map(type, loaded["scalars"])) == list(map(type, value["scalars"]))


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_either_numpy_wrote_it(core, trust):
    data = pickle.dumps([np.arange(3), np.float32(2)], 2).replace(b"numpy._core", b"numpy.core")
    np.testing.assert_equal(load(data.replace(b"numpy.core", core), trust=trust), [[0, 1, 2], 2])


def test_code_runs_only_when_trusted(tmp_path):
    data = pickle.dumps({"a": MakesFolder(tmp_path / "ran")})
    with pytest.raises(fc.Error, match=r"mkdir.*trust=true"):
        load(data, trust=False)
    assert not (tmp_path / "ran").exists()
    load(data, trust=True)
    assert (tmp_path / "ran").exists()


def test_object_arrays_are_refused():
    with pytest.raises(fc.Error, match="Python objects"):
        load(pickle.dumps(np.array([{}, 1], object)), trust=False)


def test_a_pickle_cut_off_anywhere_is_an_error():
    data = pickle.dumps({"a": np.arange(4.0)})
    for size in range(len(data)):
        with pytest.raises(fc.Error, match="cut off"):
            load(data[:size], trust=False)


def test_tensors():
    torch = pytest.importorskip("torch")
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = [grid, grid.T, grid[1:, ::2], grid > 4, grid.long(), grid.half(), grid[:0], grid[1, 1], torch.empty(0, 3)]
    tensors += [grid.to(getattr(torch, "uint16", torch.uint8)), torch.nn.Parameter(grid)]  # uint16 came with torch 2.3
    for tensor, loaded in zip(tensors, load(pickle.dumps(tensors), trust=False)):
        assert_same(loaded, tensor.detach().numpy())
    assert torch.equal(load(pickle.dumps(grid.bfloat16()), trust=False), grid.bfloat16())


def test_a_tensor_storage_is_no_way_round(tmp_path):
    torch = pytest.importorskip("torch")
    inner = io.BytesIO()
    torch.save(MakesFolder(tmp_path / "ran"), inner, _use_new_zipfile_serialization=False)

    class Storage:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (inner.getvalue(),)

    with pytest.raises(fc.Error, match="mkdir"):
        load(pickle.dumps(Storage()), trust=False)
    assert not (tmp_path / "ran").exists()
