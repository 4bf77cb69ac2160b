"""Logs and old caches that lie on S3, served on loopback."""

import gzip
import pickle

from jobs.make_nuplan_logs import write_logs
from tests.recipes.nuplan.nuplan_logs import assert_same, build
from tests.storage import servers


def test_inputs_on_s3_give_what_local_ones_do(tmp_path, monkeypatch, s3_endpoint):
    data = tmp_path / "data"
    write_logs(data / "logs", logs=2, seconds=40, agents=2)
    for number in range(4):
        folder = data / f"old/log{number % 2}/unknown/{number:016x}"
        folder.mkdir(parents=True)
        (folder / "goal.gz").write_bytes(gzip.compress(pickle.dumps(number)))
    for name, value in servers.s3_variables(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    client = servers.s3_client(s3_endpoint)
    for file in filter(lambda path: path.is_file(), data.rglob("*")):
        client.put_object(Bucket="bucket", Key=f"nuplan/{file.relative_to(data).as_posix()}", Body=file.read_bytes())
    for job, folder, settings in [("nuplan", "logs", {"timestamp_threshold_s": 8}), ("nuplan-cache", "old", {})]:
        remote = build(tmp_path / f"{job}-remote", f"s3://bucket/nuplan/{folder}", job, **settings)
        local = build(tmp_path / f"{job}-local", data / folder, job, **settings)
        assert len(remote) >= 4 and remote.tags.to_pylist() == local.tags.to_pylist()
        assert_same(list(remote), list(local))
