"""`embed` against each model's own library, and what becomes of the first release's caches."""

import importlib
import json
import os
import sys

import numpy as np
import pytest

import featcache as fc
from featcache.job.identity import Contents
from featcache.recipes.embed import Embed

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", "the", "cat", "sat", "dog", "ran"]
LINES = ["The Cat sat", "the dog ran [SEP] the DOG sat the cat ran", "cat"]
PROMPT = {"prompts": {"q": "Query : "}, "default_prompt_name": "q"}
VARIANTS = {
    "plain": {},
    "lower case": {"transformer": {"do_lower_case": True}},
    "lower case already": {"transformer": {"do_lower_case": True}, "lowers": True},
    "prompt": {"model": PROMPT},
    "prompt on request": {"model": {"prompts": PROMPT["prompts"]}},
    "prompt not pooled": {
        "model": PROMPT,
        "transformer": {"do_lower_case": True},
        "pooling": {"include_prompt": False},
    },
    "shortened": {"model": {"truncate_dim": 6}},
    "shortened to its width": {"model": {"truncate_dim": 16}},
    "older name": {"transformer": {"max_seq_length": 5}, "kind": "roberta"},
    "options": {"transformer": {"config_args": {"hidden_act": "relu"}}},
    "last token": {
        "pooling": {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True},
        "model": {**PROMPT, "truncate_dim": 6},
    },
}


@pytest.fixture(scope="module")
def library():
    load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    return load("sentence_transformers")


def tokenizer_in(folder, lowers=False, **options):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowers, **options).save_pretrained(folder)


