"""Real servers on loopback, each in a process of its own. Each context manager gives the server's URL."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

KEY, SECRET = "LOOPBACKKEYID", "loopback/secret+4f9c"


def has_seaweedfs():
    return shutil.which("weed") is not None


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(process, ready):
    deadline = time.monotonic() + 120
    while True:
        try:
            return ready()
        except Exception:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, port, folder):
    variables = {**os.environ, "TMPDIR": str(folder)}  # SeaweedFS logs there
    process = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(process, lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield process
    finally:
        process.kill()
        process.wait()


def s3_client(endpoint):
    """A plain botocore client, as a witness that shares no code with featcache."""
    import botocore.config
    import botocore.session

    config = botocore.config.Config(retries={"total_max_attempts": 1})
    return botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET, config=config
    )


def s3_variables(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _seaweedfs(folder, port, others):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
    # Growing a second volume would hold all writes for the first 15 seconds.
    Path(folder, "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    ports = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=1s", "-s3.port.iceberg=0"),
        *("-volume.max=100", "-master.volumeSizeLimitMB=8000", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={number}" for name, number in zip(ports, [port, *others])),
    ]


@contextlib.contextmanager
def s3_server(folder, bucket="bucket"):
    """SeaweedFS, which checks signatures, or else moto's server. It has one bucket."""
    port, *others = free_ports(8)
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with running(_seaweedfs(folder, port, others) if has_seaweedfs() else moto, port, folder) as process:
        client = s3_client(f"http://127.0.0.1:{port}")
        wait_until(process, lambda: client.create_bucket(Bucket=bucket))
        wait_until(process, lambda: client.put_object(Bucket=bucket, Key="ready", Body=b"1"))
        client.delete_object(Bucket=bucket, Key="ready")
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def gcs_server(folder, bucket="bucket"):
    (port,) = free_ports(1)
    options = ["--host", "127.0.0.1", "--port", str(port), "--default-bucket", bucket, "--in-memory"]
    with running([sys.executable, "-m", "gcp_storage_emulator", "start", *options], port, folder):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def web_server(folder, ranges=True):
    """aiohttp's file server, or Python's own, which ignores Range."""
    (port,) = free_ports(1)
    script = (
        "from aiohttp import web; app = web.Application(); app.router.add_static('/', '.');"
        f"web.run_app(app, host='127.0.0.1', port={port})"
    )
    arguments = ["-c", script] if ranges else ["-m", "http.server", "--bind", "127.0.0.1", str(port)]
    with running([sys.executable, *arguments], port, folder):
        yield f"http://127.0.0.1:{port}"
