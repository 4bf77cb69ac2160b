import os
import shlex
import tarfile
import zipfile

import numpy as np
import pytest

import featcache as fc
from featcache.cli import featcache as commands
from featcache.recipes.embed import Embed
from tests.manual import ONE_CORE, blocks_for, run

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
LINES = ["a cat", "Grüße aus 東京, with a much longer line to pad the others", "word " * 400 + "end"]
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FROM_FILES, FROM_ARCHIVES = blocks_for(__file__)


def download(name):
    try:
        return transformers.AutoModel.from_pretrained(name).eval()
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} from Hugging Face: {error}")


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 50 + seed, 3), np.uint8))


def embedded(model, path, **options):
    job = Embed(model=str(model), **options)
    job.setup()
    found = [job.samples(item) for item in job.expand(str(path))]
    samples = [sample for some in found for sample in ([some] if isinstance(some, fc.Sample) else some)]
    return [sample["embedding"] for sample in job.compute_batch([sample.data for sample in samples])]


@pytest.fixture(scope="module")
def tokens():
    """The model's own output for each line, alone in its batch."""
    model, tokenizer = download(TEXT_MODEL), transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    with torch.no_grad():
        encoded = [tokenizer(line, truncation=True, max_length=256, return_tensors="pt") for line in LINES]
        return [model(**one).last_hidden_state[0] for one in encoded]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "lines.txt").write_bytes("\r\n\r\n".join(LINES).encode("utf-16"))
    return tmp_path / "lines.txt"


@pytest.fixture(scope="module")
def pooled():
    """The image model's own output for some images."""
    model, processor = download(IMAGE_MODEL), transformers.AutoImageProcessor.from_pretrained(IMAGE_MODEL)

    @torch.no_grad()
    def pooled(images):
        return model(**processor([image.convert("RGB") for image in images], return_tensors="pt")).pooler_output

    return pooled


def test_the_manuals_images_and_lines_equal_the_models_called_directly(pooled, tokens, text, tmp_path):
    from featcache.torch import loader

    folder = tmp_path / "imagenet/train"
    images = {"cat/a.png": picture(0), "cat/b.PNG": picture(1).convert("L"), "dog/a.png": picture(2).convert("RGBA")}
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    (folder / "README.txt").write_text("Pets")
    text.rename(tmp_path / "queries.txt")
    run(tmp_path, FROM_FILES, **ONE_CORE)

    ds = fc.open(tmp_path / "images")
    assert [(row["key"], row["class"]) for row in ds.tags.to_pylist()] == [(name, name[:3]) for name in images]
    (batch,) = loader(ds, 3, num_workers=0)
    np.testing.assert_allclose(batch["embedding"], pooled(images.values()), atol=1e-3)

    ds = fc.open(tmp_path / "queries")
    assert ([sample["text"] for sample in ds], ds.tags["line"].to_pylist()) == (LINES, [1, 3, 5])
    for sample, row in zip(ds, tokens):  # as its model card says: the mean, at length 1, of at most 256 tokens
        np.testing.assert_allclose(sample["embedding"], row.mean(0) / row.mean(0).norm(), atol=1e-5)


def test_the_manuals_archives_give_embeddings_and_filterbanks(pooled, tmp_path, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    picture(0).save(tmp_path / "cat.png")
    soundfile.write(tmp_path / "cat.wav", np.sin(np.arange(8000)), 16000)
    (tmp_path / "cat.txt").write_text("miaow")
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/0.tar", "w") as archive:
        for name in "cat.png", "cat.txt", "cat.wav":
            archive.add(tmp_path / name, name)
    monkeypatch.chdir(tmp_path)
    for line in FROM_ARCHIVES.code.splitlines():  # in this process, which has imported transformers already
        _, *arguments = shlex.split(line, comments=True)
        assert not commands.main([*arguments, "--workers", "0"], standalone_mode=False)

    (image,) = fc.open(tmp_path / "pictures")
    np.testing.assert_allclose(image["embedding"], pooled([picture(0)])[0], atol=1e-3)
    sound = fc.open(tmp_path / "speech")["cat"]
    assert (sound["fbank"].shape, sound["text"]) == ((50, 80), "miaow")


def test_other_poolings(tokens, text):
    for got, row in zip(embedded(TEXT_MODEL, text, pooling="none"), tokens):
        np.testing.assert_allclose(got, row, atol=1e-4)
    first = embedded(TEXT_MODEL, text, pooling="cls", normalize=True)[0]
    np.testing.assert_allclose(first, tokens[0][0] / tokens[0][0].norm(), atol=1e-5)
    short = embedded(TEXT_MODEL, text, pooling="none", max_length=5, dtype="bfloat16")[2]
    assert (short.shape, short.dtype) == ((5, 384), torch.bfloat16)


@pytest.fixture(scope="module")
def convnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("convnet")
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return folder, lambda image: model(**processor(image, return_tensors="pt")).pooler_output.detach().flatten()


def test_images_are_read_as_a_viewer_shows_them(convnet, tmp_path):
    grey, turned = picture(0).convert("L"), Image.Exif()
    turned[0x0112] = 6  # the orientation: turn a quarter clockwise to view
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    picture(1).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=turned)
    for got, image in zip(embedded(convnet[0], tmp_path), (grey.convert("RGB"), picture(1))):
        np.testing.assert_allclose(got, convnet[1](image), atol=1e-5)