def sentence_model(folder, model=(), transformer=(), pooling=(), lowers=False, kind="bert"):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **SMALL)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer_in(folder, lowers)
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"}
            for name, path in modules.items()
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True, **dict(pooling)},
        f"sentence_{kind}_config.json": {"max_seq_length": 64, **dict(transformer)},
        "config_sentence_transformers.json": dict(model),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def masked_autoencoder(folder, **options):
    config = transformers.ViTMAEConfig(image_size=32, patch_size=8, initializer_range=0.5, **SMALL, **options)
    transformers.ViTMAEModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    return str(folder)


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    return tmp_path / "lines.txt"


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(0, 256, (40, 50 + seed, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{seed}.png")
    return tmp_path / "images"


def computed(model, path, **settings):
    job = Embed(str(model), **settings)
    job.setup()
    found = [job.samples(item) for item in job.expand(str(path))]
    samples = [sample for some in found for sample in ([some] if isinstance(some, fc.Sample) else some)]
    return job.compute_batch([sample.data for sample in samples])


def assert_embeddings(samples, wanted):
    assert len(samples) == len(wanted)
    for sample, row in zip(samples, wanted):
        np.testing.assert_allclose(sample["embedding"], row, atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_lines_equal_sentence_transformers(library, tmp_path, lines, variant):
    model = sentence_model(tmp_path / "model", **VARIANTS[variant])
    theirs = library.SentenceTransformer(model, device="cpu", local_files_only=True)
    assert_embeddings(computed(model, lines), theirs.encode(LINES))
    assert_embeddings(computed(model, lines, normalize=True), theirs.encode(LINES, normalize_embeddings=True))
    if variant != "options":
        assert_embeddings(computed(model, lines, pooling="none"), theirs.encode(LINES, output_value="token_embeddings"))
    theirs.max_seq_length = 7
    del theirs[-1]
    assert_embeddings(computed(model, lines, normalize=False, max_length=7), theirs.encode(LINES))


def test_further_layers_run_and_missing_weights_are_refused(library, tmp_path, lines):
    from sentence_transformers.models import Dense

    theirs = library.SentenceTransformer(sentence_model(tmp_path / "plain"), device="cpu", local_files_only=True)
    theirs.append(Dense(16, 4))
    theirs.save(str(tmp_path / "dense"), create_model_card=False)
    assert_embeddings(computed(tmp_path / "dense", lines), theirs.encode(LINES))
    assert computed(tmp_path / "dense", lines, dtype="bfloat16")[0]["embedding"].dtype == torch.bfloat16
    config = transformers.BertConfig(vocab_size=len(WORDS), **{**SMALL, "num_hidden_layers": 2})
    config.save_pretrained(tmp_path / "dense")
    with pytest.raises(fc.UsageError, match=r"lacks \d+ weights"):
        computed(tmp_path / "dense", lines)


def test_only_further_layers_need_sentence_transformers(tmp_path, lines, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    model = sentence_model(tmp_path / "all", {**PROMPT, "truncate_dim": 6}, {"do_lower_case": True})
    assert computed(model, lines)[0]["embedding"].shape == (6,)
    with pytest.raises(fc.UsageError, match="lasttoken pooling, which needs sentence-transformers"):
        computed(sentence_model(tmp_path / "last", **VARIANTS["last token"]), lines)


@pytest.mark.parametrize(
    ("kind", "layer", "message"),
    [
        ("SparseEncoder", "sentence_transformers.sparse_encoder.models.SpladePooling", "gives no dense embedding"),
        ("SentenceTransformer", "custom.Head", r"runs code of its own \(custom.Head\)"),
    ],
)
def test_layers_that_give_no_embedding_are_not_passed_over(tmp_path, lines, kind, layer, message):
    model = sentence_model(tmp_path, {"model_type": kind})
    first = json.loads((tmp_path / "modules.json").read_text())[0]
    (tmp_path / "modules.json").write_text(json.dumps([first, {"name": "1", "path": "1", "type": layer}]))
    with pytest.raises(fc.UsageError, match=message):
        computed(model, lines)
    assert computed(model, lines, pooling="mean")[0]["embedding"].shape == (16,)


def test_a_masked_autoencoder_sees_every_patch_in_its_place(tmp_path, images):
    model = masked_autoencoder(tmp_path / "model")
    theirs = transformers.ViTMAEModel.from_pretrained(model, mask_ratio=0.0)
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    pixels = processor([Image.open(path) for path in sorted(images.iterdir())], return_tensors="pt")
    tokens = theirs(**pixels, noise=torch.arange(16.0).expand(2, 16)).last_hidden_state.detach()
    assert_embeddings(computed(model, images, pooling="none"), tokens)
    assert_embeddings(computed(model, images), tokens[:, 0])


def test_views_are_the_crops_that_they_say(tmp_path, images):
    model = masked_autoencoder(tmp_path / "model")
    fc.build(Embed(model, views=5), tmp_path / "cache", inputs=images, workers=0)
    first, second = fc.open(tmp_path / "cache")
    assert (second["boxes"][:2].tolist(), second["mirrored"][:2].tolist()) == ([[0, 0, 51, 40]] * 2, [False, True])
    assert len({tuple(box) for sample in (first, second) for box in sample["boxes"][2:].tolist()}) == 6
    pixels = np.asarray(Image.open(images / "1.png"))
    (tmp_path / "crops").mkdir()
    for number, ((left, top, right, bottom), mirrored) in enumerate(zip(second["boxes"], second["mirrored"])):
        crop = pixels[top:bottom, left:right]
        assert 0.38 <= crop.size / pixels.size <= 1
        Image.fromarray(crop[:, ::-1] if mirrored else crop).save(tmp_path / f"crops/{number}.png")
    assert_embeddings(computed(model, tmp_path / "crops"), second["embedding"])
    assert_embeddings(computed(model, images / "1.png", views=3), [second["embedding"][:3]])  # in another batch


def test_views_of_text_are_refused(tmp_path, lines):
    with pytest.raises(fc.UsageError, match="views is for images"):
        computed(sentence_model(tmp_path / "model"), lines, views=2)
    with pytest.raises(fc.UsageError, match="views is 0"):
        Embed("model", views=0)


def test_what_only_looks_like_an_input(tmp_path, images, capsys):
    config = transformers.CLIPConfig(
        text_config={**SMALL, "vocab_size": len(WORDS)}, vision_config={**SMALL, "image_size": 32}
    )
    model = tmp_path / "model"
    transformers.CLIPModel(config).save_pretrained(model)
    tokenizer_in(model, model_input_names=["input_ids", "attention_mask"])
    (model / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    (tmp_path / "train.txt").write_text("images/0.png 7\nimages/a cat.JPEG\n")
    with pytest.raises(fc.Error, match=r"train\.txt lists images"):
        computed(model, tmp_path / "train.txt")
    (tmp_path / "captions.txt").write_text("0.png\nthe cat sat.png\n")
    assert len(computed(model, tmp_path / "captions.txt")) == 2
    (tmp_path / "captions.ndjson").write_text('{"text": "the cat"}\n')
    with pytest.raises(fc.UsageError, match="is a table"):
        computed(model, tmp_path / "captions.ndjson")
    Image.open(images / "0.png").save(tmp_path / "stack.tif", save_all=True, append_images=[Image.new("RGB", (9, 9))])
    assert_embeddings(computed(model, tmp_path / "stack.tif"), [computed(model, images / "0.png")[0]["embedding"]])
    assert "stack.tif has several frames" in capsys.readouterr().err


def first_releases_cache(out, inputs, model, monkeypatch, **settings):
    """With a plan that lacks the corrections, as that release's do, and embeddings of zeros."""
    job = Embed(model, **settings)
    job.corrections = Contents()
    with monkeypatch.context() as patch:
        patch.delattr(Embed, "_refresh_contents")
        patch.setattr(Embed, "compute_batch", lambda _, items: [{"embedding": np.zeros(16, "f4")}] * len(items))
        fc.build(job, out, inputs=inputs, workers=0)


@pytest.mark.parametrize(
    ("variant", "pooling", "fault"),
    [
        ("masked", "auto", "mask 75% of each image's patches"),
        ("shuffled", "none", "shuffle"),
        ("shuffled", "auto", None),
        ("lower case", "mean", "do_lower_case"),
        ("lower case already", "auto", None),
        ("prompt", "auto", "default prompt 'Query : '"),
        ("prompt on request", "auto", None),
        ("shortened", "auto", "truncate_dim of 6"),
        ("shortened", "mean", None),
        ("shortened to its width", "auto", None),
        ("older name", "auto", "max_seq_length of 5"),
    ],
)
def test_only_the_caches_that_a_fault_touched_need_mending(
    tmp_path, lines, images, monkeypatch, variant, pooling, fault
):
    if variant in VARIANTS:
        inputs, model = lines, sentence_model(tmp_path / "model", **VARIANTS[variant])
    else:
        inputs, model = images, masked_autoencoder(tmp_path / "model", mask_ratio=0.75 * (variant == "masked"))
    out = tmp_path / "cache"
    first_releases_cache(out, inputs, model, monkeypatch, pooling=pooling)

    def build(**flags):
        return fc.build(Embed(model, pooling=pooling), out, inputs=inputs, workers=0, **flags)

    if fault:
        with pytest.raises(fc.BuildError, match=f"needs rebuilding.*{fault}.*--rebuild"):
            build(keep=True)
        if variant not in ("masked", "prompt"):  # all are mended alike
            return
        build(rebuild=True)
        assert_embeddings(fc.open(out), [sample["embedding"] for sample in computed(model, inputs, pooling=pooling)])
    assert build().computed == 0
    assert fc.open(out)[0]["embedding"].any() == bool(fault)


def test_a_finished_cache_needs_no_model_and_is_checked_once_that_is_back(tmp_path, lines, monkeypatch):
    model, out = sentence_model(tmp_path / "model", PROMPT), tmp_path / "cache"
    first_releases_cache(out, lines, model, monkeypatch)
    os.rename(model, tmp_path / "away")
    assert fc.build(Embed(model), out, inputs=lines, workers=0).computed == 0
    os.rename(tmp_path / "away", model)
    with pytest.raises(fc.BuildError, match="needs rebuilding"):
        fc.build(Embed(model), out, inputs=lines, workers=0)


def test_offline_a_file_that_was_never_fetched_is_not_taken_for_absent(tmp_path, lines, monkeypatch, capsys):
    repository, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    sentence_model(snapshot := repository / "snapshots" / commit, PROMPT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (snapshot / "config_sentence_transformers.json").rename(tmp_path / "unfetched")
    first_releases_cache(tmp_path / "cache", lines, "someone/tiny", monkeypatch)
    assert "any default prompt or truncate_dim in it is not applied" in capsys.readouterr().err
    assert fc.build(Embed("someone/tiny"), tmp_path / "cache", inputs=lines, workers=0).computed == 0
    (tmp_path / "unfetched").rename(snapshot / "config_sentence_transformers.json")
    with pytest.raises(fc.BuildError, match="needs rebuilding"):
        fc.build(Embed("someone/tiny"), tmp_path / "cache", inputs=lines, workers=0)


def test_max_length_cuts_siglips_lines_and_leaves_their_padding(tmp_path, lines, images, monkeypatch):
    words = {**SMALL, "vocab_size": len(WORDS), "max_position_embeddings": 16, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.SiglipConfig(text_config=words, vision_config={**SMALL, "image_size": 32})
    siglip, model = transformers.SiglipModel(config).eval(), tmp_path / "model"
    siglip.save_pretrained(model)
    tokenizer_in(model, model_input_names=["input_ids"])
    (model / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    the_dog_ran = torch.tensor([[2, 7, 10, 11, 3] + [0] * 11])
    wanted = siglip.text_model(input_ids=the_dog_ran).pooler_output.detach()
    assert_embeddings(computed(model, lines, max_length=5)[1:2], wanted)
    for inputs in images, lines:
        first_releases_cache(tmp_path / f"of-{inputs.stem}", inputs, str(model), monkeypatch, max_length=5)
    job = Embed(str(model), max_length=5)
    assert fc.build(job, tmp_path / "of-images", inputs=images, workers=0).computed == 0
    with pytest.raises(fc.BuildError, match=r"needs rebuilding.*padded lines to 5 tokens"):
        fc.build(job, tmp_path / "of-lines", inputs=lines, workers=0)
