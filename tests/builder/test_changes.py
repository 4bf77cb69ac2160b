"""Only what changed is computed. Each test counts the job's calls."""

import json
import os
import shutil

import pytest

import featcache as fc

LINES = """
@dataclass
class job(fc.Job):
    scale: int = 1
    longest: int = field(default=99, compare=False)

    def samples(self, path):
        for word in open(path).read().split():
            if len(word) <= self.longest:
                yield fc.Sample(word, word)

    @fc.feature(settings=["scale"])
    def length(self, word):
        called("length", word)
        return len(word) * self.scale

    @fc.feature(settings=[])
    def loud(self, word):
        called("loud", word)
        return word.upper()
"""
WORDS = ["ant", "bee", "camel", "dog", "eel"]


def each(*features, words=WORDS):
    return {f"{feature} {word}": 1 for feature in features for word in words}


def expected(words, scale=1):
    return [(word, {"length": len(word) * scale, "loud": word.upper()}) for word in words]


@pytest.fixture
def built(project):
    texts = project.folder / "texts"
    texts.mkdir()
    for name, text in {"a": "ant bee", "c": "camel dog", "e": "eel"}.items():
        (texts / name).write_text(text)
    project.write(LINES)
    project.again = lambda *args, **options: project.build("--inputs", "texts", *args, **options)
    project.again()
    assert project.calls() == each("length", "loud")
    return project


def on_two_nodes(project, *args):
    for rank in (1, 0):
        project.again("--node-rank", rank, "--num-nodes", 2, *args)
    fc.index(project.cache)


def test_a_rerun_computes_nothing_with_any_nodes_comments_or_folder(built):
    digest = fc.open(built.cache).digest
    built.write(LINES.replace("return word.upper()", '"""Shouts."""\n\n        return (word.upper( ))  # loudly'))
    on_two_nodes(built, "--workers", 3)
    (built.folder / "texts").rename(built.folder / "moved")
    built.build("--inputs", "moved")
    assert not built.calls() and fc.open(built.cache).digest == digest


def test_new_inputs_take_their_places_and_changed_ones_are_recomputed(built):
    (built.folder / "texts/b").write_text("bat")
    (built.folder / "texts/c").write_text("camel cat")  # of the old size
    on_two_nodes(built)
    assert built.calls() == each("length", "loud", words=["bat", "camel", "cat"])
    assert built.contents() == expected(["ant", "bee", "bat", "camel", "cat", "eel"])


def test_inputs_leave_only_under_prune(built):
    (built.folder / "texts/c").rename(built.folder / "c")
    before = built.files()
    assert "--prune" in built.again(status=1).stderr
    assert built.files() == before
    built.again("--prune")
    assert built.contents() == expected(["ant", "bee", "eel"])
    (built.folder / "c").rename(built.folder / "texts/c")
    built.again()
    assert built.contents() == expected(WORDS) and not built.calls()


def test_an_added_feature_is_computed_alone_and_a_dropped_one_needs_prune(built):
    extra = "\n    @fc.feature\n    def first(self, word):\n        called('first', word)\n        return word[0]\n"
    built.write(LINES + extra)
    on_two_nodes(built)
    assert built.calls() == each("first")
    assert fc.open(built.cache)["dog"] == {"length": 3, "loud": "DOG", "first": "d"}
    built.write(LINES)
    assert "'first'" in built.again(status=1).stderr
    built.again("--prune")
    assert built.contents() == expected(WORDS) and not built.calls()


def test_a_changed_setting_is_refused_with_both_sides_and_rebuild_computes_one_feature(built):
    before = built.files()
    assert "scale: 1 in the cache, 3 now" in built.again("--set", "scale=3", status=1).stderr
    assert built.files() == before
    for _ in range(2):
        on_two_nodes(built, "--set", "scale=3", "--rebuild")
    assert built.calls() == each("length")
    assert built.contents() == expected(WORDS, 3)
    built.again("--rebuild")  # nothing was deleted
    assert built.contents() == expected(WORDS) and not built.calls()


def test_keep_lets_old_results_stand_until_a_rebuild(built):
    built.write(LINES.replace("word.upper()", "word.title()"))
    assert "feature 'loud': its code has changed" in built.again(status=1).stderr
    on_two_nodes(built, "--keep")
    built.again()
    assert built.contents() == expected(WORDS) and not built.calls()
    built.again("--rebuild")
    assert built.calls() == each("loud") and fc.open(built.cache)["ant"]["loud"] == "Ant"


