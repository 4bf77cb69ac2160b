"""A real Hugging Face dataset, as a source of rows and inside `fc.cache`."""

import numpy as np
import pytest

import featcache as fc

datasets = pytest.importorskip("datasets")

ROWS = [{"id": f"r{number}", "text": "word " * (number % 5), "label": number % 3} for number in range(300)]


def table(rows=ROWS):
    return datasets.Dataset.from_list(rows)


def counted(row):
    return {"words": len(row["text"].split()), "label": row["label"]}


def build(source, out, job=counted, **options):
    return fc.build(job, out, inputs=fc.rows(source, key="id"), **{"workers": 0, **options})


def test_a_shuffled_and_filtered_dataset_keeps_its_order_in_a_worker(tmp_path):
    source = table().shuffle(seed=0).filter(lambda row: row["label"])
    build(source, tmp_path, workers=1)
    stored = fc.open(tmp_path)
    assert stored.tags["key"].to_pylist() == list(source["id"])
    assert list(stored) == [{"words": int(row["id"][1:]) % 5, "label": row["label"]} for row in source]


def test_only_the_block_of_an_edited_row_is_computed_again(tmp_path):
    build(table(), tmp_path)
    assert build(table(), tmp_path).computed == 0
    edited = [{**row, "label": 9} if row["id"] == "r217" else row for row in ROWS]
    assert 0 < build(table(edited), tmp_path).computed < 30
    assert [sample["label"] for sample in fc.open(tmp_path)] == [row["label"] for row in edited]


def test_another_transform_makes_the_cache_stale(tmp_path):
    def scaled(factor):
        return table().with_transform(lambda rows: {**rows, "label": [factor * label for label in rows["label"]]})

    assert fc.cache(scaled(2), tmp_path / "items", workers=0)[5]["label"] == 4
    tmp_path /= "rows"
    build(scaled(2), tmp_path)
    assert fc.open(tmp_path)["r5"]["label"] == 4
    with pytest.raises(fc.BuildError, match="factor: 2 → 3"):
        build(scaled(3), tmp_path)


def test_images_come_decoded(tmp_path):
    image = pytest.importorskip("PIL.Image")
    pixels = [np.full((2, 3), number, np.uint8) for number in range(5)]
    source = datasets.Dataset.from_dict({"id": list("abcde"), "image": list(map(image.fromarray, pixels))})
    build(source, tmp_path, lambda row: {"pixels": np.array(row["image"])})
    np.testing.assert_array_equal([sample["pixels"] for sample in fc.open(tmp_path)], pixels)


def test_fc_cache_gives_its_items_and_refuses_another_shuffle(tmp_path):
    assert list(fc.cache(table(), tmp_path, workers=0)) == ROWS
    with pytest.raises(fc.BuildError, match="other rows"):
        fc.cache(table().shuffle(seed=0), tmp_path, workers=0)
