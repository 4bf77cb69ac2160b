import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.project import Project

# No client may look for real credentials, or probe a cloud metadata address for them.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    FSSPEC_GCS_TOKEN="anon",
    FSSPEC_GS_TOKEN="anon",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "NODE_RANK", "NUM_NODES"):
    os.environ.pop(name, None)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference values, whose licences keep them out of the repository."""
    folder = (ROOT / os.environ.get("FEATCACHE_TEST_DATA", "../shared")).resolve()
    if not (folder / "data").is_dir():
        reason = f"needs the real data in {folder}; set FEATCACHE_TEST_DATA"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a process of its own, and checks its exit status."""

    def run(*args, env=None, input=None, cwd=None, status=0):
        if args[:1] == ("build",):  # which would start its interpreter again to have this, in each of many tests
            env = {"PYTHONHASHSEED": "0", **(env or {})}
        result = subprocess.run(
            [sys.executable, "-m", "featcache", *map(str, args)],
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            input=input or "",
            cwd=cwd,
            capture_output=True,
            text=not isinstance(input, bytes),
        )
        assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
        return result

    return run


@pytest.fixture
def project(tmp_path, cli):
    project = Project(tmp_path, cli)
    yield project
    for process in project.started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()
