"""Builds under real launchers and executors, all on loopback."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import featcache as fc
from tests.manual import blocks_for, code_in, run, stand_in
from tests.recipes.av2.av2_files import write_scenario

JOBS = Path(__file__).parent.parent / "jobs"
NUMBERS = list(range(12))
BUILD = ["job.py:square", "--inputs", "@numbers.json", "--out", "my cache"]
JOB = """
import os, time

def square(n):
    with open("calls", "a") as file:
        file.write(f"{n}\\n")
    while n == 3 and os.path.exists("hold"):
        time.sleep(0.01)
    if n == 5 and os.path.exists("fail"):
        raise ValueError("five")
    return {"square": n * n}
"""
SCENARIOS = ["a", "b"]
SLURM, TORCHRUN, SUBMITIT, ELASTIC = blocks_for(__file__)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]]))
    monkeypatch.setenv("PYTHONPATH", str(JOBS.parent))
    Path("job.py").write_text(JOB)
    Path("numbers.json").write_text(json.dumps(NUMBERS))
    program("featcache", f'exec {shlex.quote(sys.executable)} -m featcache "$@"')


@pytest.fixture
def start():
    started = []

    def start(*command, **env):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = {**os.environ, **{name: str(value) for name, value in env.items()}}
        started.append(subprocess.Popen(command, env=env, start_new_session=True, **streams))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def av2():
    """The inputs of the manual's examples, and a training script that prints the keys of their cache."""
    for name in SCENARIOS:
        write_scenario(Path("data/av2"), name)
    Path("train.py").write_text("import featcache as fc\nprint('Trained on', *fc.open('data/cache').tag('key'))")


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def program(name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)


def calls():
    return sorted(map(int, Path("calls").read_text().split())) if os.path.exists("calls") else []


def squares(cache="my cache"):
    return [sample["square"] for sample in fc.open(cache)]


def test_torchrun_with_two_nodes_of_unequal_size(start, tmp_path):
    pytest.importorskip("torch")
    # torchrun's TCP store listens on every interface, so the nodes meet in a file.
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meeting", "--local-addr=127.0.0.1"]
    meeting += ["--rdzv-conf=store_type=file", "--rdzv-id=test"]
    nodes = [
        start(JOBS / "torchrun.sh", *meeting, *more, "--", *BUILD, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, INDEX_WAIT=200)
        for more in ([], ["--nproc-per-node=2"])
    ]
    outputs = [finish(node) for node in nodes]
    assert sorted(re.findall(r"Node (\d) of 3 \(torchrun\)", "".join(outputs))) == ["0", "1", "2"]
    assert all("holds 12 samples" in output for output in outputs)
    assert (squares(), calls()) == ([n * n for n in NUMBERS], NUMBERS)


def test_the_manuals_torchrun_command_trains_once_both_nodes_are_done(av2, tmp_path):
    """torchrun is a stand-in that sets its variables, since the real one would look for the host node0."""
    variables = "GROUP_RANK=0 RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1"
    stand_in(tmp_path, "torchrun", f'while [[ $1 == --* ]]; do shift; done\n{variables} exec python "$@"')
    fc.build("av2", "data/cache", inputs=tmp_path / "data/av2", node_rank=1, num_nodes=2, workers=0)
    assert run(tmp_path, TORCHRUN, INDEX_WAIT=60).endswith("Trained on a b\n")


def test_the_manuals_elastic_command_trains_once_the_cache_is_complete(av2, tmp_path):
    assert run(tmp_path, ELASTIC).endswith("Trained on a b\n")


