import numpy as np
import pytest

import featcache as fc
from tests.draw.samples import ODD_KEY, samples

RED, BLUE = (0xD1, 0x37, 0x2B), (0x2A, 0x6F, 0xC9)  # the sample's own track, and other vehicles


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
