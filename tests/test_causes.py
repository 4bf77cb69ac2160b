"""How `info` groups a build's failures."""

import json


def test_causes_with_apostrophes_are_told_apart_and_names_are_not(project):
    project.write("""
        def job(name):
            fault = "is empty" if name < "c" else "is unknown"
            raise ValueError(f"The scene's route {fault}, by the log's table of {name!r}")
    """)
    (project.folder / "names.txt").write_text("a\nb\nc\nd\ne\n")
    project.build("--inputs", "@names.txt", "--workers", 1, status=1)
    causes = json.loads(project.run("info", "cache", "--json").stdout)["causes"]
    assert sorted(count for _, count in causes) == [2, 3]
