import numpy as np
import pytest

import featcache as fc

ODD_KEY = "$\\odd$ \x1b[31m语"
RED, BLUE = (0xD1, 0x37, 0x2B), (0x2A, 0x6F, 0xC9)  # the sample's own track, and other vehicles


def samples(_):
    tree = {
        "ramp": np.arange(100, dtype=np.int16).reshape(10, 10),
        "holes": np.array([np.nan, np.inf, *range(9)], np.float32),
        "nested": {"ids": list(range(50)), 7: None, "parts": [np.zeros(2), {"text": "a\nb"}]},
    }
    yield fc.Sample("tree", tree, {"note": "bell\a", "speed": 1.5})
    shapes = [(1,), (5000,), (0, 3), (3, 20, 20), (20, 20, 3), (5, 20, 20), (2, 3, 4, 5), (1, 1), (3000, 2)]
    odd = {f"${shape}": np.random.default_rng(0).random(shape) for shape in shapes}
    odd.update(nan=np.full((4, 4), np.nan), huge=np.array([-1e308, 1e308]), bits=np.eye(3, dtype=bool))
    yield fc.Sample(ODD_KEY, {**odd, "points": np.zeros((0, 4)), "boxes": np.zeros((0, 7)), "more": [1, 2], "u": [2.0]})
    yield fc.Sample("words", {"text": "x" * 1000})
    # The target stands at the origin, and a vehicle 20 m ahead of it and 15 m to its left.
    history = np.zeros((2, 50, 5), np.float32)
    history[1, :, :2] = 20, 15
    yield fc.Sample("tracks", {"history": history, "history_valid": np.ones((2, 50), bool)})
    fbank = np.zeros((200, 40), np.float32)
    fbank[:50, :10] = 9  # loud at first, in the lowest filters
    yield fc.Sample("speech", {"fbank": fbank})


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    fc.build(samples, folder, inputs=["all"], workers=1)
    return folder


@pytest.fixture
def draw(cli, tmp_path):
    """The pixels of a sample's picture: (rows, columns, 3)."""
    image = pytest.importorskip("matplotlib.image")

    def run(*args):
        result = cli("show", *args, "--png", tmp_path / "a.png")
        assert "Warning" not in result.stderr
        return np.rint(image.imread(tmp_path / "a.png")[..., :3] * 255)

    return run


def where(pixels, colour, top=0):
    """The rows and the columns that have a colour, from the row `top` down."""
    return np.nonzero((abs(pixels[top:] - colour) < 12).all(axis=-1))


def test_a_sample_is_a_tree(cli, cache):
    assert cli("show", cache).stdout.splitlines() == [
        "key    tree",
        "input  all",
        r"tags   note='bell\x07', speed=1.5",
        "├─ ramp           int16 (10, 10)  0 to 99, mean 49.5",
        "├─ holes          float32 (11,)  0 to 8, mean 4, 1 NaN, 1 inf",
        "└─ nested",
        "   ├─ ids         list of 50  0, 1, 2, 3, 4, 5, 6, 7, …",
        "   ├─ 7           None",
        "   └─ parts       list of 2",
        "      ├─ [0]      float64 (2,)  0, 0",
        "      └─ [1]",
        r"         └─ text  str  'a\nb'",
    ]


def test_by_key_or_index(cli, cache):
    text = cli("show", cache, ODD_KEY).stdout
    assert text.startswith("key    $\\odd$ \\x1b[31m语\n")
    assert cli("show", cache, "--index", -4).stdout == text
    assert "x'… (1,000 characters)" in cli("show", cache, "--index", 2).stdout


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["3"], 1, "Keys look like tree. For a place in the cache, write --index 3."),
        (["--index", 5], 2, "numbered from 0 to 4"),
        (["tree", "--index", 0], 2, "not both"),
        (["words", "--png", "a.png"], 1, "no array to draw"),
        (["speech", "--png", "absent/a.png"], 1, "Cannot write absent/a.png"),
    ],
)
def test_mistakes(cli, cache, tmp_path, args, status, message):
    if "--png" in args:
        pytest.importorskip("matplotlib")
    assert message in cli("show", cache, *args, status=status, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_the_view_from_above_has_x_to_the_right_and_y_up(draw, cache):
    pixels = draw(cache, "tracks")
    target, other = (np.median(where(pixels, colour, top=120), axis=1) for colour in (RED, BLUE))
    up, right = target[0] - other[0], other[1] - target[1]
    assert up > 0
    assert right / up == pytest.approx(20 / 15, rel=0.1)


def test_a_spectrogram_has_time_to_the_right_and_pitch_up(draw, cache):
    pixels = draw(cache, "speech")
    rows, columns = where(pixels, (252, 253, 191))  # the brightest of the colour map
    assert np.median(rows) > 0.6 * pixels.shape[0]
    assert np.median(columns) < 0.25 * pixels.shape[1]


def test_arrays_of_any_shape_are_drawn(draw, cache):
    assert (draw(cache, ODD_KEY) < 250).any(axis=-1).mean() > 0.2


@pytest.mark.parametrize(("recipe", "colours"), [("av2", [RED, BLUE]), ("l5kit", [RED]), ("kitti", [BLUE])])
def test_the_recipes_samples_are_seen_from_above(draw, shared, tmp_path, recipe, colours):
    fc.build(recipe, tmp_path / "cache", inputs=shared / "data" / recipe, workers=1)
    pixels = draw(tmp_path / "cache", "--index", 1)
    assert (pixels == 255).all(axis=-1).mean() > 0.7  # heat maps would fill the page
    for colour in colours:
        assert len(where(pixels, colour, top=120)[0]) > 10
