import codecs
import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheproxy import CacheProxyError, Client, InvalidRequestError, LimitExceededError
from cacheproxy._manifests import parse_manifest, read_manifest, source, write_manifest

HOME = "gs://data/set/index"
URLS = ["gs://data/set/cats/é 1.jpg", "gs://data/set/dogs/2.jpg", "gs://data/set/cats/3.jpg"]
PATHS = [url.removeprefix("gs://data/set/") for url in URLS]
LABELS = ["cat", "dog", "cat"]
ROWS = list(zip(LABELS, PATHS, strict=True))
RECORDS = [{"label": label, "img_path": path} for label, path in ROWS]


def lines(template: str) -> str:
    return "".join(template.format(label=label, path=path) + "\n" for label, path in ROWS)


CSV = "label,img_path\n" + lines("{label},/{path}")


def parse(content: str | bytes, name: str = HOME, **options):
    return parse_manifest(
        content.encode() if isinstance(content, str) else content, name, **options
    )


LABELLED = {
    "csv": CSV,
    "no header": lines("{label},{path}"),
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", " | "),
    "excel's hint": "sep=;\r\n" + CSV.replace(",", ";"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last line end": CSV.rstrip(),
    "utf-8 mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CSV.encode("utf-16-be"),
    "utf-16 with no mark": CSV.encode("utf-16-le"),
    "utf-32": CSV.encode("utf-32"),
    "windows-1252": CSV.encode("cp1252"),
    "gzip": gzip.compress(CSV.encode(), mtime=0),
    "capitals": CSV.replace("label,img_path", "LABEL,Img Path"),
    "unknown names": CSV.replace("label,img_path", "Tier,Bild"),
    "title": "Training set, March\nExported 12/03/2024\n\n" + CSV,
    "a title with the word images": "Dataset,images\n" + CSV,
    "a title that names a file": "Source file:,data.xlsx\n" + CSV,
    "padded title": "Images,\n,\n" + CSV,
    "title and no header": "My training set\n" + lines("{label},{path}"),
    "a row of totals": CSV + "Total,3\n",
    "a code fence": "```json\n" + json.dumps(RECORDS) + "\n```\n",
    "comments": "# made by split.py\n" + CSV + "# end\n",
    "empty rows": CSV.replace("\n", "\n\n,\n  \n"),
    "empty columns": ",label,img_path,,\n" + lines(",{label},{path},,"),
    "quotes and spaces": "label , img_path\n" + lines(' "{label}" , "{path}" '),
    "joined files": CSV.replace("dog,", "\ufefflabel,img_path\ndog,"),
    "pandas' index": ",label,img_path\n" + lines("0,{label},./{path}"),
    "backslashes": "label,img_path\n" + lines("{label},.\\{path}").replace("/", "\\"),
    "whole urls": lines("GS://data/set/{path},{label}"),
    "json": json.dumps(RECORDS, indent=2),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json rows": json.dumps(ROWS),
    "json columns": json.dumps({"label": LABELS, "img_path": PATHS}),
    "pandas' json": json.dumps({"y": dict(enumerate(LABELS)), "path": dict(enumerate(PATHS))}),
    "pandas' split json": json.dumps({"columns": ["y", "path"], "index": [0, 1, 2], "data": ROWS}),
    "json map": json.dumps(dict(zip(PATHS, LABELS, strict=True))),
    "json in a wrapper": json.dumps({"version": 2, "tags": [{"id": 1}], "images": RECORDS}),
    "nested json": json.dumps([{"y": label, "image": {"uri": path}} for label, path in ROWS]),
}
UNLABELLED = {
    "text": lines("{path}"),
    "urls": lines("gs://data/set/{path}"),
    "header": "File name\n" + lines("{path}"),
    "title": "All of my images\n\n" + lines("{path}"),
    "a comment that names a file": "# from all.csv, by hand\n" + lines("{path}"),
    "a word set apart": "Report\n\n" + lines("{path}"),
    "a word above urls": "Bilder\n" + lines("gcs://data/set/{path}"),
    "a spreadsheet's padding": lines("{path};;"),
    "steps": lines("./../set/{path}"),
    "json": json.dumps(PATHS),
    "the daemon's own json": json.dumps({"urls": URLS, "job": "x"}),
    "sagemaker": json.dumps([{"prefix": "gs://data/set/"}, *PATHS]),
}


@pytest.mark.parametrize("form", LABELLED)
def test_every_form_of_a_table_gives_the_same_rows(form):
    file = parse(LABELLED[form])
    assert file.urls == URLS
    assert file.labels() == ([0, 1, 0], ["cat", "dog"])


@pytest.mark.parametrize("form", UNLABELLED)
def test_every_form_of_a_list_gives_the_same_urls(form):
    file = parse(UNLABELLED[form])
    assert (file.urls, file.labels()) == (URLS, None)


@pytest.mark.parametrize(
    "keys",
    [
        ["d/a,b.jpg", "d/c,d.jpg"],
        ["a,b.jpg", "c.jpg", "d.jpg"],
        ["README", "a.jpg", "b.jpg"],
        ["0af3", "image_001", "77c1"],
        ["01 intro.mp3", "02 song.mp3"],
        ["[1] a.jpg", "#2.jpg", "t%20f.jpg", "a//b.jpg", "a/./b.jpg", "a+b?.jpg"],
        ["Red Kite/1.jpg", "Box Kite/2.jpg"],
        ["01 Live/01 intro.mp3", "01 Live/02 song.mp3"],
        ["{a}.jpg", "x/{b,c}.jpg", "100%.jpg", "c++.jpg"],
        ["a.jpg", "a.jpg"],
    ],
)
def test_odd_keys_in_a_list_stay_as_they_are(keys):
    assert parse("\n".join(keys)).urls == [f"gs://data/set/{key}" for key in keys]


def test_a_list_with_a_number_after_each_path():
    file = parse("n01/a.JPEG 0\nn02/my cat.JPEG  17\n")
    assert file.urls == ["gs://data/set/n01/a.JPEG", "gs://data/set/n02/my cat.JPEG"]
    assert file.labels() == ([0, 17], None)


def test_keys_with_no_extension_are_found_by_the_column_s_name():
    assert parse("size,key\n3,ab\n4,cd\n").urls == ["gs://data/set/ab", "gs://data/set/cd"]
    assert parse("size,sha\n3,ab\n", column="SHA").urls == ["gs://data/set/ab"]


def test_a_quoted_cell_may_hold_separators_and_line_ends():
    file = parse('path,caption\n"a,b.jpg","one,\n""two"""\nc.jpg,\n')
    assert file.urls == ["gs://data/set/a,b.jpg", "gs://data/set/c.jpg"]
    assert file.values("Caption") == ['one,\n"two"', ""]


def test_several_path_columns_come_row_by_row():
    file = parse("image,mask\na.jpg,a.png\nb.jpg,b.png", column=["mask", 1], base="s3://b/x")
    assert (len(file), file.width) == (2, 2)
    assert file.urls == [f"s3://b/x/{name}" for name in ("a.png", "a.jpg", "b.png", "b.jpg")]


@pytest.mark.parametrize(
    ("cells", "targets"), [("10 2", [10, 2]), ("1.0 2.0", [1, 2]), ("0,5 1e2", [0.5, 100.0])]
)
def test_numbers_stay_numbers(cells, targets):
    text = "path;score\n" + "".join(f"a.jpg;{cell}\n" for cell in cells.split())
    assert parse(text).labels() == (targets, None)


def test_labels_that_look_alike_are_merged_only_if_they_are_the_same_text(caplog):
    labels = parse("path,y\na.jpg,é\nb.jpg,e\u0301\nc.jpg,É\n").labels()
    assert labels == ([1, 1, 0], ["É", "é"])
    assert "different classes" in caplog.text


def test_what_was_skipped_or_assumed_is_noted():
    assert "line 1" in parse("My images\n" + CSV).notes[0]
    assert "Windows-1252" in parse(CSV.encode("cp1252")).notes[0]
    assert parse("\n".join(URLS[1:])).notes == []


@pytest.mark.parametrize(
    ("content", "options", "told"),
    [
        ("image,mask\na.jpg,a.png\n", {}, "'image', 'mask' all look like paths.*--column"),
        ("a,b\n1,2\n", {}, "none of the columns.*--column"),
        (CSV, {"column": "photo"}, "no column 'photo'.*'label', 'img_path'"),
        (CSV, {"column": 0}, "position from 1"),
        (CSV, {"name": "local.csv"}, "line 2.*relative path.*--base"),
        (CSV, {"base": "/mnt/data"}, "not an object URL"),
        (CSV, {"separator": "ab"}, "no separator"),
        (CSV + "cat,\n", {}, "line 5.*not a path"),
        (CSV + "cat,a,b.jpg\n", {}, "line 5 has more cells"),
        (CSV + 'cat,"a.jpg\ndog,b.jpg\n', {}, "line 5 opens a quote"),
        (CSV + "cat,../../a.jpg\n", {}, "line 5.*out of the bucket"),
        ("path,label\nc.jpg,cat\nd.jpg,cat\na,b.jpg,cat\n", {}, "line 4 has more cells"),
        ("a a.wav\nb flac -dc b.flac |\n", {}, "line 2 is a command and no path"),
        ("https://b.s3.amazonaws.com/a.jpg?versionId=3", {}, "line 1.*versionId"),
        ("https://b.s3.amazonaws.com.example.com/a.jpg", {}, "not in a bucket"),
        ("a-{0..999}-{0..9999}.tar", {}, "over 1,000,000 members"),
        pytest.param("a-{0..999999}.tar\n" * 99, {}, "too many paths", id="many ranges"),
        ('{"a": ["1.jpg"], "b": []}\n{}', {"column": ["a", "b"]}, "entry 1.*different numbers"),
        (CSV, {"template": "a.jpg"}, "no template"),
        (CSV, {"template": "{label"}, "no template"),
        (CSV, {"template": "{label:>9999999}"}, "no template"),
        (CSV, {"template": "{label.__class__}"}, "no column"),
        (CSV, {"template": "{label}", "column": 1}, "not both"),
        ("id,n\na,1\n,2\n", {"template": "{id}.png"}, "line 3.*not a path"),
        (CSV + "cat,https://example.com/a.jpg\n", {}, "line 5.*not in a bucket"),
        (CSV + f"cat,{'x' * 1025}.jpg\n", {}, "line 5.*limit is 1024"),
        ('{"path": "a.jpg"}\n{"path": "b.jpg"\n', {}, "line 3.*not valid JSON"),
        ('[{"path": "a.jpg"}, {"path": 7}]', {}, "entry 2.*not a path"),
        ('{"train": ["a.jpg"], "test": ["b.jpg"]}', {}, "'train', 'test' all hold paths"),
        pytest.param("[" * 100_000, {}, "nested too deeply", id="deep"),
        pytest.param("1," * 1000 + "a.jpg", {}, "limit is 1,000", id="wide"),
        ("", {}, "lists no objects"),
        ("label,img_path\n", {}, "lists no objects"),
        (b"PK\x03\x04\x14\x00", {}, "spreadsheet"),
        (b"\xff\xd8\xff\xe0\x00\x10JFIF", {}, "not a text file"),
        pytest.param(LABELLED["gzip"][:-9], {}, "incomplete gzip", id="cut gzip"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(content, options, told):
    with pytest.raises(InvalidRequestError, match=told):
        parse(content, **options)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("path,a,b\nx.jpg,1,2\n", "label="),
        ("path,label\nx.jpg,1\ny.jpg,\n", "line 3 has no label"),
        ("path,label\nx.jpg,1\ny.jpg,NaN\n", "numbers, but for 'NaN'"),
        ("x.jpg,cat\n" * 9 + "y.jpg,cat,outdoor\n", "line 10.*label is unclear"),
        ("path;label\nx.jpg;1,234\n", "decimals or thousands"),
    ],
)
def test_unclear_labels_are_refused(text, told):
    with pytest.raises(InvalidRequestError, match=told):
        parse(text).labels()


def test_a_file_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(LimitExceededError, match="split it"):
        parse(gzip.compress(b"a.jpg\n" * 2000))


@given(
    st.lists(st.sampled_from([*'",;\t\n {}[]:/#1', "a.jpg", "path", "s3://b/", '"a"']), max_size=25)
)
def test_any_text_is_read_or_refused_cleanly(pieces):
    try:
        file = parse("".join(pieces))
    except CacheProxyError:
        return
    assert len(file.urls) == len(file) > 0


@given(
    st.lists(st.text("aé,;|\"' #", max_size=6).map("d/{}x.jpg".format), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_is_read_back(keys, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("label", "path"), *enumerate(keys)])
    assert parse(text.getvalue()).urls == [f"gs://data/set/{key}" for key in keys]


@pytest.mark.parametrize("name", ["m.txt", "m.csv", "m.tsv.gz", "m.json", "m.jsonl"])
def test_a_saved_manifest_reads_back(tmp_path, name):
    write_manifest(tmp_path / name, URLS, LABELS, client=Client())
    assert read_manifest(tmp_path / name).urls == URLS
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_keys_that_a_format_would_change_are_not_saved_in_it(tmp_path):
    urls = ["s3://b/a.jpg ", "s3://b/two\nlines.jpg"]
    with pytest.raises(InvalidRequestError, match="jsonl"):
        write_manifest(tmp_path / "m.csv", urls, ["a", "b"], client=Client())
    write_manifest(tmp_path / "m.jsonl", urls, ["a", "b"], client=Client())
    assert read_manifest(tmp_path / "m.jsonl").urls == urls