def test_index_waits_for_the_first_node_and_for_the_last(start, cli):
    waiting = start("featcache", "index", "my cache", "--wait", "250")
    assert "no node has started" in waiting.stdout.readline()
    assert cli("build", *BUILD, env={"NODE_RANK": 1, "NUM_NODES": 2}).stderr.startswith("Node 1 of 2 (NODE_RANK/")
    assert "rank 0 of 2" in cli("index", "my cache", "--wait", "0.1", status=1).stderr
    assert waiting.poll() is None
    cli("build", *BUILD, "--node-rank", 0, "--num-nodes", 2)
    assert "holds 12 samples" in finish(waiting)
    assert squares() == [n * n for n in NUMBERS]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"NODE_RANK": 2, "NUM_NODES": 2}, "out of range"),
        ({"NODE_RANK": 0}, "NUM_NODES is not set"),
        ({"JOB_COMPLETION_INDEX": 0}, "how many pods"),
    ],
)
def test_an_ambiguous_rank_is_refused_before_any_work(cli, env, message):
    assert message in cli("build", *BUILD, env=env, status=2).stderr
    assert not (calls() or os.path.exists("my cache"))


def test_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **quiet) as cluster,
        distributed.Client(cluster) as client,
    ):
        options = {"executor": client, "num_nodes": 3, "workers": 1}
        report = fc.build(lambda n: {"square": n * n}, "my cache", inputs=iter(NUMBERS), **options)
        assert (report.samples, report.computed, report.complete) == (12, 12, True)
        assert squares() == [n * n for n in NUMBERS]

        Path("fail").touch()
        options.update(executor=client.get_executor(), inputs="@numbers.json", num_nodes=2)
        with pytest.raises(fc.BuildError, match="ValueError: five"):
            fc.build("job.py:square", "other", **options)
        Path("fail").unlink()
        assert fc.build("job.py:square", "other", **options).computed == 1
        assert (squares("other"), calls()) == (squares(), sorted([*NUMBERS, 5]))

        assert fc.build("job.py:square", "elastic", **options, elastic=True).complete
        assert squares("elastic") == squares()


def test_the_manuals_submitit_example(av2, tmp_path):
    local = partial(pytest.importorskip("submitit").AutoExecutor, cluster="local")  # also where Slurm is installed
    exec(code_in(tmp_path, SUBMITIT), {"fc": fc, "submitit": SimpleNamespace(AutoExecutor=local)})
    assert fc.open("data/cache").tag("key").to_pylist() == SCENARIOS


def test_an_elastic_build_under_submitit():
    submitit = pytest.importorskip("submitit")
    executor = submitit.AutoExecutor("logs", cluster="local")
    executor.update_parameters(timeout_min=5)
    options = {"executor": executor, "num_nodes": 2, "workers": 1, "elastic": True}
    assert fc.build("job.py:square", "my cache", inputs=NUMBERS, **options).complete
    assert (squares(), calls()) == ([n * n for n in NUMBERS], NUMBERS)


def test_relative_paths_mean_the_same_in_an_executor_that_stands_elsewhere(monkeypatch):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(os.getcwd).result()
        os.mkdir("inner")
        monkeypatch.chdir("inner")
        Path("a.txt").write_text("seven")
        fc.build(lambda p: {"size": os.path.getsize(p)}, "cache", inputs=["a.txt"], executor=executor, num_nodes=1)
    assert fc.open("cache")["a.txt"] == {"size": 5}


def test_the_slurm_launcher_submits_an_array_and_then_an_index_that_work(start):
    """sbatch is a stand-in that notes its arguments. The scripts then run with the variables that Slurm sets."""
    program("sbatch", 'n=$(ls | grep -c submitted); printf "%s\\n" "$NUM_NODES" "$@" >submitted$n; echo "4$n;cluster"')
    Path("fail").touch()
    assert "Usage" in finish(start(JOBS / "slurm/submit.sh", "2", "--", *BUILD[:3]), 2)
    assert finish(start(JOBS / "slurm/submit.sh", "2", "--mem=1G", "--", *BUILD, "--max-failures=1")).endswith("\n41\n")
    array, index = (Path(f"submitted{n}").read_text().splitlines() for n in range(2))
    assert array[:4] == ["2", "--parsable", "--mem=1G", "--array=0-1"]
    assert index[1:4] == ["--parsable", "--mem=1G", "--dependency=afterany:40"]
    for task in range(2):
        assert f"Node {task} of 2 (Slurm array" in finish(start("bash", *array[4:], **array_task(task, 2), NODE_RANK=7))
    assert "11 samples (1 failed)" in finish(start("bash", *index[4:]))
    assert squares() == [n * n for n in NUMBERS if n != 5]


