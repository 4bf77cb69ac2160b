import subprocess
import sys

import numpy as np

import featcache as fc

WIDE = """
import resource

class job(fc.Job):
    pack = False

    def compute(self, number):
        return {f"f{k}": np.arange(600) * number + k for k in range(180)}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (170, 170))
    fc.build(job(), "cache", inputs=range(8), workers=1, codec="none")
    assert [sample["f179"][1] for sample in fc.open("cache")] == list(range(179, 187))
    dataset, held = fc.open("cache"), []
    try:
        while True:
            held.append(open(os.devnull))
    except OSError:
        try:
            dataset[0]
        except fc.StorageError as error:
            print(error)
"""


def test_more_features_than_open_files(project):
    project.write(WIDE)
    result = subprocess.run([sys.executable, "job.py"], cwd=project.folder, capture_output=True, text=True)
    assert result.returncode == 0 and "Raise `ulimit -n`" in result.stdout, result.stderr
    for number, sample in enumerate(fc.open(project.cache)):
        assert np.array_equal([sample[f"f{k}"] for k in range(180)], np.arange(600) * number + np.arange(180)[:, None])
