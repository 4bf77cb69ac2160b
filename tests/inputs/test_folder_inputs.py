"""A folder that is one input."""

import os
from pathlib import Path

import featcache as fc


class Labels(fc.Job):
    def expand(self, path):
        return sorted(Path(path).iterdir())

    def compute(self, folder):
        return {"label": Path(folder, "label.txt").read_text()}


def test_a_file_that_is_rewritten_at_its_old_size_changes_its_folder(tmp_path):
    labels = [tmp_path / "clips" / name / "label.txt" for name in "abc"]
    for label in labels:
        label.parent.mkdir(parents=True)
        label.write_text("cat")
        os.utime(label, (1e9, 1e9))
    fc.build(Labels(), tmp_path / "cache", inputs=tmp_path / "clips", workers=1)
    labels[1].write_text("dog")
    assert fc.build(Labels(), tmp_path / "cache", inputs=tmp_path / "clips", workers=1).computed == 1
    assert [sample["label"] for sample in fc.open(tmp_path / "cache")] == ["cat", "dog", "cat"]
