"""`verify`, `clean`, and `index` on what is not whole."""

import json
import shutil

import pytest

import featcache as fc

JOB = """
@dataclass
class job(fc.Job):
    scale: int = 1

    def inputs(self):
        return ["a", "b"]

    def samples(self, name):
        for number in range(4):
            yield fc.Sample(f"{name}{number}", (name, number))

    @fc.feature(settings=[])
    def text(self, data):
        called("text", *data)
        if data == ("a", 3):
            raise fc.Skip("the last of a")
        while data == ("b", 3) and os.path.exists("pause"):
            time.sleep(0.01)
        return f"<{data[0]}{data[1]}>"

    @fc.feature
    def number(self, data):
        called("number", *data)
        return data[1] * self.scale
"""


def expected(scale=1):
    return [
        (f"{a}{n}", {"text": f"<{a}{n}>", "number": n * scale}) for a in "ab" for n in range(4) if (a, n) != ("a", 3)
    ]


@pytest.fixture
def built(project):
    project.write(JOB)
    project.build("--workers", 1)
    project.calls()
    return project


def test_a_flipped_byte_is_named_and_only_its_sample_is_recomputed(built):
    assert "Intact" in built.run("verify", "cache").stdout
    (file,) = built.cache.glob("shards/*/text/c.0")
    file.write_bytes(file.read_bytes().replace(b"<b1>", b"<B1>"))
    assert built.run("verify", "cache", status=1).stdout.splitlines() == [f"{file} fails its checksum:", "  b1"]
    built.run("verify", "cache", "--repair")
    with pytest.raises(fc.BuildError, match="incomplete"):
        fc.index(built.cache)
    built.build()
    assert built.calls() == {"text b 1": 1} and built.contents() == expected()
    built.run("clean", "cache", "--older-than", 0)
    built.run("verify", "cache")
    fc.index(built.cache)
    assert built.contents() == expected()


@pytest.mark.parametrize(
    ("pattern", "harm", "redone"),
    [
        ("shards/*/number/c.0", "remove", 7),
        ("shards/*/number/c.0", "cut", 7),
        ("shards/*/number/zarr.json", "cut", 0),
        ("receipts/*", "cut", 15),
        ("manifest.parquet", "cut", 0),
        ("manifests/*", "remove", 0),
    ],
)
def test_repair_and_a_rerun_mend_any_file(built, pattern, harm, redone):
    (file,) = built.cache.glob(pattern)
    file.unlink() if harm == "remove" else file.write_bytes(file.read_bytes()[:-9])
    if redone:
        (built.cache / "manifest.parquet").unlink()
        with pytest.raises(fc.CorruptError, match="verify") as raised:
            fc.index(built.cache)
        assert str(file) in str(raised.value)
    assert str(file) in built.run("verify", "cache", status=1).stdout
    built.run("verify", "cache", "--repair")
    built.build()
    assert len(built.calls()) == redone and built.contents() == expected()
    built.run("verify", "cache")


def test_clean_spares_what_an_open_dataset_needs_until_told(built):
    old = fc.open(built.cache)
    built.build("--set", "scale=5", "--rebuild")
    assert "replaced manifest" in built.run("clean", "cache").stdout
    assert old["b2"] == {"text": "<b2>", "number": 2}

    before = built.files()
    built.run("clean", "cache", "--older-than", 0, "--dry-run")
    assert built.files() == before
    built.run("clean", "cache", "--older-than", 0)
    facts = json.loads(built.run("info", "cache", "--json").stdout)
    assert sum(file.stat().st_size for file in built.cache.glob("shards/*/*/c.*")) == facts["bytes"]
    assert [len(list((built.cache / folder).iterdir())) for folder in ("plans", "manifests")] == [1, 1]
    built.calls()
    built.build("--set", "scale=5")
    assert not built.calls() and built.contents() == expected(5)

    built.build("--rebuild")  # what `clean` removed is known to be gone
    assert {call.split()[0] for call in built.calls()} == {"number"} and built.contents() == expected()


def test_clean_spares_a_running_build_and_removes_a_killed_ones_files(project):
    project.write(JOB)
    (project.folder / "pause").touch()
    for kill in (True, False):
        process = project.start("--workers", 1)
        project.until(lambda: "text b 3" in project.lines())
        project.calls()
        staged = list(project.cache.glob("shards/.tmp-*"))
        assert "running" in project.run("clean", "cache", "--older-than", 0).stdout
        assert staged and all(folder.exists() for folder in staged)
        if kill:
            process.kill()
            process.wait()
            project.run("clean", "cache")
            assert not list(project.cache.glob("shards/*"))
    (project.folder / "pause").unlink()
    assert process.wait() == 0 and project.contents() == expected()


def test_folders_built_apart_merge_by_copying(project):
    project.write(JOB)
    for rank in range(2):
        project.run("build", "job.py:job", "--out", f"node{rank}", "--node-rank", rank, "--num-nodes", 2)
        if rank == 0:
            assert "b. They are the share of rank 1 of 2" in project.run("index", "node0", status=1).stderr
        shutil.copytree(project.folder / f"node{rank}", project.cache, dirs_exist_ok=True)
    project.run("index", "cache")
    assert project.contents() == expected()


def test_info_describes_features_tags_and_settings(project):
    project.write("""
        @dataclass
        class job(fc.Job):
            width: int = 3

            def samples(self, path):
                for n in range(1, 6):
                    yield fc.Sample(f"k{n}", n, {"town": "a\\x1b[2Jb" if n > 2 else "c"})

            def compute(self, n):
                if n == 5:
                    raise fc.Skip("five")
                return {"track": {"xy": np.zeros((n, self.width), "f4")}, "image": np.zeros((64, 64))}
    """)
    project.build("--inputs", "job.py", "--workers", 1)
    text = project.run("info", "cache").stdout
    for part in (
        "track.xy  float32 [1..4, 3]",
        "image  float64 [64, 64]",
        "lz4",
        "width = 3",
        r"a\x1b[2Jb (2)",
        "1 × five",
    ):
        assert part in text
    facts = json.loads(project.run("info", "cache", "--json").stdout)
    assert [facts[name] for name in ("samples", "shards", "complete", "failures")] == [4, 1, True, 0]
    assert facts["features"]["image"]["raw_bytes"] == 4 * 64 * 64 * 8 > 10 * facts["features"]["image"]["bytes"]