def test_the_manuals_slurm_commands_build_index_and_train(av2, tmp_path):
    """sbatch is a stand-in that runs each job at once, and an array's tasks side by side."""
    sbatch = """
echo "$@" >>submitted
last=0
while [[ $1 == --* ]]; do [[ $1 != --array=* ]] || last=${1##*-}; shift; done
export SLURM_ARRAY_TASK_MIN=0 SLURM_ARRAY_TASK_MAX=$last SLURM_ARRAY_TASK_COUNT=$((last + 1))
for task in $(seq 0 $last); do SLURM_ARRAY_TASK_ID=$task bash "$@" >>log 2>&1 & done
wait
wc -l <submitted
"""
    stand_in(tmp_path, "sbatch", sbatch)
    Path("train.sbatch").write_text("python train.py")
    run(tmp_path, SLURM)
    assert Path("submitted").read_text().endswith("--dependency=afterok:2 train.sbatch\n")
    assert Path("log").read_text().endswith("Trained on a b\n")


def array_task(task, tasks):
    values = {"TASK_ID": task, "TASK_MIN": 0, "TASK_MAX": tasks - 1, "TASK_COUNT": tasks, "JOB_ID": 40}
    return {"NUM_NODES": tasks, **{f"SLURM_ARRAY_{name}": value for name, value in values.items()}}


@pytest.mark.parametrize(("number", "asked"), [(signal.SIGTERM, ""), (signal.SIGUSR1, "requeue 40_0\n")])
def test_a_slurm_task_that_is_pre_empted_or_out_of_time_keeps_its_work(start, number, asked):
    program("scontrol", 'echo "$@" >>asked')
    Path("asked").touch()
    Path("hold").touch()
    command = ["bash", JOBS / "slurm/build.sbatch", *BUILD, "--workers=1"]
    task = start(*command, **array_task(0, 1))
    while 3 not in calls():
        assert task.poll() is None, finish(task)
        time.sleep(0.01)
    task.send_signal(number)
    assert any("Stopping" in line for line in task.stdout)
    Path("hold").unlink()
    finish(task, 143)
    assert Path("asked").read_text() == asked
    finish(start(*command, **array_task(0, 1)))
    assert calls()[:4] == [0, 1, 2, 3]  # later ones may have been under way at the stop, and done twice
    assert squares() == [n * n for n in NUMBERS]


def kubernetes_job():
    return yaml.safe_load((JOBS / "kubernetes/job.yaml").read_text())


def test_the_kubernetes_job_fits_its_schema():
    validate = pytest.importorskip("kubernetes_validate")
    job = kubernetes_job()
    validate.validate(job, "1.31", strict=True)
    job["spec"]["completionsMode"] = job["spec"].pop("completionMode")
    with pytest.raises(validate.ValidationError):
        validate.validate(job, "1.31", strict=True)


def test_the_kubernetes_jobs_commands_build_and_index(start, shared, tmp_path):
    os.symlink(shared / "data/av2", "av2")
    spec = kubernetes_job()["spec"]
    pod = spec["template"]["spec"]
    for index in range(spec["completions"]):
        assert not os.path.exists("cache/manifest.parquet")
        for container in pod["initContainers"] + pod["containers"]:
            mount = container["volumeMounts"][0]["mountPath"]
            env = {entry["name"]: entry["value"].replace(mount, str(tmp_path)) for entry in container["env"]}
            words = [word.replace(mount, str(tmp_path)) for word in container["command"]]
            for name, value in env.items():
                words = [word.replace(f"$({name})", value) for word in words]
            finish(start(*words, **env, JOB_COMPLETION_INDEX=index))
    assert fc.open("cache").tags["key"].to_pylist() == sorted(
        path.name for path in Path("av2").glob("*/") if path.is_dir()
    )


def test_the_dockerfile_copies_files_that_exist():
    lines = re.findall(r"^COPY (.*) \S+$", (JOBS / "kubernetes/Dockerfile").read_text(), re.M)
    assert lines and all(list(JOBS.parent.glob(source)) for line in lines for source in line.split())
