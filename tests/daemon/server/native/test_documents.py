import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.server.native.documents import MAX_PART_BYTES, Document, check_entries
from cacheproxy._daemon.server.native.manifests import Post
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError

GOOD = '"s3://data/a",'

urls = st.text('"\\[]{},: \nurls猫😀', min_size=1, max_size=12).map("s3://data/".__add__)
ranged = st.fixed_dictionaries(
    {"url": urls, "start": st.integers(0, 9), "end": st.none() | st.integers(10, 2**40)}
)
jobs = st.sampled_from(['"urls": [', "urls", "\\", "]}", "猫"])
documents = st.builds(
    lambda entries, job, order: {key: {"urls": entries, "job": job}[key] for key in order},
    st.lists(urls | ranged, max_size=8),
    jobs,
    st.permutations(["urls", "job"]),
)


def parse(text, slice_bytes=2**14):
    data = text if isinstance(text, bytes) else text.encode()
    document, entries = Document(Post), []
    for start in range(0, len(data), slice_bytes):
        if run := document.feed(data[start : start + slice_bytes]):
            check_entries(run)
            entries += json.loads(run.text)
    return {"urls": entries, "job": document.finish().job}


@given(documents, st.integers(1, 200), st.sampled_from([None, 0, 4]), st.booleans())
def test_any_slicing_gives_what_one_decode_gives(document, slice_bytes, indent, escaped):
    assert parse(json.dumps(document, indent=indent, ensure_ascii=escaped), slice_bytes) == document


@given(documents, st.integers(1, 60), st.data())
def test_a_damaged_body_is_refused_or_read_as_json_reads_it(document, slice_bytes, data):
    text = json.dumps(document).encode()
    at = data.draw(st.integers(0, len(text)))
    extra = data.draw(st.sampled_from([b"", b",", b"]", b"[", b"{", b"}", b'"', b"\\", b"\xff"]))
    damaged = text[:at] + extra + text[at + data.draw(st.integers(0, 3)) :]
    try:
        result = parse(damaged, slice_bytes)
    except InvalidRequestError:
        return
    assert result == {"job": None, **json.loads(damaged)}


@pytest.mark.parametrize("slice_bytes", [1, 2, 1000])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding, slice_bytes):
    text = '{\r\n"urls": [\r\n"s3://data/猫😀"\r\n]\r\n}\r\n'
    assert parse(text.encode(encoding), slice_bytes)["urls"] == ["s3://data/猫😀"]


@pytest.mark.parametrize(
    "entry",
    [
        '"data/a"',
        '"s3://data"',
        '"s3://data/"',
        '"s3://da ta/a"',
        '"ftp://data/a"',
        '"s3://data/' + "猫" * 342 + '"',
        '"s3://data/\\ud800"',
        '"s3://data/\\q"',
        '"s3://data/a" "s3://data/b"',
        "5",
        "null",
        "",
        '["s3://data/a"]',
        '{"url": "s3://data/a", "size": 1}',
        '{"url": {"url": "s3://data/a"}}',
        '{"url": "s3://data/a", "start": -1}',
        '{"url": "s3://data/a", "start": 5, "end": 5}',
        '{"url": "s3://data/a", "end": 1e30}',
        '{"start": 1}',
    ],
    ids=lambda entry: ascii(entry[:40]),
)
@pytest.mark.parametrize("after", [1, 3000])
def test_a_bad_entry_is_named_by_its_index(entry, after):
    with pytest.raises(InvalidRequestError, match=r"^urls\[2500\]"):
        parse('{"urls": [' + GOOD * 2500 + entry + "," + (GOOD * after)[:-1] + "]}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        (codecs.BOM_UTF8, "not valid JSON"),
        ("s3://data/a\n", "not valid JSON"),
        ('["s3://data/a"]', "Expected `object`"),
        ("{}", "missing required field `urls`"),
        ('{"urls": "s3://data/a"}', "Expected `array`"),
        ('{"urls": ["s3://data/a",]}', "ends with a comma"),
        ('{"urls": ["s3://data/a"', "truncated"),
        ('{"urls": ["s3://data/a"]', "truncated"),
        ('{"urls": []} {}', "trailing"),
        ('{"urls": [], "jobs": "x"}', "unknown field `jobs`"),
        ('{"urls": [], "job": 5}', "job"),
        ('{"urls": [], "urls": ["s3://data/a"]}', "urls"),
        ('{"urls": ["s3://data/a"], "urls": []}', "twice"),
        (b'{"urls": ["s3://data/\xe9"]}', "urls[0] is not valid JSON"),
    ],
)
def test_a_malformed_body_gets_the_cause_and_an_example(text, words):
    with pytest.raises(InvalidRequestError) as caught:
        parse(text)
    assert words in str(caught.value)
    assert Post.example in str(caught.value)


@pytest.mark.parametrize(
    ("start", "filler", "error"),
    [
        (b"", b"[", InvalidRequestError),
        (b'{"urls": [', b"[", InvalidRequestError),
        (b'{"urls": [], "job": ', b'{"a":', InvalidRequestError),
        (b'{"extra": 1, "urls": [', GOOD.encode(), InvalidRequestError),
        (b'{"urls": ["s3://data/', b"k", LimitExceededError),
        (b'{"job": "', b"k", LimitExceededError),
    ],
)
def test_depth_and_length_are_refused_within_two_slices(start, filler, error):
    document = Document(Post)
    endless = filler * (MAX_PART_BYTES // len(filler))
    with pytest.raises(error):
        list(map(document.feed, [start + endless[100:], endless]))
