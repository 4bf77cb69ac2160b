"""Workers give what a plain loop would, whatever the job's import and its caller have done."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

import featcache as fc
from tests.builder.change.scripts import build, values, write

NEW_INTERPRETER = "Starting each worker as a new interpreter"
# The job is in a module of its own, so that a script's workers import it as the command line's do.
CALLER = """
import work
if __name__ == "__main__":
    fc.build(work.job, "cache", inputs=range(6), workers=2)
# FILE work.py
import os, time, numpy as np
"""
IMPORTS = "\nopen('imports', 'a').write('x')\n"


def imports(project):
    return len((project.folder / "imports").read_text())


@pytest.mark.parametrize("head", ["", CALLER], ids=["command", "script"])
def test_a_file_that_the_import_opened_is_each_workers_own(project, head):
    with tarfile.open(project.folder / "a.tar", "w") as archive:
        for number in range(300):
            member = tarfile.TarInfo(str(number))
            member.size = 3000
            archive.addfile(member, io.BytesIO(f"{number:03}".encode() * 1000))
    text = """
import tarfile
ARCHIVE = tarfile.open("a.tar")
MEMBERS = ARCHIVE.getmembers()
def job(n):
    for number in range(50 * n, 50 * n + 50):
        time.sleep(0.002)
        yield {"x": ARCHIVE.extractfile(MEMBERS[number]).read()}
"""
    write(project, head + text, 0)
    assert NEW_INTERPRETER not in build(project, "--workers", 3)
    assert values(project) == [f"{number:03}".encode() * 1000 for number in range(300)]


HAZARDS = {
    "started threads (ThreadPoolExecutor)": (
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\nPOOL.submit(int).result()",
        "POOL.submit(int, n).result()",
    ),
    "opened a pipe": (
        "import subprocess\nCAT = subprocess.Popen(['cat'], stdin=-1, stdout=-1, bufsize=0)",
        "CAT.stdin.write(b'%d\\n' % n) and int(time.sleep(0.02) or CAT.stdout.readline())",
    ),
    "opened a connection": (
        "import socket\nA, B = socket.socketpair()",
        "A.send(bytes([n])) and (time.sleep(0.02) or B.recv(1)[0])",
    ),
}


@pytest.mark.parametrize("head", ["", CALLER], ids=["command", "script"])
@pytest.mark.parametrize("reason", HAZARDS)
def test_an_import_that_no_fork_survives_gets_new_interpreters(project, head, reason):
    before, expression = HAZARDS[reason]
    write(project, f"{head}{before}\ndef job(n):\n    return {{'x': {expression}}}\n", 0)
    assert f"{NEW_INTERPRETER}: the job's import {reason}" in build(project, "--workers", 2)
    assert values(project) == list(range(6))


def test_workers_share_an_import_of_torch_until_it_uses_its_threads(project):
    pytest.importorskip("torch")
    text = (
        "import torch\ntorch.cuda.is_available()\n«|torch.set_num_threads(2)»\nW = torch.ones(600, 600) * 2" + IMPORTS
    )
    text += "def job(n):\n    time.sleep(0.1)\n    return {'x': int((W * n).mean())}\n"
    write(project, text, 0)
    assert NEW_INTERPRETER not in build(project, "--workers", 8) and imports(project) == 1
    write(project, text, 1)
    assert "started threads" in build(project, "--redo", "again")
    assert values(project) == [0, 2, 4, 6, 8, 10]


def test_a_script_whose_job_cannot_be_forked_loses_no_worker(project):
    text = """
        import helpers
        if __name__ == "__main__":
            fc.build(helpers.job, "cache", inputs=range(6), workers=2)
        # FILE helpers.py
        from concurrent.futures import ThreadPoolExecutor
        POOL = ThreadPoolExecutor(2)
        ONE = POOL.submit(abs, -1).result()
        def job(n): return {"x": POOL.submit(abs, -n).result()}
    """
    write(project, text, 0)
    said = build(project)
    assert NEW_INTERPRETER in said and "Traceback" not in said and "killed" not in said
    assert values(project) == list(range(6))


def test_a_pool_that_prepares_for_a_fork_is_no_hazard(project):
    write(project, "W = np.ones((500, 500)) @ np.ones((500, 500))\ndef job(n):\n    return {'x': (W @ W)[0, 0] * n}", 0)
    assert NEW_INTERPRETER not in build(project, env={"OMP_NUM_THREADS": "2"})
    assert values(project) == [500.0**3 * n for n in range(6)]


FAKE_TORCH = """
import torch
torch.cuda.«is_available|init»()
def job(n):
    assert torch.cuda.started_in in (None, os.getpid()), "Cannot re-initialize CUDA in forked subprocess"
    return {"x": n}
# FILE torch.py
import os
class Tensor: pass
class nn:
    class Module: pass
class cuda:
    started_in, initialized = None, False
    def is_available():
        cuda.started_in = None if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1" else os.getpid()
    def init():
        cuda.started_in, cuda.initialized = os.getpid(), True
    def is_initialized():
        return cuda.initialized
