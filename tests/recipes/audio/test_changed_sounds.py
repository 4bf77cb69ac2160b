"""Sound files that change, go or move behind a manifest that stays as it is."""

import functools
import http.server
import json
import os
import shutil
import threading
import time

import numpy as np
import pytest

import featcache as fc
from featcache.recipes.audio import Audio

soundfile = pytest.importorskip("soundfile")

RATE = 8000
LONG_AGO = 1_500_000_000
NOISE = np.random.default_rng(0).integers(-3000, 3000, 2 * RATE) / 32768


def write_sound(path, gain=1, seconds=1, modified=None):
    soundfile.write(path, gain * NOISE[: seconds * RATE], RATE)
    if modified:
        os.utime(path, (modified, modified))


def cut(name, source, kind="file"):
    sources = [{"type": kind, "channels": [0], "source": source}]
    recording = {"id": source, "sources": sources, "sampling_rate": RATE, "duration": 1.0}
    return {"id": name, "start": 0, "duration": 0.1, "channel": 0, "recording": recording, "type": "MonoCut"}


def write_manifest(folder, entries):
    (folder / "cuts.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A manifest of five parts. Each has two cuts of a sound file of its own."""
    monkeypatch.setattr("featcache.recipes.audio.job.PART", 2)
    (tmp_path / "wav").mkdir()
    for number in range(5):
        write_sound(tmp_path / f"wav/{number}.wav", modified=LONG_AGO)
    write_manifest(tmp_path, [cut(f"c{number}", f"wav/{number // 2}.wav") for number in range(10)])
    return tmp_path


def build(folder, inputs=None, audio_root=None, **flags):
    inputs = folder / "cuts.jsonl" if inputs is None else inputs
    return fc.build(Audio(audio_root=audio_root), folder / "cache", inputs=inputs, workers=0, **flags).computed


def build_as_first_release(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Audio, "_file_finder", None)
        assert build(folder) == 10


def gains(folder):
    """Of each cut against the first. Twice the amplitude is four times the energy."""
    ds = fc.open(folder / "cache")
    return [round(float(np.exp((sample["fbank"] - ds[0]["fbank"]).mean() / 2))) for sample in ds]


@pytest.mark.parametrize("change", [{"modified": LONG_AGO - 9}, {"seconds": 2, "modified": LONG_AGO}])
def test_only_the_part_with_a_changed_sound_is_computed_again(folder, change):
    assert build(folder) == 10
    write_sound(folder / "wav/3.wav", gain=2, **change)
    assert (build(folder), build(folder)) == (2, 0)
    assert gains(folder) == [1, 1, 1, 1, 1, 1, 2, 2, 1, 1]


@pytest.mark.parametrize("form", ["mixed", "recording", "listed", "rows"])
def test_in_every_form_of_a_manifest(folder, form):
    entry = cut("b", f"file://{folder}/wav/1.wav", "url") if form == "recording" else cut("b", f"{folder}/wav/1.wav")
    if form == "mixed":
        entry = {"id": "b", "tracks": [{"cut": entry, "type": "MonoCut"}], "type": "MixedCut"}
    entries = [entry["recording"] if form == "recording" else entry]
    write_manifest(folder, entries)
    inputs = {"listed": entries, "rows": fc.rows(folder / "cuts.jsonl")}.get(form)
    assert (build(folder, inputs), build(folder, inputs)) == (1, 0)
    before = fc.open(folder / "cache")[0]["fbank"]
    write_sound(folder / "wav/1.wav", gain=2)
    assert build(folder, inputs) == 1
    np.testing.assert_allclose(fc.open(folder / "cache")[0]["fbank"], before + np.log(4), atol=1e-3)


def test_a_cache_of_the_first_release_goes_on_and_is_watched_from_then(folder, monkeypatch):
    build_as_first_release(folder, monkeypatch)
    assert build(folder) == 0
    write_sound(folder / "wav/4.wav", gain=2, modified=LONG_AGO + 1)
    assert (build(folder), gains(folder)[7:]) == (2, [1, 2, 2])


def test_sounds_that_are_newer_than_such_a_cache_are_computed_again(folder, monkeypatch):
    build_as_first_release(folder, monkeypatch)
    for number in 1, 2:
        write_sound(folder / f"wav/{number}.wav", gain=3, modified=time.time() + 5)
    assert (build(folder), build(folder), gains(folder)) == (4, 0, [1, 1, 3, 3, 3, 3, 1, 1, 1, 1])


@pytest.mark.parametrize("is_old", [False, True])
def test_sounds_may_go_and_come_back(folder, monkeypatch, is_old):
    build_as_first_release(folder, monkeypatch) if is_old else build(folder)
    (folder / "wav").rename(folder / "away")
    assert (build(folder), len(fc.open(folder / "cache"))) == (0, 10)
    (folder / "away").rename(folder / "wav")
    assert build(folder) == 0


def test_a_changed_manifest_is_noticed_while_its_sounds_are_gone(folder):
    write_manifest(folder, [cut("a", "wav/0.wav")])
    os.utime(folder / "cuts.jsonl", (LONG_AGO, LONG_AGO))
    build(folder)
    shutil.rmtree(folder / "wav")
    write_manifest(folder, [cut("b", "wav/0.wav")])
    os.utime(folder / "cuts.jsonl", (LONG_AGO + 1, LONG_AGO + 1))
    with pytest.raises(fc.BuildError):
        build(folder)


@pytest.mark.parametrize(("flag", "computed"), [("keep", 2), ("rebuild", 10)])
def test_copied_sounds_need_a_flag_and_keep_spares_only_those_of_the_same_size(folder, flag, computed):
    build(folder)
    shutil.copytree(folder / "wav", folder / "copy/wav", copy_function=shutil.copy)
    write_sound(folder / "copy/wav/4.wav", gain=2, seconds=2)
    with pytest.raises(fc.BuildError, match=r"4 of 5 inputs .* probably copied"):
        build(folder, audio_root=str(folder / "copy"))
    assert build(folder, audio_root=str(folder / "copy"), **{flag: True}) == computed
    assert (build(folder, audio_root=str(folder / "copy")), gains(folder)[7:]) == (0, [1, 2, 2])


def test_sounds_on_a_server(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        build_from_server = functools.partial(build, folder, audio_root=f"http://127.0.0.1:{server.server_port}")
        try:
            assert (build_from_server(), build_from_server()) == (10, 0)
            write_sound(folder / "wav/4.wav", gain=2)
            assert (build_from_server(), gains(folder)[7:]) == (2, [1, 2, 2])
        finally:
            server.shutdown()


def test_the_working_directory_is_no_change(folder, monkeypatch):
    build(folder)
    monkeypatch.chdir(folder)
    assert build(folder) == 0


def test_nodes_agree_on_a_change(folder):
    def build_on_two():
        computed = sum(build(folder, node_rank=rank, num_nodes=2) for rank in range(2))
        fc.index(folder / "cache")
        return computed

    assert build_on_two() == 10
    write_sound(folder / "wav/4.wav", gain=2)
    assert (build_on_two(), build_on_two(), gains(folder)[7:]) == (2, 0, [1, 2, 2])


def test_samples_that_are_not_finite_fail(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.append(NOISE, np.nan), RATE, "FLOAT")
    job = Audio()
    job.setup()
    with pytest.raises(fc.Error, match="not finite"):
        job.compute(job.samples(str(tmp_path / "a.wav")).data)
