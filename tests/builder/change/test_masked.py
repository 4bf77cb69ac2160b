"""Changes that stand beside something harmless, which must not hide them."""

import re

import numpy as np
import pytest

import featcache as fc
from tests.builder.change.scripts import build, write


def refusal(project, text):
    write(project, text, 0)
    build(project)
    write(project, text, 1)
    return build(project, status=1)


def test_a_changed_array_in_a_list_with_unchanged_ones(project):
    text = "K = int('«1|2»')\ndef job(n):\n    return {'x': [np.ones(2), np.full(2, K), np.ones(2)]}"
    assert "differ in: x" in refusal(project, text)


def test_the_fallback_for_a_key_that_an_unchanged_dict_lacks(project):
    text = "CONFIG = {'k': 1}\nSIZE = «4|8»\ndef job(n):\n    return {'x': CONFIG.get('size', SIZE)}"
    assert "SIZE: 4 → 8" in refusal(project, text)


def test_after_keep_a_clock_is_excused_but_not_a_number_that_changes_with_it(project):
    text = """
        START = float(os.environ["START"])
        K = int(os.environ["K"])

        def job(n):
            return {"x": (n + «1|2») * K + 0 * int(START)}
    """
    write(project, text, 0)
    build(project, env={"START": "1700000001.5", "K": "1"})
    write(project, text, 1)
    build(project, "--keep", env={"START": "1700000001.5", "K": "1"})
    build(project, env={"START": "1700000002.5", "K": "1"})
    assert "K: 1 → 2" in build(project, env={"START": "1700000003.5", "K": "2"}, status=1)


def test_a_map_coordinate_that_moves_by_a_metre(project):
    text = "SHIFT = float('«0|1.5»')\ndef job(n):\n    return {'x': np.array([664_433.1, 3_996_021.7 + n]) + SHIFT}"
    assert "differ in: x" in refusal(project, text)


@pytest.mark.parametrize("yields", [False, True])
@pytest.mark.parametrize("limits", [(128, 96), (96, 128)])
def test_a_limit_on_length_that_cuts_one_sample_in_hundreds(tmp_path, yields, limits):
    def build_with(limit):
        def one(row):
            return {"x": np.random.default_rng(row).integers(1 << 60, size=200 if row == 437 else 40)[:limit]}

        def many(row):
            yield one(row)

        fc.build(many if yields else one, tmp_path, inputs=fc.rows(range(700)), workers=0)

    build_with(limits[0])
    with pytest.raises(fc.BuildError, match=f"is stale.*\n.*limit: {limits[0]} → {limits[1]}"):
        build_with(limits[1])


@pytest.mark.parametrize("yields", [False, True])
def test_a_raised_limit_that_admits_one_of_many_skipped_samples(tmp_path, capsys, yields):
    def build_with(max_length, rate=1, **flags):
        def one(row):
            length = 10 if row % 10 else 150 if row == 230 else 999
            return fc.Skip("too long") if length > max_length else {"x": row + 0 * rate}

        def many(row):
            yield one(row)

        return fc.build(many if yields else one, tmp_path, inputs=fc.rows(range(700)), workers=0, **flags)

    assert build_with(128).samples == 630
    assert build_with(128, rate=2, rebuild=True).computed == 0
    for _ in range(2):
        capsys.readouterr()
        build_with(256)
        assert "may be stale" in capsys.readouterr().err
    assert build_with(256, rebuild=True).samples == 631


def test_every_run_warns_of_a_changed_flag_that_only_a_probe_has_excused(tmp_path, capsys):
    def build_with(strips, **flags):
        def job(row):
            return {"x": 0 if strips and row == 437 else row}

        capsys.readouterr()
        fc.build(job, tmp_path, inputs=fc.rows(range(700)), workers=0, **flags)
        return capsys.readouterr().err

    build_with(False)
    assert "Warning" not in build_with(False, rebuild=True)
    for rebuild in False, False, True:
        said = build_with(True, rebuild=rebuild)
        assert "Warning: the samples of the job are from before a change (strips: False → True)" in said
        assert ("even with --rebuild" in said) == rebuild
    build_with(True, redo="strip")
    assert fc.open(tmp_path)[437] == {"x": 0}
    assert "Warning" not in build_with(True, rebuild=True)
    assert "Warning" in build_with(False)
    assert "Warning" not in build_with(False, keep=True) + build_with(False)


@pytest.mark.parametrize("source", ["cache", "dataset"])
def test_every_run_from_a_cache_or_a_dataset_warns_of_such_a_flag(tmp_path, capsys, source):
    fc.build(lambda row: {"n": row}, tmp_path / "first", inputs=fc.rows(range(700)), workers=0)

    def build_with(strips, **flags):
        def job(row):
            return {"x": 0 if strips and row["n"] == 437 else row["n"]}

        class Rows:
            def __len__(self):
                return 700

            def __getitem__(self, index):
                return job({"n": index})

        capsys.readouterr()
        if source == "cache":
            fc.build(job, tmp_path / "out", inputs=fc.rows(fc.open(tmp_path / "first")), workers=0, **flags)
        else:
            fc.cache(Rows(), tmp_path / "out", workers=0, **flags)
        return capsys.readouterr().err

    build_with(False)
    for _ in range(3):
        assert re.search(r"Warning: .* before a change .*strips: False → True.*pass (--)?rebuild", build_with(True))
    assert "Warning" not in build_with(True, rebuild=True) + build_with(True)
    assert fc.open(tmp_path / "out")[437]["x"] == 0
    assert "Warning" in build_with(False)
    assert "Warning" not in build_with(False, keep=True) + build_with(False)


@pytest.mark.parametrize("word", ["return", "yield"])
def test_check_counts_and_names_the_samples_that_differ(project, word):
    for line in "n", "n + (n in (7, 31))":
        project.write(f"def job(n):\n    n = int(n)\n    {word} fc.Sample(f'doc{{n}}', {{'x': {line}}})")
        if line == "n":
            (project.folder / "numbers").write_text("\n".join(map(str, range(40))))
            project.build("--inputs", "@numbers")
    said = project.run("check", "job.py:job", "--inputs", "@numbers", "--out", "cache", "--samples", 40, status=1)
    assert "DIFFERS on 2 of 40 samples, such as 'doc7': largest difference 1" in said.stdout
