import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.globs import Glob, Members, escape, is_glob


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("*.jpg", ["a.jpg", ".jpg", "a\n.jpg"], ["a/b.jpg", "a.JPG", "a.jpg\n", "axjpg"]),
        ("a/?", ["a/b", "a/漢"], ["a/", "a//", "a/bc"]),
        ("a/*", ["a/b", "a/.hidden"], ["a/", "a/b/", "a/b/c"]),
        ("*/", ["a/"], ["a", "a/b"]),
        ("[a-c][!0-4][^x]", ["b5y"], ["d5y", "b4y", "b5x", "b/y"]),
        ("[*][?][[][]]", ["*?[]"], ["ab[]"]),
        ("a[b*", ["a[b", "a[bc"], ["ab"]),
        ("[z-a]*", [], ["a", "z", "-"]),
        ("a/**", ["a/b", "a/b/c"], ["a", "a/", "a/b/", "ab/c"]),
        ("**/x", ["x", "a/x", "a//b/x", "/x"], ["ax", "x/a"]),
        ("a/**/b/*", ["a/b/c", "a/b/b/b/c"], ["a/b/c/d"]),
        ("a/**.jpg", ["a/b.jpg", "a/b/c.jpg"], ["a.jpg"]),
        ("*.{jpg,png}", ["a.jpg", "a.png"], ["a.gif", "a.{jpg,png}"]),
        ("{a,b*}/x{,[,]}", ["a/x", "bc/x,"], ["ab/x"]),
        ("{a}*{b,", ["{a}x{b,"], ["ax{b,"]),
        ("s-{08..11}", ["s-08", "s-10", "s-11"], ["s-8", "s-07", "s-12", "s-010", "s-{08..11}"]),
        ("{11..8}", ["8", "11"], ["08", "7"]),
        ("{1..010}", ["001", "010"], ["1", "10"]),
        ("{00..10..5}{a..c}", ["00a", "05b", "10c"], ["01a", "5a", "00d"]),
        ("{9..2..3}", ["9", "6", "3"], ["2", "5"]),
        ("{-1..1}", ["-1", "0", "1"], ["2"]),
        ("*{1..20}*x", ["a20bx", "301x"], ["0x"]),
        ("{1..b}*", ["{1..b}"], ["1"]),
        ("[{]a,b}*", ["{a,b}"], ["a"]),
    ],
)
def test_what_a_pattern_matches(pattern, matching, other):
    glob = Glob(pattern)
    assert [key for key in matching + other if glob.matches(key)] == matching


def test_braces_make_a_glob_if_they_hold_a_list_or_a_range():
    assert all(map(is_glob, ["a*", "a?", "a[b]", "{a,b}", "{1..3}", "{a..f..2}"]))
    assert not any(map(is_glob, ["a", "{a}", "{a/,b}", "{1..}", "{3f2a-b1}"]))


@given(st.integers(0, 1200), st.integers(0, 1200), st.integers(0, 5))
def test_a_range_matches_exactly_its_members(first, last, width):
    ends = [str(end).zfill(width) for end in (first, last)]
    padded = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    members = {str(n).zfill(padded) for n in range(min(first, last), max(first, last) + 1)}
    glob = Glob("{{{}..{}}}".format(*ends))
    keys = {str(n).zfill(digits) for n in range(1300) for digits in range(1, 6)}
    assert set(filter(glob.matches, keys)) == members


@pytest.mark.parametrize(
    ("pattern", "keys", "ending"),
    [
        ("s-{08..11}", ["s-08", "s-11"], "2 of the 4 members of the braces in 'it': '09', '10'"),
        ("{0..999999}", ["1"], "'0', '2', '3', ..."),
        ("{a,b}/{0..1}", ["a/0", "a/1", "b/0"], ": 'b' with '1'"),
        ("{a,b}/*.{jpg,png}", ["a/1.jpg"], ": 'b'"),
        ("**/*-{1..2}.tar", ["x/y/a-1.tar"], ": '2'"),
        ("*.{jpg,png}", ["a.jpg"], None),
        ("{9..10}*", ["9.a", "10.a"], None),
        ("{a,ab,a}*", ["ab"], None),
    ],
)
def test_which_members_of_the_braces_are_missed(pattern, keys, ending):
    members = Members(Glob(pattern))
    members.note(keys)
    shortfall = members.shortfall("it")
    assert shortfall is None if ending is None else shortfall.endswith(ending)


def test_an_unclear_or_huge_pattern_is_refused():
    with pytest.raises(InvalidRequestError, match=r"folder/\*\*/"):
        Glob("a**b")
    with pytest.raises(LimitExceededError, match="256"):
        Glob("{a,b}" * 200 + "*")
    for pattern in ("{0..1000000}", "{0..1000}/{0..999}", f"{{0..{'9' * 1000}}}"):
        with pytest.raises(LimitExceededError, match="1,000,000"):
            Glob(pattern)


@pytest.mark.parametrize(
    ("pattern", "key"), [("*a" * 400 + "b", "a" * 1024), ("**/a/" * 200 + "b/c", "a/" * 500 + "c")]
)
def test_a_pattern_that_would_backtrack_for_ever_ends(pattern, key):
    assert not Glob(pattern).matches(key)


@given(st.text("ab/*?[]{},!^-\\", min_size=1), st.text("ab/*?[]{},!^-\\", min_size=1))
def test_an_escaped_key_matches_only_itself(key, other):
    glob = Glob(escape(key))
    assert glob.matches(key)
    assert glob.matches(other) == (other == key)


PIECES = {
    "a": "a",
    "b": "b",
    "?": "[^/]",
    "*a": "[^/]*a",
    "[!a]": "[^a/]",
    "{a,bb}": "(a|bb)",
    "/": "/",
    "/**/a": "/([^/]*/)*a",
}


@settings(max_examples=200)
@given(st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=4), st.data())
def test_a_glob_agrees_with_a_regular_expression(pieces, data):
    glob, expression = Glob("".join(pieces)), re.compile("".join(map(PIECES.get, pieces)))
    keys = st.text("ab/", min_size=1, max_size=6) | st.from_regex(
        expression, fullmatch=True, alphabet="ab/"
    )
    for key in data.draw(st.lists(keys, min_size=4, max_size=8)):
        assert glob.matches(key) == bool(expression.fullmatch(key))
