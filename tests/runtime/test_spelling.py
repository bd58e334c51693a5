import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipdiet.runtime.spelling import MOST_WORDS, Speller

SPELLER = Speller("pizza\nhorse\nhouse\npita\ncat\n")


@pytest.mark.parametrize(
    ("typed", "mended"),
    [
        *[(typo, "pizza") for typo in ("piza", "pizzza", "pizxa", "ipzza", "pizaz", "pizzas")],
        ("pita", "pita"),
        ("hoxse", "horse"),
        ("catt", "cat"),
        ("cta", "cta"),
        ("pzaiz", "pzaiz"),
        ("pizzá hrose2, Piza", "pizzá horse2, Piza"),
        ("", ""),
    ],
)
def test_only_an_unknown_word_one_slip_from_a_known_one_changes(typed, mended):
    assert SPELLER.mend(typed) == mended


def test_only_the_first_words_are_looked_at():
    assert SPELLER.mend("piza " * 100).split().count("pizza") == MOST_WORDS


def slips(a, b):
    """The Damerau-Levenshtein distance, by its recurrence."""
    if not (a and b):
        return len(a + b)
    ways = [slips(a[1:], b) + 1, slips(a, b[1:]) + 1, slips(a[1:], b[1:]) + (a[0] != b[0])]
    if len(a) > 1 and a[:2] == b[1::-1]:
        ways.append(slips(a[2:], b[2:]) + 1)
    return min(ways)


@given(
    st.lists(st.text("ab", min_size=3, max_size=5), max_size=4),
    st.text("ab", min_size=4, max_size=4),
)
def test_it_takes_the_first_word_at_a_distance_of_one(words, typed):
    near = [word for word in words if slips(typed, word) == 1]
    expected = typed if typed in words or not near else near[0]
    assert Speller("\n".join(words)).mend(typed) == expected
