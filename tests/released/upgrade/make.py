"""Made `stored`, which is never made again. It was run as ../make.py was:

PYTHONPATH=RELEASE:REPOSITORY python -m tests.released.upgrade.make
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs.make_nuplan_logs import write_logs
from tests.released import cases
from tests.released.upgrade import hub

STORED = Path(__file__).parent / "stored"
NUMBERS = ["--inputs", "@numbers.json"]
MADE_UP = ["made-up-key-123456", "made-up-password"]
LOGIN = f'{{"password": "{MADE_UP[1]}"}}'
CREDENTIALS = ["--set", f"api_key={MADE_UP[0]}", "--set", f"options={LOGIN}", "--set", f"login={LOGIN}"]
BUILDERS = ["--inputs", "logs", "--set", "builders=job.py:near", "--set", "limit_total_scenarios=2"]


def set_up(folder):
    """The folder that the jobs run in."""
    shutil.copytree(Path(__file__).parent / "project", folder, dirs_exist_ok=True)
    shutil.copytree(cases.STORED / "parts", folder / "first")
    (folder / "numbers.json").write_text("[0, 2, 4]")


def closure(name):
    """A script that builds with the function that `name` returns."""
    return f"import job, featcache as fc; print(fc.build(job.{name}(), 'cache', inputs=[0, 2, 4], workers=1).computed)"


def make(name, folder, *arguments, env=()):
    subprocess.run([sys.executable, "-B", *arguments], cwd=folder, env={**os.environ, **dict(env)}, check=True)
    shutil.rmtree(folder / "cache" / "progress", ignore_errors=True)  # It names the machine.
    shutil.move(folder / "cache", STORED / name)


def make_all(folder):
    set_up(folder)
    write_logs(folder / "logs", logs=1, seconds=40, agents=1)
    build, plan = (["-m", "featcache", command, "--out", "cache", "--workers", "1"] for command in ("build", "plan"))
    make("helper", folder, *build, "job.py:scaled", *NUMBERS)
    make("cut_short", folder, *build, "job.py:frames", *NUMBERS)
    make("tagged", folder, *build, "job.py:Tagged", *NUMBERS)
    make("selection", folder, *plan, "job.py:Chosen", *NUMBERS, "--save")
    make("credentials", folder, *build, "job.py:remote", *NUMBERS, *CREDENTIALS)
    make("builders", folder, *build, "nuplan", *BUILDERS)
    for name in ("over_a_dataset", "over_a_tokenizer"):
        make(name, folder, "-c", closure(name))
    with hub.hub(hub.FILES, folder) as variables:
        make("hub", folder, *build, "job.py:text", "--inputs", hub.INPUTS, env=variables)


if __name__ == "__main__":
    if STORED.exists():
        sys.exit(f"{STORED} holds what release 1 wrote, and must stay as it is. If a test of it fails, mend the code.")
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        make_all(Path(scratch))