def test_a_bad_image_fails_alone(convnet, tmp_path):
    (tmp_path / "data").mkdir()
    for seed in range(3):
        picture(seed).save(tmp_path / f"data/{seed}.png")
    (tmp_path / "data/1.png").write_bytes((tmp_path / "data/1.png").read_bytes()[:500])
    job = Embed(model=str(convnet[0]), batch_size=2)
    assert fc.build(job, tmp_path / "cache", inputs=tmp_path / "data", workers=0, max_failures=1).failures == 1
    assert fc.open(tmp_path / "cache").tag("key").to_pylist() == ["0.png", "2.png"]
    for sample, seed in zip(fc.open(tmp_path / "cache"), (0, 2)):
        np.testing.assert_allclose(sample["embedding"], convnet[1](picture(seed)), atol=1e-5)


@pytest.mark.usefixtures("tokens")
def test_a_paired_model_projects_both_kinds(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        TEXT_MODEL, model_input_names=["input_ids", "attention_mask"]
    )
    words = {**TINY, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.sep_token_id}
    config = transformers.CLIPConfig(text_config=words, vision_config={**TINY, "image_size": 32}, projection_dim=4)
    model, folder = transformers.CLIPModel(config).eval(), tmp_path / "model"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("a cat")
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(picture(0), return_tensors="pt")
    wanted = model(**tokenizer("a cat", return_tensors="pt"), **pixels)
    for name, vectors in ("a.png", wanted.image_embeds), ("a.txt", wanted.text_embeds):
        np.testing.assert_allclose(embedded(folder, tmp_path / name, normalize=True)[0], vectors[0].detach(), atol=1e-5)


def test_workers_take_the_gpus_in_turn(convnet, monkeypatch):
    """Only the choice of device: the move to it is recorded, not made."""
    moves = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(transformers.ResNetModel, "to", lambda model, device: moves.append(device) or model)
    for worker, device in (0, None), (1, None), (2, None), (1, "cpu"):
        monkeypatch.setenv("FEATCACHE_WORKER", str(worker))
        Embed(model=str(convnet[0]), device=device).setup()
    assert moves == ["cuda:0", "cuda:1", "cuda:0", "cpu"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jpg", b"", "a.jpg is empty, or no image"),
        ("a.ppm", b"P6 9 9 255 abc", "a.ppm is cut off"),
        ("a.txt", b"a cat", "a.txt is not an image, but .* takes images"),
        ("a.csv", b"text\na cat", "a.csv is a table"),
    ],
)
def test_a_bad_image_is_named(convnet, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(fc.Error, match=message):
        embedded(convnet[0], tmp_path / name)


@pytest.mark.usefixtures("tokens")
def test_a_bad_line_is_named(text):
    text.write_bytes("fine\ncafé".encode("cp1252"))
    with pytest.raises(fc.Error, match="line 2 is not UTF-8"):
        embedded(TEXT_MODEL, text)


def test_models_and_devices_that_cannot_serve_are_refused(convnet, tmp_path):
    with pytest.raises(fc.UsageError, match="does not load"):
        Embed(model=str(tmp_path)).setup()
    for device in "gpu", "cuda:99":
        with pytest.raises(fc.UsageError, match=f"cannot run on the device {device}"):
            Embed(model=str(convnet[0]), device=device).setup()
    for file in convnet[0].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[2]).save_pretrained(tmp_path)
    with pytest.raises(fc.UsageError, match=r"lacks \d+ weights"):
        Embed(model=str(tmp_path)).setup()


def test_archives_and_tables_give_what_loose_files_do(tokens, tmp_path):
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
    with zipfile.ZipFile(tmp_path / "shard.zip", "w") as archive:
        for seed in range(2):
            archive.write(tmp_path / f"{seed}.png", f"cats/{seed}.PNG")
        archive.writestr("cats/1.cls", "7\n")
        archive.writestr("README.md", "")

    def built(out, inputs, model):
        fc.build(Embed(model=model), tmp_path / out, inputs=inputs, workers=0)
        return fc.open(tmp_path / out)

    ds = built("images", tmp_path / "shard.zip", IMAGE_MODEL)
    assert ds.tags.select(["key", "class", "member"]).to_pydict() == {
        "key": ["shard.zip/0", "shard.zip/1"],
        "member": ["cats/0.PNG", "cats/1.PNG"],
        "class": ["cats", "7"],
    }
    np.testing.assert_allclose(ds[1]["embedding"], embedded(IMAGE_MODEL, tmp_path / "1.png")[0], atol=1e-4)
    ds = built("texts", fc.rows([{"text": LINES[0]}]), TEXT_MODEL)
    np.testing.assert_allclose(ds[0]["embedding"], tokens[0].mean(0) / tokens[0].mean(0).norm(), atol=1e-5)
