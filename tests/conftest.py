import gc
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from featcache.environment import collecting_rarely
from tests.project import Project
from tests.storage import servers
from tests.warm import Warm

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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Test modules import torch and the like, which each full garbage collection would walk through again."""
    with collecting_rarely():
        result = yield
        gc.freeze()
    return result


@pytest.fixture(scope="module", autouse=True)
def _hide_what_earlier_modules_left():
    """Tests import more libraries as they run. A build with `workers=0` would search all their objects, twice."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _leave_torch_unseeded():
    """Else each worker of every later build would import torch, to take on the seed."""
    yield
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


@pytest.fixture
def startup(monkeypatch):
    """The interpreters that this test starts load tests/startup/sitecustomize.py."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/startup"), prepend=os.pathsep)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference values, whose licences keep them out of the repository."""
    folder = (ROOT / os.environ.get("FEATCACHE_TEST_DATA", "../shared")).resolve()
    if not (folder / "data").is_dir():
        reason = f"needs the real data in {folder}; set FEATCACHE_TEST_DATA"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return folder


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """The one S3 server, since a start takes long. Tests share its `bucket`, so each keeps to folders of its own."""
    pytest.importorskip("s3fs")
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


def starts_cold():
    """Every tenth test starts new interpreters, to meet what only they show, such as a missing import."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    return zlib.crc32(test.encode()) % 10 == 0 or bool(os.environ.get("FEATCACHE_TEST_COLD"))


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a process of its own, and checks its exit status.

    The process is a warm fork, unless it is to be `cold` or has variables that count only at an interpreter's start.
    """
    warm = Warm() if sys.platform == "linux" else None

    def run(*args, env=None, input=None, cwd=None, status=0, cold=False):
        args = list(map(str, args))
        env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        data = input if isinstance(input, bytes) else (input or "").encode()
        if warm and warm.can_run(env) and not cold and not starts_cold():
            result = warm.run(args, env=env, cwd=cwd, input=data)
        else:
            command = [sys.executable, "-m", "featcache", *args]
            result = subprocess.run(command, env=env, cwd=cwd, input=data, capture_output=True)
        if not isinstance(input, bytes):
            result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
        return result

    yield run
    if warm:
        warm.close()


@pytest.fixture
def project(tmp_path, cli):
    project = Project(tmp_path, cli)
    yield project
    for process in project.started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()
