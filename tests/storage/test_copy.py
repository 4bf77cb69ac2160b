import fsspec
import pytest

import featcache as fc
from tests.format.samples import exact


def test_a_copy_to_a_bucket_and_back(built, s3, tmp_path, cli):
    ds = fc.open(built)
    cli("copy", built, s3.url)
    assert "Intact" in cli("verify", s3.url).stdout
    assert "Removed 0 " in cli("clean", s3.url).stdout
    lost = next(name for name in s3.objects() if "/c.0" in name)
    s3.fs().rm(f"{s3.url}/{lost}")
    remote = fc.copy(ds, s3.url)
    for name, part in {"whole": slice(None), "some": slice(None, None, -7)}.items():
        copied = fc.copy(remote[part], tmp_path / name)
        assert exact(list(copied)) == exact(list(ds[part]))
        assert copied.tags == ds[part].tags


def test_a_copy_from_a_web_server(built, web, tmp_path):
    web.put(built)
    assert exact(list(fc.copy(fc.open(web.url), tmp_path))) == exact(list(fc.open(built)))
    with pytest.raises(fc.UsageError):
        fc.copy(fc.open(built), f"{web.url}/copy")


def test_labels_from_a_url(built):
    ds = fc.open(built)
    fsspec.filesystem("memory").pipe("/labels.tsv", f"key\tlabel\n{ds.key(2)}\tyes\n".encode())
    assert ds.with_tags("memory://labels.tsv").filter(label="yes").key(0) == ds.key(2)