def test_a_new_field_at_its_default_changes_nothing(built):
    source = LINES.replace("(settings=[])", "")
    built.write(source)
    built.again("--keep")
    built.write(source.replace("    scale:", "    unit: str = 'm'\n    scale:"))
    built.again()
    assert not built.calls()
    assert "unit: 'm' in the cache, 'ft' now" in built.again("--set", "unit=ft", status=1).stderr


def test_a_setting_that_steers_the_listing_redoes_the_inputs_it_changes(built):
    built.again("--set", "longest=3")
    assert built.calls() == each("length", "loud", words=["dog"])
    assert built.contents() == expected(["ant", "bee", "dog", "eel"])


@pytest.mark.parametrize("flag", ["--keep", "--rebuild"])
def test_copied_inputs_are_refused_until_a_flag_says_which(built, flag):
    for path in (built.folder / "texts").iterdir():
        os.utime(path, (1e9, 1e9))
    message = built.again(status=1).stderr
    assert "probably copied" in message and "--keep" in message and "--rebuild" in message
    on_two_nodes(built, flag)
    built.again()
    assert built.calls() == ({} if flag == "--keep" else each("length", "loud"))
    assert built.contents() == expected(WORDS)


def test_an_unfinished_revision_hides_the_old_one(built):
    built.write(LINES.replace("        for word in", "        assert 'FAIL' not in os.environ\n        for word in"))
    (built.folder / "texts/e").write_text("elk")
    built.again("--keep", env={"FAIL": 1}, status=1)
    with pytest.raises(fc.BuildError, match="AssertionError"):
        fc.index(built.cache)
    assert not fc.index(built.cache, allow_partial=True).complete
    with pytest.warns(UserWarning, match="partial"):
        assert built.contents() == expected(WORDS[:-1])


def test_nodes_that_disagree_are_refused_and_a_rerun_settles_it(built):
    shutil.copytree(built.cache, built.folder / "other")
    (built.folder / "texts/f").write_text("fox")
    built.again()
    (built.folder / "texts/f").rename(built.folder / "texts/g")
    built.run("build", "job.py:job", "--inputs", "texts", "--out", "other")
    shutil.copytree(built.folder / "other", built.cache, dirs_exist_ok=True)
    with pytest.raises(fc.BuildError, match="2 different plans"):
        fc.index(built.cache)
    built.calls()
    built.again("--prune")
    assert built.contents() == expected([*WORDS, "fox"]) and not built.calls()


@pytest.mark.parametrize("flags", [[], ["--keep"]])
@pytest.mark.parametrize("scale", [1, 2])
def test_after_nodes_with_other_settings_have_raced_either_goes_on_with_its_own_results(project, scale, flags):
    project.write(LINES)
    (project.folder / "words").write_text(" ".join(WORDS))
    project.build("--inputs", "words")
    project.run("build", "job.py:job", "--inputs", "words", "--out", "other", "--set", "scale=2")
    shutil.copytree(project.folder / "other", project.cache, dirs_exist_ok=True)
    project.calls()
    assert "in the cache, 3 now" in project.build("--inputs", "words", "--set", "scale=3", status=1).stderr
    project.build("--inputs", "words", "--set", f"scale={scale}", *flags)
    assert project.contents() == expected(WORDS, scale) and not project.calls()


@pytest.mark.parametrize("change", ["input", "setting"])
def test_index_refuses_a_change_that_only_one_node_has_followed(project, change):
    (project.folder / "texts").mkdir()
    for number in range(4):
        (project.folder / f"texts/{number}").write_text(f"a{number} long{number}")
    project.write(LINES)
    project.build("--inputs", "texts")
    for number in range(2) if change == "input" else ():
        (project.folder / f"texts/{number}").write_text(f"b{number} long{number}")
    for rank in range(2):
        settings = ["--set", "longest=2"] if change == "setting" else []
        project.build("--inputs", "texts", "--node-rank", rank, "--num-nodes", 2, *settings)
        project.run("index", "cache", status=1 - rank)
    wanted = "a0 a1 a2 a3" if change == "setting" else "b0 long0 b1 long1 a2 long2 a3 long3"
    assert [key for key, _ in project.contents()] == wanted.split()


