import pytest

import featcache as fc


def test_a_job_is_tried_in_this_process_on_a_bucket(s3):
    def job(n):
        return {"n": n}

    assert fc.build(job, s3.url, inputs=range(9), workers=0, limit=4).partial
    with pytest.warns(UserWarning, match="is partial"):
        assert list(fc.open(s3.url)) == [{"n": n} for n in range(4)]
    assert fc.build(job, s3.url, inputs=range(9), workers=0).computed == 5