"""


@pytest.mark.parametrize("state", [0, 1], ids=["is_available", "init"])
def test_cuda_is_not_started_before_a_fork(project, state):
    """A stand-in does what torch's source says, since this must run without a GPU."""
    write(
        project,
        FAKE_TORCH.replace(
            "import torch",
            "import sys, types\nimport torch\ntorch.__spec__.origin = 'site-packages/torch.py'.join('/ ')",
        ),
        state,
    )
    assert ("started CUDA" in build(project)) == bool(state)
    assert values(project) == list(range(6))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_an_edit_during_a_build_reaches_no_worker(project, start):
    text = """
        def job(n):
            import helpers
            if n == 3 and first_time("edit"):
                for name in ("job.py", "helpers.py"):
                    edited = open(name).read().replace("1" + "00", "7")
                    open(name, "w").write(edited)
                os._exit(1)
            return {"x": 100 + helpers.more()}
        # FILE helpers.py
        def more(): return 100
    """
    write(project, text, 0)
    build(project, env={"FEATCACHE_START": start})
    assert values(project) == [200] * 6 and "100" not in (project.folder / "helpers.py").read_text()


CHANGING = """
from concurrent.futures import ProcessPoolExecutor
import multiprocessing
import config, helpers

if __name__ == "__main__":
    config.cfg.SIZE = 8
    config.options.k = 3
    config.TABLE["a"] = 5
    config.WEIGHTS[:] = 2
    config.NEW = "new"
    helpers.scale = lambda x: 10 * x
    fc.build(helpers.job, "cache", inputs=[1], workers=1, OPTIONS)
    assert list(fc.open("cache")) == [helpers.job(1)]
# FILE config.py
import types, numpy as np
class cfg: SIZE = 4
options = types.SimpleNamespace(k=1)
TABLE, WEIGHTS = {"a": 1}, np.ones(10_000)
# FILE helpers.py
import config
from config import cfg, TABLE
def scale(x): return x
def job(n, table=None):
    return {"x": [cfg.SIZE, by_default(), TABLE["a"], config.WEIGHTS.sum(), config.NEW, scale(n)]}
def by_default(options=config.options): return options.k
"""


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("", ""),
        ("spawn", ""),
        ("", "num_nodes=1, executor=ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))"),
    ],
    ids=["fork", "spawn", "executor"],
)
def test_values_that_the_caller_changed_in_its_modules_reach_the_workers(project, monkeypatch, start, options):
    monkeypatch.setenv("FEATCACHE_START", start)
    write(project, CHANGING.replace("OPTIONS", options), 0)
    assert "Warning" not in build(project)
    assert values(project) == [[8, 3, 5, 20_000, "new", 10]]


def test_a_changed_value_that_cannot_be_sent_is_named(project):
    text = """
        import threading, helpers
        if __name__ == "__main__":
            helpers.STATE.update(k=2)
            fc.build(helpers.job, "cache", inputs=[1], workers=1)
        # FILE helpers.py
        import threading
        STATE, OTHER = {"k": 1, "lock": threading.Lock()}, [threading.Lock()]
        def job(n): return {"x": STATE["k"] * len(OTHER)}
    """
    write(project, text, 0)
    assert "Warning: the workers do not have helpers.STATE as" in build(project)


SETS = """
NAMES = {f"name{k}" for k in range(40)}
def job(n):
    return {"x": [*NAMES, *{f"local{k}" for k in range(40)}]}
«|if __name__ == "__main__":
    fc.build(job, "cache", inputs=[0], workers=1)»
"""


@pytest.mark.parametrize("state", [0, 1], ids=["command", "script"])
def test_sets_iterate_alike_in_every_run(project, monkeypatch, state):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    write(project, SETS, state)
    orders = []
    for number in range(3):
        build(project, env={"PYTHONHASHSEED": ""})
        orders.append(values(project)[0])
        project.cache.rename(project.folder / f"cache{number}")
    assert orders[0] == orders[1] == orders[2]


def test_the_installed_command_has_its_hash_seed_too(project, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    write(project, "def job(n):\n    return {'x': hash('text')}", 0)
    command = os.path.join(os.path.dirname(sys.executable), "featcache")
    subprocess.run([command, "build", "job.py:job", "--inputs", "-", "--out", "cache"], input=b"a", cwd=project.folder)
    plain = subprocess.check_output([sys.executable, "-c", "print(hash('text'))"], env={"PYTHONHASHSEED": "0"})
    assert values(project) == [int(plain)]


def test_ranks_on_one_machine_number_their_workers_apart(project):
    write(project, "def job(n):\n    return {'x': int(os.environ['FEATCACHE_WORKER'])}", 0)
    for rank in "01":
        ranks = {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "RANK": rank, "LOCAL_RANK": rank}
        build(project, env={**ranks, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"})
    fc.index(project.cache)
    assert sorted(values(project)) == [0, 0, 0, 1, 1, 1]


def test_a_worker_that_makes_no_progress_is_reported_with_its_stack(project):
    text = """
        import threading
        from featcache.pool.faults import stalls
        stalls.STALL_SECONDS = 0.5

        def wait_for_the_test():
            while not os.path.exists("go on"):
                time.sleep(0.01)

        def job(n):
            if n == 4:
                wait_for_the_test()
            return {"x": n}
    """
    write(project, text, 0)
    process = project.start("--inputs", "@n.json", "--workers", 1)
    while " on 4. It is at:" not in (line := process.stdout.readline()):
        assert line
    assert "in wait_for_the_test" in process.stdout.readline() and "in job" in process.stdout.readline()
    (project.folder / "go on").touch()
    assert process.wait() == 0 and values(project) == list(range(6))


def test_a_build_outlives_a_fork_server_that_is_killed_before_the_first_worker(project):
    project.write("""
        import psutil

        class job(fc.Job):
            def inputs(self):
                for server in psutil.Process().children():
                    server.kill()
                return [1, 2]

            def compute(self, n):
                return {"n": n}
        """)
    assert "Traceback" not in project.build("--workers", 1).stderr
    assert [sample["n"] for _, sample in project.contents()] == [1, 2]
