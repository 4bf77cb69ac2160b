"""What release 1 did not note of a job is found out, with no false alarm. If one of these fails, mend the code."""

import shutil
import subprocess
import sys

import pytest

import featcache as fc
from jobs.make_nuplan_logs import write_logs
from tests.released.upgrade import hub, make
from tests.released.upgrade.make import NUMBERS


def start_from(project, name):
    make.set_up(project.folder)
    shutil.copytree(make.STORED / name, project.cache)


def build(project, job, *arguments, status=0, env=()):
    """Returns what was said."""
    env = {"PYTHONDONTWRITEBYTECODE": "1", **dict(env)}
    result = project.build("--workers", 1, *arguments, job=f"job.py:{job}", env=env, status=status)
    return result.stdout + result.stderr


def edit(project, old, new):
    path = project.folder / "helpers.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def values(project):
    return [sample["x"] for sample in fc.open(project.cache)]


def run_script(project, script):
    result = subprocess.run([sys.executable, "-B", "-c", script], cwd=project.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("has_run_since", [False, True])
def test_a_helper_edited_before_the_upgrade_is_caught_before_anything_is_added(project, has_run_since):
    start_from(project, "helper")
    edit(project, "* 2", "* 30")
    if has_run_since:
        assert "`featcache check`" in build(project, "scaled", *NUMBERS)
    before = project.files()
    (project.folder / "numbers.json").write_text("[0, 2, 4, 6]")
    assert "differ in: x" in build(project, "scaled", *NUMBERS, status=1)
    assert project.files() == before
    build(project, "scaled", *NUMBERS, "--rebuild")
    assert values(project) == [0, 60, 120, 180]


def test_rebuild_computes_again_only_if_a_helper_was_edited(project):
    start_from(project, "helper")
    assert " 0 computed" in build(project, "scaled", *NUMBERS, "--rebuild")
    shutil.rmtree(project.cache)
    shutil.copytree(make.STORED / "helper", project.cache)
    edit(project, "* 2", "* 30")
    build(project, "scaled", *NUMBERS, "--rebuild")
    assert values(project) == [0, 60, 120]


@pytest.mark.parametrize(("name", "expected"), [("over_a_dataset", [101, 103, 112]), ("over_a_tokenizer", [5, 7, 9])])
def test_a_job_that_closes_over_an_object_goes_on(project, name, expected):
    if name == "over_a_tokenizer":
        pytest.importorskip("tokenizers")
    start_from(project, name)
    first, second = (run_script(project, make.closure(name)) for _ in range(2))
    assert first.stdout.split() == second.stdout.split() == ["0"]
    assert "\nWarning" not in first.stderr + second.stderr and "Probing" not in second.stderr
    assert values(project) == expected


@pytest.mark.parametrize("has_run_since", [False, True])
def test_corrected_tags_arrive_with_nothing_computed(project, has_run_since):
    start_from(project, "tagged")
    if has_run_since:
        build(project, "Tagged", *NUMBERS)
    edit(project, '"left"', '"odd"')
    assert " 0 computed" in build(project, "Tagged", *NUMBERS)
    assert fc.open(project.cache).tag("side").to_pylist() == ["right", "odd"] * 3
    assert values(project) == list(range(6)) and "x" not in project.calls()
    build(project, "Tagged", *NUMBERS)
    assert not project.calls()


def test_an_input_that_a_skip_cut_short_no_longer_passes_for_complete(project):
    start_from(project, "cut_short")
    assert values(project) == [0, 1, 2, 20, 40, 41, 42]
    assert "`yield fc.Skip(reason)`" in build(project, "frames", *NUMBERS, status=1)
    path = project.folder / "job.py"
    path.write_text(path.read_text().replace('raise fc.Skip("blurred")', 'yield fc.Skip("blurred"); continue'))
    assert " 2 computed" in build(project, "frames", *NUMBERS, "--keep")
    assert values(project) == [0, 1, 2, 20, 22, 40, 41, 42]


def test_a_saved_selection_is_used_by_every_node(project):
    start_from(project, "selection")
    for rank in range(2):
        assert "Using the selection" in build(project, "Chosen", *NUMBERS, "--node-rank", rank, "--num-nodes", 2)
    fc.index(project.cache)
    assert values(project) == [1, 3, 5] and "select" not in project.calls()


def test_hub_inputs_go_on_and_a_later_edit_of_the_same_size_is_noticed(project):
    pytest.importorskip("huggingface_hub")
    start_from(project, "hub")
    files = dict(hub.FILES)
    with hub.hub(files, project.folder) as variables:
        assert " 0 computed" in build(project, "text", "--inputs", hub.INPUTS, env=variables)
        files["data/a.txt"] = b"label=7"
        assert " 1 computed" in build(project, "text", "--inputs", hub.INPUTS, env=variables)
    assert values(project) == ["label=7", "label=2"]


def test_a_credential_in_a_plan_is_never_shown_and_may_be_rotated(project):
    start_from(project, "credentials")
    rotated = [word.replace("made-up", "rotated") for word in make.CREDENTIALS]
    said = [project.run("info", "cache", *flags).stdout for flags in ([], ["--json"])]
    said += [build(project, "remote", *NUMBERS, *rotated, "--set", "size=2", status=1)]
    assert "size: 1 in the cache, 2 now" in said[-1]
    for credentials in (make.CREDENTIALS, rotated):
        said += [build(project, "remote", *NUMBERS, *credentials), project.run("info", "cache").stdout]
        assert " 0 computed" in said[-2]
    assert not any(secret in text for text in said for secret in [*make.MADE_UP, "rotated"])


def test_training_warns_only_of_a_builder_that_is_not_the_caches(project):
    start_from(project, "builders")
    script = "import featcache as fc; from featcache.recipes.nuplan import *; ScenarioDataset(fc.open('cache'), '{}')"
    assert "UserWarning" not in run_script(project, script.format("job.py:near")).stderr
    assert "only a digest of the builder" in run_script(project, script.format("job.py:far")).stderr


def test_a_builder_with_another_attribute_is_refused_and_not_left_to_a_probe(project):
    start_from(project, "builders")
    write_logs(project.folder / "logs", logs=1, seconds=40, agents=1)
    arguments = [word.replace(":near", ":far") for word in make.BUILDERS]
    said = project.build(*arguments, job="nuplan", status=1).stderr
    assert "feature 'near', code: it is not the same" in said and "Probing" not in said
