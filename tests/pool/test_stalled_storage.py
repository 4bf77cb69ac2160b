"""Storage that stops answering is named, and no sample is blamed for it."""

import http.server
import threading
import time

import pytest

JOB = """
from featcache.format import shard_writer
from featcache.pool.faults import stalls
stalls.STORAGE_SECONDS, stalls._STORAGE_TIMEOUTS = 1.0, 0
stalls.STALL_SECONDS = 0.3
SUPERVISOR = os.getpid()

def stalling(owner, name):
    real = getattr(owner, name)
    def stalled(*args):
        where, _, times = os.environ.get("STALL", "").partition(" ")
        if where == name and os.getpid() != SUPERVISOR and (times == "always" or first_time("stall")):
            while not os.path.exists("go on"):
                time.sleep(0.01)
        return real(*args)
    setattr(owner, name, stalled)

stalling(os, "fsync")
stalling(shard_writer.ShardWriter, "add")

def job(path):
    return {"size": os.path.getsize(path)}
"""
ARGUMENTS = ["--inputs", "job.py", "--workers", 1]


@pytest.mark.parametrize(("call", "action"), [("fsync", "Committing"), ("add", "Writing to")])
def test_under_a_timeout_a_stalled_write_is_tried_again_and_then_stops_the_build(project, call, action):
    project.write(JOB)
    said = project.build(*ARGUMENTS, "--timeout", 60, env={"STALL": f"{call} always"}, status=1).stderr
    assert "Another worker tries again" in said and "Failed" not in said
    assert f"{action} {project.cache}/shards" in said.splitlines()[-1] and "in a new worker too" in said


def test_without_a_timeout_it_is_said_and_waited_for(project):
    project.write(JOB)
    process = project.start(*ARGUMENTS, env={"STALL": "fsync always"})
    while "has shown no progress" not in (line := process.stdout.readline()):
        assert line
    assert f"{project.cache}/shards" in line and "--timeout" in line
    (project.folder / "go on").touch()
    assert process.wait() == 0 and len(project.contents()) == 1


def test_a_stalled_download_is_replaced_and_a_slow_one_is_not(project):
    downloads = []
    ended = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "30")
            self.send_header("ETag", "same")
            self.end_headers()
            if "Range" in self.headers:  # it asks only for the size
                return
            downloads.append(self.path)
            if len(downloads) == 1:
                ended.wait()
                return
            for _ in range(30):
                self.wfile.write(b".")
                time.sleep(0.1)

        def log_message(self, *_):
            pass

    project.write(JOB.replace("1.0, 0", "2.0, 0"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.bin"
        try:
            said = project.build("--inputs", url, "--timeout", 60).stderr
        finally:
            ended.set()
            server.shutdown()
    assert f"Fetching {url} has made no progress" in said and len(downloads) == 2
    assert [sample for _, sample in project.contents()] == [{"size": 30}]
