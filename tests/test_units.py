import pytest

import featcache as fc
from featcache.units import parse_percent, parse_size, show_count, show_duration, show_size, show_some, show_text

GIB = 1_073_741_824


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((form, 40 * GIB) for form in ("40G", "40GB", "40 GiB", "40g", " 40 gb ", "40Gi", "40.0G", "40960M")),
        ("0.5g", GIB // 2),
        (".5G", GIB // 2),
        ("1k", 1024),
        ("2T", 2048 * GIB),
        ("123", 123),
        ("123 B", 123),
        (4096, 4096),
        (2e9, 2_000_000_000),
        ("80%", 800),
        ("12.5 %", 125),
        ("100%", 1000),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed, "--max-memory", whole=1000) == size


@pytest.mark.parametrize(
    "typed", ["", "G", "-1G", "0", "0%", "101%", "40 GG", "1,5G", "4 0G", "lots", "nan", None, True]
)
def test_what_is_no_size_is_refused_by_its_option(typed):
    with pytest.raises(fc.UsageError, match=r"--max-memory is .*40G.*80%"):
        parse_size(typed, "--max-memory", whole=1000)


def test_a_share_needs_a_whole():
    with pytest.raises(fc.UsageError, match="--shard-size") as caught:
        parse_size("50%", "--shard-size")
    assert "share" not in str(caught.value)


def test_percentages():
    assert [parse_percent(text) for text in ("0%", "2.5%", "5", "150%", 5)] == [0, 0.025, None, None, None]


def test_figures_are_shown_in_the_unit_that_suits_them():
    sizes = [0, 999, 1024, 1000 * 1024, 1.9 * GIB, 40 * GIB, 5000 * 1024 * GIB]
    assert list(map(show_size, sizes)) == ["0 B", "999 B", "1.0 KB", "1.0 MB", "1.9 GB", "40 GB", "5000 TB"]
    assert list(map(show_duration, [0.5, 90, 150, 9000, 259200])) == ["0.5 s", "90.0 s", "2.5 min", "2.5 h", "3.0 days"]
    assert [show_count(count, "input") for count in (0, 1, 1200)] == ["0 inputs", "1 input", "1,200 inputs"]


def test_names_are_safe_on_a_terminal():
    assert show_text("名前\x1b[2J\n\udce9") == r"名前\x1b[2J\n\udce9"
    assert show_some(["a", "b\t"]) == r"a, b\t"
    assert show_some(list("abcdefg")) == "a, b, c, d, e and 2 more"
    assert show_some(["a"], total=1501) == "a and 1,500 more"
