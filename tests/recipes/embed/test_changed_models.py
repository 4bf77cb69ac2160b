"""A model that changes under its name is noticed."""

import shutil

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.embed import Embed
from tests.recipes.embed.test_own_libraries import first_releases_cache, sentence_model, transformers


@pytest.fixture
def build(tmp_path):
    (tmp_path / "lines.txt").write_text("the cat sat")
    return lambda job, **flags: fc.build(job, tmp_path / "cache", inputs=tmp_path / "lines.txt", workers=0, **flags)


def retrain(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    model.encoder.layer[0].output.LayerNorm.bias.data[3] += 1
    model.save_pretrained(folder.with_name("retrained"))
    (folder.with_name("retrained") / "model.safetensors").replace(folder / "model.safetensors")


def test_new_weights_are_refused_until_a_rebuild(tmp_path, build):
    job = Embed(sentence_model(tmp_path / "model"))
    build(job)
    before = fc.open(tmp_path / "cache")[0]["embedding"]
    retrain(tmp_path / "model")
    with pytest.raises(fc.BuildError, match=r"(?s)model_contents\.files.*--rebuild"):
        build(job)
    assert build(job, rebuild=True).computed == 1
    assert np.abs(fc.open(tmp_path / "cache")[0]["embedding"] - before).max() > 0.01


def test_only_the_files_that_loading_reads_count(tmp_path, build):
    model = tmp_path / "model"
    job = Embed(sentence_model(model))
    build(job)
    model.rename(tmp_path / "away")
    assert build(job).computed == 0
    for name in "model", "model/checkpoint-5":
        shutil.copytree(tmp_path / "away", tmp_path / name, copy_function=shutil.copy)
    (model / "trainer_state.json").write_text("{}")
    assert build(job).computed == 0
    (model / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    with pytest.raises(fc.BuildError, match="model_contents"):
        build(job)


def test_a_cache_of_the_first_release_is_watched_from_its_next_build(tmp_path, build, monkeypatch):
    model = sentence_model(tmp_path / "model")
    first_releases_cache(tmp_path / "cache", tmp_path / "lines.txt", model, monkeypatch)
    assert build(Embed(model)).computed == 0
    retrain(tmp_path / "model")
    with pytest.raises(fc.BuildError, match="model_contents"):
        build(Embed(model))


def test_a_branch_that_has_moved_is_noticed(tmp_path, build, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    for commit in "a" * 40, "b" * 40:
        sentence_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository / "refs/main").write_text("a" * 40)
    build(Embed("someone/tiny"))
    (repository / "refs/main").write_text("b" * 40)
    with pytest.raises(fc.BuildError, match=r"model_contents\.commit"):
        build(Embed("someone/tiny"))
    assert build(Embed("someone/tiny"), keep=True).computed == build(Embed("someone/tiny")).computed == 0


def test_a_folder_that_is_missing_is_not_taken_for_a_name_on_the_hub(tmp_path):
    with pytest.raises(fc.UsageError, match="does not load: there is no such folder"):
        Embed(str(tmp_path / "gone")).setup()