def test_a_rebuild_leaves_nothing_that_was_computed_under_keep(built):
    (built.folder / "texts/f").write_text("fox")
    built.again("--set", "scale=2", "--keep")
    built.again("--rebuild")
    assert built.contents() == expected([*WORDS, "fox"])


def test_where_listing_is_the_work_an_uncompared_setting_waits_for_rebuild(project):
    project.write("""
        @dataclass
        class job(fc.Job):
            count: int = field(default=1, compare=False)

            def samples(self, path):
                return [fc.Sample(f"k{number}", {}) for number in range(self.count)]
    """)
    project.build("--inputs", "job.py")
    assert "pass --rebuild" in project.build("--inputs", "job.py", "--set", "count=3").stderr
    project.build("--inputs", "job.py", "--set", "count=3", "--rebuild")
    assert len(project.contents()) == 3


@pytest.mark.parametrize("key", ["word", "None"])
def test_a_resumed_input_that_lists_otherwise_starts_again(project, key):
    project.write(f"""
        def job(path):
            for word in os.environ["WORDS"].split():
                if word == "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                yield fc.Sample({key}, dict(word=word))
                time.sleep(0.05)
    """)
    project.build("--inputs", "job.py", "--shard-size", 1, env={"WORDS": "a b c die"}, status=1)
    project.build("--inputs", "job.py", env={"WORDS": "x b c d"})
    assert [sample["word"] for _, sample in project.contents()] == list("xbcd")


SELECTING = """
@dataclass
class job(fc.Job):
    most: int = field(default=4, compare=False)

    def inputs(self):
        return [0, 1, 2]

    def samples(self, n):
        called("list", n)
        return [fc.Sample(f"{n}{k}", 10 * n + k, {"kind": "ab"[k % 2], "_rank": k * 3 + n}) for k in range(4)]

    def select(self, table):
        return table["_rank"].to_numpy() < self.most

    def compute(self, number):
        called("compute", number)
        return {"number": number}
"""


def computed(project):
    return sorted(int(call.split()[1]) for call in project.calls().elements() if call.startswith("compute"))


def test_a_wider_selection_computes_only_the_new_samples(project):
    project.write(SELECTING)
    for rank in range(2):
        project.build("--node-rank", rank, "--num-nodes", 2)
    fc.index(project.cache)
    assert computed(project) == [0, 1, 10, 20]
    assert fc.open(project.cache).tags.column_names == ["key", "input", "kind"]
    project.build("--set", "most=6")
    assert computed(project) == [11, 21]
    project.build("--set", "most=2")
    assert [key for key, _ in project.contents()] == ["00", "10"] and not computed(project)


def test_a_saved_selection_spares_each_node_the_others_inputs(project):
    project.write(SELECTING)
    output = project.run("plan", "job.py:job", "--out", "cache", "--save").stdout
    assert "4 selected" in output and "3  a" in output and "1  b" in output
    project.calls()
    listed = []
    for rank in range(3):
        project.build("--node-rank", rank, "--num-nodes", 3)
        listed.append({call for call in project.calls() if call.startswith("list")})
    assert sorted(map(sorted, listed)) == [["list 0"], ["list 1"], ["list 2"]]
    assert fc.index(project.cache).samples == 4


def test_plan_changes_nothing_and_forecasts_what_is_left(project):
    project.write("""
        def job(n):
            for _ in range(10):
                time.sleep(0.01)
                yield {"noise": np.random.default_rng(n).random(12_800)}
    """)
    (project.folder / "n.json").write_text(json.dumps(list(range(100))))
    output = project.run("plan", "job.py:job", "--inputs", "@n.json", "--out", "cache", "--num-nodes", 2).stdout
    assert not project.cache.exists()
    rows = {line[:10].strip(): line[10:] for line in output.splitlines()}
    assert rows["left"] == "100 inputs" and rows["node 1"] == "50 inputs; 50 left" and "about 1,000 left" in output
    assert 80 <= int(rows["disk"].split()[1]) <= 100 and rows["disk"].endswith("MB")  # 1,000 times 100 KB
    assert "on each of 2 nodes" in rows["time"] and "fit in" in rows["memory"]
