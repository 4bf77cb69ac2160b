import gzip
import json
import math
import tarfile
import tracemalloc

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.recipes.audio import Audio

soundfile = pytest.importorskip("soundfile")

RATE = 16_000
# One second in two channels, of values that 16 bits hold exactly.
SOUND = np.random.default_rng(0).integers(-3000, 3000, (2, RATE)) / 32768 * [[1], [4]]


def plain_fbank(sound, rate=RATE, filters=80, length=0.025, shift=0.01):
    """Kaldi's steps in float64, one frame at a time."""
    width, hop = math.floor(length * rate), math.floor(shift * rate)
    size = 2 ** math.ceil(math.log2(width))
    mels = 1127 * np.log(1 + np.array([20, rate / 2 - 400, *np.arange(size // 2 + 1) * rate / size]) / 700)
    edges = np.linspace(mels[0], mels[1], filters + 2)
    weights = np.array([np.interp(mels[2:], edges[at : at + 3], [0, 1, 0]) for at in range(filters)])
    mirrored, rows = np.concatenate([sound, sound[::-1]]), []
    for number in range((len(sound) + hop // 2) // hop):
        frame = mirrored.take(np.arange(width) + number * hop - (width - hop) // 2, mode="wrap")
        frame = frame - frame.mean()
        frame = (frame - 0.97 * np.concatenate([frame[:1], frame[:-1]])) * np.hanning(width) ** 0.85
        rows.append(weights @ abs(np.fft.rfft(frame, size)) ** 2)
    return np.log(np.maximum(rows, np.finfo(np.float32).eps))


def assert_fbank(sample, sound, **options):
    wanted = plain_fbank(sound, **options)
    assert (sample["fbank"].dtype, sample["fbank"].shape) == (np.float32, wanted.shape)
    np.testing.assert_allclose(sample["fbank"], wanted, atol=1e-3, rtol=0)


def computed(path, **options):
    job, found = Audio(**options), {}
    job.setup()
    for item in job.expand(str(path)):
        samples = job.samples(item)
        for sample in [samples] if isinstance(samples, fc.Sample) else samples:
            found[sample.key] = {**job.compute(sample.data), "tags": sample.tags}
    return found


def recording(source="two.wav", channels=(0, 1), kind="file", **more):
    sources = [{"type": kind, "channels": list(channels), "source": source}]
    return {"id": "r", "sources": sources, "sampling_rate": RATE, "num_samples": RATE, "duration": 1.0, **more}


def cut(name="a", start=0, duration=1.0, channel=0, **more):
    times = {"start": start, "duration": duration}
    return {"id": name, **times, "channel": channel, "recording": recording(), "type": "MonoCut", **more}


def lines(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def manifest(folder, *entries):
    (folder / "cuts.jsonl").write_text(lines(entries), encoding="utf-8")
    return folder / "cuts.jsonl"


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "two.wav", SOUND.T, RATE)
    return tmp_path


def test_real_cuts_match_lhotse_and_batch_by_seconds(shared, tmp_path, cli):
    data = shared / "data/audio"
    cli("build", "audio", "--inputs", data / "cuts.jsonl.gz", "--out", tmp_path, "--workers", 1)
    ds, expected = fc.open(tmp_path), np.load(data / "expected_fbank.npz")
    cuts = [json.loads(line) for line in gzip.decompress((data / "cuts.jsonl.gz").read_bytes()).splitlines()]
    assert ds.tags.select(["key", "duration"]).to_pylist() == [
        {"key": c["id"], "duration": c["duration"]} for c in cuts
    ]
    for entry in cuts:
        np.testing.assert_allclose(ds[entry["id"]]["fbank"], expected[entry["id"]], atol=1e-3, rtol=0)
        assert ds[entry["id"]]["text"] == entry["supervisions"][0].get("text", "")

    torch = pytest.importorskip("torch")
    from featcache.torch import BudgetSampler, collate

    sampler = BudgetSampler(ds, "duration", 20)
    batches = list(torch.utils.data.DataLoader(ds, batch_sampler=sampler, collate_fn=collate))
    frames = [count for batch in batches for count in batch["fbank_mask"].sum(1).tolist()]
    assert sorted(frames) == sorted(len(expected[name]) for name in expected)
    assert len(batches) < len(ds)
    assert all(batch["fbank_mask"].sum() <= 2000 for batch in batches)


@pytest.mark.parametrize("inputs", ["", "recordings.jsonl.gz"])
def test_real_files_and_recordings_match_lhotse(shared, tmp_path, inputs):
    data = shared / "data/audio"
    fc.build("audio", tmp_path, inputs=data / inputs, workers=1)
    ds, expected = fc.open(tmp_path), np.load(data / "expected_fbank.npz")
    assert len(ds) == 4
    for key in ds.tags["key"].to_pylist():
        name = key.removeprefix("libri-").removesuffix(".wav").removesuffix(".flac")
        np.testing.assert_allclose(ds[key]["fbank"], expected[name], atol=1e-3, rtol=0)


@settings(max_examples=20)
@given(
    rate=st.sampled_from([8000, 16_000, 22_050, 44_100]),
    seconds=st.sampled_from([0.011, 0.02, 0.25, 2.6]),
    filters=st.sampled_from([23, 80]),
    frame=st.sampled_from([(0.025, 0.01), (0.032, 0.016), (0.02, 0.02)]),
    form=st.sampled_from([("wav", "PCM_16"), ("wav", "FLOAT"), ("flac", "PCM_24")]),
)
def test_files_equal_kaldis_steps(tmp_path_factory, rate, seconds, filters, frame, form):
    sound = np.random.default_rng(rate).integers(-2000, 6000, int(rate * seconds)) / 32768
    path = tmp_path_factory.mktemp("audio") / f"a.{form[0]}"
    soundfile.write(path, sound, rate, form[1])
    (sample,) = computed(path, num_filters=filters, frame_length=frame[0], frame_shift=frame[1]).values()
    assert_fbank(sample, sound, rate=rate, filters=filters, length=frame[0], shift=frame[1])
    assert sample["tags"] == {"duration": len(sound) / rate, "sampling_rate": rate}


def test_offsets_channels_and_supervisions(folder):
    said = [
        {"start": -0.5, "duration": 0.6, "text": "grüß", "speaker": "s", "language": "de"},
        {"start": 0.1, "duration": 0.1, "speaker": 7, "language": "de"},
        {"start": 0.2, "duration": 0.3, "text": "dich"},
    ]
    (sample,) = computed(manifest(folder, cut("a", 0.25, 0.5, 1, supervisions=said))).values()
    assert_fbank(sample, SOUND[1, 4000:12_000])
    assert sample["text"] == "grüß dich"
    assert sample["supervisions"]["start"].tolist() == [-0.5, 0.1, 0.2]
    assert sample["supervisions"]["speaker"] == ["s", "7", ""]
    assert sample["tags"] == {"duration": 0.5, "sampling_rate": RATE, "language": "de"}


def test_several_channels(folder):
    path = manifest(folder, recording())
    assert_fbank(computed(path)["r"], SOUND[0])
    assert_fbank(computed(path, channels="mean")["r"], SOUND.mean(0))
    assert_fbank({"fbank": computed(path, channels="all")["r"]["fbank"][1]}, SOUND[1])


def test_a_file_for_each_channel(folder):
    soundfile.write(folder / "right.flac", SOUND[1], RATE)
    sources = recording("absent.wav", [0])["sources"] + recording("right.flac", [1])["sources"]
    assert_fbank(computed(manifest(folder, cut(channel=1, recording=recording(sources=sources))))["a"], SOUND[1])


def test_mixed_and_padded_cuts(folder):
    padding = {"id": "p", "duration": 0.5, "sampling_rate": RATE, "type": "PaddingCut"}
    noise = cut(channel=1, supervisions=[{"start": 0.25, "duration": 0.5}])
    tracks = [
        {"cut": cut(), "type": "MonoCut", "offset": 0},
        {"cut": noise, "type": "MonoCut", "offset": 0.5, "snr": 20},
        {"cut": padding, "type": "PaddingCut", "offset": 1.5},
    ]
    sample = computed(manifest(folder, {"id": "m", "tracks": tracks, "type": "MixedCut"}))["m"]
    mixed = np.pad(SOUND[0], (0, RATE))
    mixed[8000:24_000] += SOUND[1] * np.linalg.norm(SOUND[0]) / np.linalg.norm(SOUND[1]) / 10
    assert_fbank(sample, mixed)
    assert (sample["tags"]["duration"], sample["supervisions"]["start"].tolist()) == (2, [0.75])


def test_resampling_speed_and_volume_give_the_tone_that_they_should(tmp_path):
    def tone(hertz, rate, seconds):
        return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)

    def assert_tone(sample, sound):
        wanted = plain_fbank(sound)
        assert sample["fbank"].shape == wanted.shape
        loud = wanted[5:-5] > wanted.max() - 6
        np.testing.assert_allclose(sample["fbank"][5:-5][loud], wanted[5:-5][loud], atol=0.02)

    soundfile.write(tmp_path / "cd.wav", tone(1000, 44_100, 1), 44_100)
    soundfile.write(tmp_path / "slow.wav", tone(1000, RATE, 1.1), RATE)
    assert_tone(computed(tmp_path / "cd.wav", sampling_rate=RATE)[None], tone(1000, RATE, 1))
    resample = {"name": "Resample", "kwargs": {"source_sampling_rate": 44_100, "target_sampling_rate": RATE}}
    faster = [{"name": "Speed", "kwargs": {"factor": 1.1}}, {"name": "Volume", "kwargs": {"factor": 0.5}}]
    entries = recording("cd.wav", [0], transforms=[resample]), recording("slow.wav", [0], transforms=faster, id="fast")
    samples = computed(manifest(tmp_path, *entries))
    assert_tone(samples["r"], tone(1000, RATE, 1))
    assert_tone(samples["fast"], tone(1100, RATE, 1) / 2)


ENTRIES = [cut("000123", 0, 0.1), cut("é 语", 0.5, 0.1, 1)]
SAVED = {
    "a.jsonl.gz": gzip.compress(lines(ENTRIES).encode()),
    "gzip-unnamed.jsonl": gzip.compress(lines(ENTRIES).encode()),
    "bom-crlf.jsonl": lines(ENTRIES).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.JSONL": lines(ENTRIES).encode("utf-16"),
    "notes.jsonl": ("\n# dev set\n" + lines(ENTRIES).replace("\n", " \n\n  ")).encode(),
    "lines.json": lines(ENTRIES).encode(),
    "list.json": json.dumps(ENTRIES).encode(),
    "indented.json": json.dumps(ENTRIES, indent=2).encode(),
    "indented.jsonl": "\n".join(json.dumps(entry, indent=2) for entry in ENTRIES).encode(),
    "list.yaml": yaml.safe_dump(ENTRIES).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_manifests_as_people_save_them(folder, name):
    (folder / name).write_bytes(SAVED[name])
    samples = computed(folder / name)
    assert list(samples) == ["000123", "é 语"]
    assert_fbank(samples["é 语"], SOUND[1, 8000:9600])


def test_a_long_manifest_spreads_over_nodes(folder):
    path = manifest(folder, *[cut(f"c{place}", place / 1000, 0.05) for place in range(700)])
    for rank in 1, 0:
        assert fc.build("audio", folder / "cache", inputs=path, node_rank=rank, num_nodes=2, workers=1).computed
    fc.index(folder / "cache")
    ds = fc.open(folder / "cache")
    assert ds.tags["key"].to_pylist() == [f"c{place}" for place in range(700)]
    for place in 0, 255, 256, 699:
        assert_fbank(ds[place], SOUND[0, 16 * place :][:800])


def test_a_manifest_on_standard_input(folder, cli):
    cli("build", "audio", "--inputs", "-", "--out", "cache", "--workers", 1, input=lines(ENTRIES), cwd=folder)
    assert_fbank(fc.open(folder / "cache")["é 语"], SOUND[1, 8000:9600])


def test_a_bad_line_fails_alone(folder):
    path = folder / "cuts.jsonl"
    path.write_text(lines([cut("a")]) + '{"id": "b", "sta\n' + lines([{"id": "c"}, cut("d")]))
    assert fc.build("audio", folder / "cache", inputs=path, workers=1, max_failures=2).failures == 2
    assert fc.open(folder / "cache").tags["key"].to_pylist() == ["a", "d"]


def test_a_long_manifest_is_not_held_in_memory(folder):
    path, job = manifest(folder, *[cut(f"c{place}") for place in range(20_000)]), Audio()
    job.setup()
    tracemalloc.start()
    try:
        parts = list(job.expand(str(path)))
        keys = [next(job.samples(part)).key for part in (parts[-1], parts[0])]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert keys == [f"c{256 * (len(parts) - 1)}", "c0"]
    assert peak < path.stat().st_size / 3


def test_relative_sources(folder, monkeypatch):
    for name in "manifests", "other":
        (folder / name).mkdir()
    path = manifest(folder / "manifests", cut())
    with pytest.raises(fc.Error, match=r"line 1 \(a\): its source is not at .*audio_root"):
        computed(path)
    assert_fbank(computed(path, audio_root=str(folder))["a"], SOUND[0])
    monkeypatch.chdir(folder)
    assert_fbank(computed(path)["a"], SOUND[0])
    soundfile.write(folder / "manifests/two.wav", SOUND.T[::-1], RATE)
    with pytest.raises(fc.Error, match=r"could be .* or "):
        computed(path)


def test_commands_run_only_when_asked(folder):
    path = manifest(folder, recording(f"touch {folder}/ran; cat {folder}/two.wav", kind="command"))
    with pytest.raises(fc.Error, match="run_commands=true"):
        computed(path)
    assert not (folder / "ran").exists()
    assert_fbank(computed(path, run_commands=True)["r"], SOUND[0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.wav", lambda data: data[:-1000], "is cut off"),
        ("a.wav", lambda data: b"", "is cut off, damaged or no sound file"),
        ("a.wav", lambda data: b"<html>404</html>", "is cut off, damaged or no sound file"),
        ("a.flac", lambda data: data[: len(data) // 2], "is cut off"),
    ],
)
def test_a_bad_sound_file_is_named(tmp_path, name, change, message):
    soundfile.write(tmp_path / name, SOUND[0], RATE)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(fc.Error, match=f"{name} {message}"):
        computed(tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lines([cut(), cut("b")])[:-20], "line 2 is not JSON"),
        (json.dumps([cut(), cut("b")])[:-20], "entry 2 is not JSON"),
        (gzip.compress(lines([cut()]).encode())[:-12], "is cut off or damaged"),
        (lines([cut("é")]).encode("cp1252"), "line 1 is not UTF-8"),
        (lines([{"audio_filepath": "two.wav"}]), "no lhotse cut"),
        (lines([{"id": "s", "recording_id": "r"}]), "supervision"),
        (lines([{"id": "a", "recording": recording()}]), "lacks the field 'duration'"),
        ("\n", "is empty"),
        (lines([cut(duration=math.inf)]), "not as lhotse writes it"),
        (lines([cut(channel=2)]), r"does not have the channels \[2\]"),
        (lines([cut(start=0.9, duration=0.9)]), "0.100 s of sound where 0.900 s are declared"),
        (lines([cut(duration=0.001)]), "too few for one frame"),
        (lines([recording(sampling_rate=8000)]), "16000 Hz, but the manifest says 8000"),
        (lines([recording(transforms=[{"name": "Tempo", "kwargs": {}}])]), "transform Tempo"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 and "{" not in value else "",
)
def test_a_bad_manifest_is_named(folder, data, message):
    (folder / "cuts.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(fc.Error, match=f"cuts.jsonl.*{message}"):
        computed(folder / "cuts.jsonl")


@pytest.mark.parametrize("options", [{"frame_shift": 10}, {"num_filters": 0}, {"sampling_rate": 16}])
def test_bad_settings_are_refused(options):
    with pytest.raises(fc.UsageError, match=next(iter(options))):
        Audio(**options)


def test_the_member_tag_keeps_the_case_of_the_name_and_follows_a_renaming(tmp_path):
    soundfile.write(tmp_path / "a.wav", SOUND[0], RATE)
    for name in "Speaker/A.WAV", "Speaker/A.wav":
        with tarfile.open(tmp_path / "shard.tar", "w") as archive:
            archive.add(tmp_path / "a.wav", name)
        fc.build("audio", tmp_path / "cache", inputs=tmp_path / "shard.tar", workers=0)
        assert fc.open(tmp_path / "cache").tag("member").to_pylist() == [name]


def test_sound_in_a_tar_beside_a_loose_file(tmp_path):
    soundfile.write(tmp_path / "a.flac", SOUND[0], RATE)
    (tmp_path / "a.txt").write_text("hello\n")
    (tmp_path / "b.wav").write_bytes(b"no sound")
    with tarfile.open(tmp_path / "shard.tgz", "w:gz") as archive:
        for name in ("a.flac", "a.txt", "b.wav"):
            archive.add(tmp_path / name, f"speaker/{name}")
    inputs = [tmp_path / "shard.tgz", tmp_path / "a.flac"]
    with pytest.raises(fc.BuildError, match=r"speaker/b\.wav in .*shard\.tgz is cut off, damaged or no sound"):
        fc.build("audio", tmp_path / "cache", inputs=inputs, workers=1)
    fc.index(tmp_path / "cache", max_failures=1)
    ds = fc.open(tmp_path / "cache")
    assert sorted(ds.tags["key"].to_pylist()) == ["a.flac", "shard.tgz/0"]
    assert ds["shard.tgz/0"]["text"] == "hello"
    assert_fbank(ds["shard.tgz/0"], SOUND[0])
