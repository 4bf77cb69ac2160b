import pytest

import featcache as fc


class Logs(fc.Job):
    """An input is (its number, its samples, how many of them fail). With -1, the input itself fails."""

    def samples(self, log):
        _, samples, bad = log
        if bad < 0:
            raise ValueError("unreadable log")
        return [number < bad for number in range(samples)]

    def compute(self, is_bad):
        if is_bad:
            raise ValueError("bad frame")
        return {"x": 1}


def logs(*shapes):
    return [(number, *shape) for number, shape in enumerate(shapes)]


def test_failed_inputs_are_held_against_inputs(tmp_path):
    inputs = logs(*[(200, 0), (200, -1)] * 2)
    with pytest.raises(
        fc.BuildError,
        match=r"(?s)2 failures \(2 of 4 inputs\), more than --max-failures 1% allows:.*\(400 samples\) is kept",
    ):
        fc.build(Logs(), tmp_path, inputs=inputs, workers=1, max_failures="1%")
    with pytest.raises(fc.BuildError, match="2 of 4 inputs"):
        fc.index(tmp_path, max_failures="49%")
    assert fc.index(tmp_path, max_failures="50%").complete


def test_failed_samples_are_held_against_samples_and_a_count_covers_both(tmp_path):
    inputs = logs((10, 0), (10, 5), *[(0, 0)] * 7, (10, -1))
    with pytest.raises(fc.BuildError, match=r"6 failures \(1 of 10 inputs, 5 of 20 samples\)"):
        fc.build(Logs(), tmp_path, inputs=inputs, workers=1, max_failures="24%")
    with pytest.raises(fc.BuildError, match="pass --max-failures 6"):
        fc.index(tmp_path, max_failures=5)
    assert fc.index(tmp_path, max_failures=6).complete
    assert fc.index(tmp_path, max_failures="25%").complete


def test_one_node_may_have_all_the_failed_inputs_that_the_cache_allows(tmp_path):
    inputs = logs((1, -1), *[(1, 0)] * 9)
    for rank in range(2):
        fc.build(Logs(), tmp_path, inputs=inputs, workers=1, max_failures="10%", node_rank=rank, num_nodes=2)
    assert fc.index(tmp_path, max_failures="10%").failures == 1


@pytest.mark.parametrize("shapes", [[(1, -1)] * 2, [(2, 2)], [(1, -1)] * 40])
def test_when_everything_failed_no_allowance_is_suggested(tmp_path, shapes):
    with pytest.raises(fc.BuildError, match="Fix the job or its inputs") as caught:
        fc.build(Logs(), tmp_path, inputs=logs(*shapes), workers=1)
    # An early stop cannot know that the rest would fail too, so it names the flag with a condition.
    assert "max-failures" not in str(caught.value).partition("If only these inputs are bad")[0]
