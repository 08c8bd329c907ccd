"""Lists as datasets and programs write them, with the bucket to ask and without."""

import json

import pytest

from cacheproxy import InvalidRequestError
from cacheproxy._manifests import parse_manifest, read_manifest

BASE = "s3://data/set/"
KEYS = ["a/1.wav", "a/2.wav", "b/3.wav"]
SPACED = ["a/1.wav", "a/two  takes.wav", "b/3.wav"]


def urls(keys):
    return [BASE + key for key in keys]


def parse(text, **options):
    return parse_manifest(text.encode(), "list", **{"base": BASE, **options})


def each(line, keys=KEYS):
    return "".join(line.format(n=n, key=key) + "\n" for n, key in enumerate(keys, 1))


EVIDENT = {
    "a quotation over two rows": ('a/1.wav|"Come,\na/2.wav|sit," he said.\nb/3.wav|No.\n', KEYS),
    "one that is sound CSV": ('a/1.wav|"Come,\na/2.wav|sit."\nb/3.wav|No.\n', KEYS),
    "one before the path": ('say\tpath\n"Come\ta/1.wav\nsit"\ta/2.wav\nNo\tb/3.wav\n', KEYS),
    "one that never closes": ('path\tsay\na/1.wav\t"Come\na/2.wav\tsit\nb/3.wav\tNo\n', KEYS),
    "bare commas": ("file,say\na/1.wav,Yes\na/2.wav,Well, no, sir\nb/3.wav,No\n", KEYS),
    "a late wide row": ("a/1.wav,x\n" * 300 + "b/3.wav,x,y\n", [KEYS[0]] * 300 + KEYS[2:]),
    "ids": (each("spk1-{n} {key}"), KEYS),
    "row numbers": (each("{n} {key}", SPACED), SPACED),
    "row numbers and labels": (each("{n} {key} 7", SPACED), SPACED),
    "boxes": ("a/1.wav 1,2,3\na/2.wav 1,2,3 4,5,6\nb/3.wav\n", KEYS),
    "a late label": ("a/1.wav\n" * 300 + "b/3.wav,x,y\n", [KEYS[0]] * 300 + KEYS[2:]),
    "few boxes": ("a/1.wav 1,2,3\n" + "b/3.wav\n" * 9, [KEYS[0]] + [KEYS[2]] * 9),
    "text after a quotation": ('say,path\n"Well, no" he said,a/1.wav\nNo,a/2.wav\n', KEYS[:2]),
    "times": ("1.wav,cat,2025-01-02T03:04:05.000Z\n", ["1.wav"]),
    "a column that only mentions a folder": ("wind_dir,file\nN,1.wav\n", ["1.wav"]),
    "aws s3 ls of one level": (
        "                           PRE a/\n2025-01-02 03:04:05       1024 1.wav\n",
        ["1.wav"],
    ),
    "a root and totals": (BASE + "a\n1.wav\t160\n2.wav\t\nTotal\t160\n", KEYS[:2]),
    "transcripts": (each("{key} well, that is all"), KEYS),
    "aws s3 ls": (
        "2025-01-02 03:04:05          0 a/\n"
        + each("2025-01-02 03:04:05       1024 {key}", SPACED)
        + "\nTotal Objects: 4\n   Total Size: 3072\n",
        SPACED,
    ),
    "aws s3 ls for people": (each("2025-01-02 03:04:05    1.5 KiB {key}", SPACED), SPACED),
    "rclone ls": (each("     1024 {key}", ["1.wav", "my 2.wav"]), ["1.wav", "my 2.wav"]),
    "gsutil ls -l": (
        each("   12  2025-01-02T03:04:05Z  " + BASE + "{key}", SPACED)
        + "TOTAL: 3 objects, 36 bytes (36 B)\n",
        SPACED,
    ),
    "ls -l": ("total 8\n" + each("-rw-r--r-- 1 me us  12 Jan  2 03:04 {key}", SPACED), SPACED),
    "md5sum": (each("9f{n}c  ./{key}", SPACED), SPACED),
    "a root": (BASE + "a\n1.wav\t160\n2.wav\t320\n", KEYS[:2]),
    "a root on a disk": ("/mnt/speech\n" + each("{key}\t160"), KEYS),
    "folders": ("name,dir\n1.wav,a\n2.wav,a/\n3.wav,b\n", KEYS),
    "folders as URLs": (f"folder,file\n{BASE}a,1.wav\n{BASE}b,3.wav\n", KEYS[::2]),
    "ranges": ("t-{08..10}.tar\nv.tar\n", ["t-08.tar", "t-09.tar", "t-10.tar", "v.tar"]),
    "a list and a range": ("x/{t,v}{0..1}.tar\n", ["x/t0.tar", "x/t1.tar", "x/v0.tar", "x/v1.tar"]),
    "addresses": (
        "https://data.s3.amazonaws.com/set/a%2Bb.wav\n"
        "https://data.s3-us-west-2.amazonaws.com/set/a+b.wav?X-Amz-Expires=60\n"
        "https://s3.dualstack.us-east-1.amazonaws.com/data/set/%C3%A9.wav\n",
        ["a+b.wav", "a b.wav", "é.wav"],
    ),
    "captions beside images": (
        json.dumps(
            {
                "images": [{"id": n, "file_name": key} for n, key in enumerate(KEYS)],
                "annotations": [{"image_id": 0, "caption": "It rains.Hard"}],
            }
        ),
        KEYS,
    ),
    "lists": ('{"clips": ["a/1.wav", "a/2.wav"]}\n{"clips": []}\n{"clips": "b/3.wav"}', KEYS),
    "lists of records": (
        '{"clips": [{"path": "a/1.wav"}, {"path": "a/2.wav"}]}\n{"clips": [{"path": "b/3.wav"}]}',
        KEYS,
    ),
}
# The text, and the keys under each of its readings. The first needs no bucket.
AMBIGUOUS = {
    "a number": ("01 a.mp3\n02 b.mp3\n", ["01 a.mp3", "02 b.mp3"], ["a.mp3", "b.mp3"]),
    "an indent": ("  01 a.mp3\n", ["01 a.mp3"], ["a.mp3"]),
    "a suffix": (
        "a.jpg\n" * 9 + "b.jpg;1\n",
        ["a.jpg"] * 9 + ["b.jpg"],
        ["a.jpg"] * 9 + ["b.jpg;1"],
    ),
    "a year": ("1999 x/a.mp3\n", ["x/a.mp3"], ["1999 x/a.mp3"]),
    "a class": ("1 Red Kite/a.jpg\n", ["Kite/a.jpg"], ["Red Kite/a.jpg"]),
    "a comma": ("a,b.jpg\nc,d.jpg\n", ["b.jpg", "d.jpg"], ["a,b.jpg", "c,d.jpg"]),
    "a label": ("label,file\ncat,1.jpg\n", ["1.jpg"], ["cat/1.jpg"]),
    "a folder": ("folder,file\nVOC,1.jpg\n", ["VOC/1.jpg"], ["1.jpg"]),
    "a root": ("takes\n1.wav\t9\n2.wav\t9\n", ["1.wav", "2.wav"], ["takes/1.wav", "takes/2.wav"]),
    "a range": ("t{0..1}.tar\n", ["t0.tar", "t1.tar"], ["t{0..1}.tar"]),
    "a list": ("x/{t,v}.tar\n", ["x/{t,v}.tar"], ["x/t.tar", "x/v.tar"]),
    "a quote": ('a.jpg,"see\nb.jpg,too"\n', ["a.jpg", "b.jpg"], ["a.jpg"]),
    "no extension": ("x/a 0\nx/b 1\n", ["x/a 0", "x/b 1"], ["x/a", "x/b"]),
}


@pytest.mark.parametrize("form", EVIDENT)
def test_a_form_that_explains_itself_needs_no_bucket(form):
    text, keys = EVIDENT[form]
    file = parse(text)
    assert (file.urls, len(file)) == (urls(keys), len(keys))
    # A column of whole URLs leaves nothing to guess.
    assert ("unchecked" in " ".join(file.notes)) == (form != "gsutil ls -l")


def test_the_bucket_bears_out_each_of_those_forms(checked):
    for text, keys in EVIDENT.values():
        file = checked(text, set(keys))
        assert file.urls == urls(keys)
        assert not any("unchecked" in note or "not exist" in note for note in file.notes)


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_the_bucket_decides_between_readings(checked, form):
    text, likely, other = AMBIGUOUS[form]
    assert parse(text).urls == urls(likely)
    assert checked(text, other).urls == urls(other)


@pytest.mark.parametrize(
    "keys", [["1 a/b.jpg"], ["t{0..1}.tar"], ["a+b.jpg"], ["a%20b.jpg"], ["St.Louis arch.jpg"]]
)
def test_a_key_that_exists_as_written_wins(checked, keys):
    decoys = ["a/b.jpg", "t0.tar", "t1.tar", "a b.jpg", "arch.jpg"]
    assert checked("\n".join(keys), keys + decoys).urls == urls(keys)


def test_ranges_are_expanded_beside_a_key_with_braces(checked):
    keys = ["t0.tar", "t1.tar", "{a,b}.tar"]
    assert checked("t{0..1}.tar\n{a,b}.tar\n", keys, separator="none").urls == urls(keys)


def test_a_reading_of_which_nothing_exists_is_refused(checked):
    text = "id,label\n0a,cat\n1b,dog\n"
    with pytest.raises(InvalidRequestError, match=r"line 2 .*set/0a.*an extension.*--template"):
        checked(text, ["train/0a.png", "train/1b.png"], column="id")
    file = checked(text, template="train/{id}.png")
    assert (file.urls, file.notes) == (urls(["train/0a.png", "train/1b.png"]), [])
    assert file.labels() == ([0, 1], ["cat", "dog"])


def test_one_encoded_key_among_many_is_noticed(checked):
    text = "a.jpg\n" * 400 + "b+c%2B.jpg\n" + "a.jpg\n" * 77
    with pytest.raises(InvalidRequestError, match=r"look URL-encoded.*--url-decode"):
        checked(text, ["a.jpg", "b c+.jpg"])
    assert checked(text, url_decode=True).urls[400] == BASE + "b c+.jpg"
    kept = checked(text, url_decode=False)
    assert kept.urls[400] == BASE + "b+c%2B.jpg"
    assert kept.notes == [f"line 401 was read as '{BASE}b+c%2B.jpg', which does not exist"]


def test_a_sound_reading_costs_one_request_and_may_lack_objects(checked, bucket):
    text = "path,label\n" + each("{n}.jpg,0", range(100))
    assert len(checked(text, ["1.jpg"])) == 100
    assert [bucket.count("stat", f"set/{n}.jpg") for n in range(1, 101)] == [1] + [0] * 99
    assert len(checked(text, ["more/100.jpg"], base=BASE + "more")) == 100


def test_what_leaves_nothing_to_guess_is_not_tried(checked):
    for text in (each(BASE + "{key},cat"), each("{key}")):
        assert (checked(text).urls, parse(text).notes) == (urls(KEYS), [])


def test_a_denial_proves_nothing(checked, bucket):
    bucket.inject(403, key="set/a.jpg")
    file = checked("path,label\na.jpg,0\n")
    assert file.urls == urls(["a.jpg"])
    assert "unchecked, as access" in file.notes[0]


def test_with_no_client_the_default_daemon_is_asked(bucket, daemon, tmp_path, monkeypatch):
    bucket.put("set/a.wav", b"x")
    (tmp_path / "wav.scp").write_text("one a.wav\n")
    monkeypatch.setenv("CACHEPROXY_URL", daemon.url)
    file = read_manifest(tmp_path / "wav.scp", base=BASE)
    assert (file.urls, file.notes) == (urls(["a.wav"]), [])

    monkeypatch.setenv("CACHEPROXY_URL", f"unix://{tmp_path}/absent")
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("waited for the daemon"))
    (note,) = read_manifest(tmp_path / "wav.scp", base=BASE).notes
    assert "unchecked" in note
    assert "no cacheproxy daemon answers" in note


@pytest.mark.parametrize(
    ("form", "told"),
    [
        ("aws s3 ls", ["folder markers: line 1", "totals: line 6, 7"]),
        ("lists", ["counts as a row: entry 1", "empty list of paths: entry 2"]),
        ("a root on a disk", ["/mnt/speech"]),
        ("a late wide row", ["last column: line 301"]),
    ],
)
def test_every_row_that_gives_no_url_or_several_is_noted(form, told):
    notes = " ".join(parse(EVIDENT[form][0]).notes)
    assert [part for part in told if part not in notes] == []


def test_the_cells_beside_a_path_stay_with_it():
    assert parse(EVIDENT["bare commas"][0]).values("say") == ["Yes", "Well, no, sir", "No"]
    said = parse(EVIDENT["a quotation over two rows"][0]).values(2)
    assert said == ['"Come,', 'sit," he said.', "No."]
    file = parse('{"images": ["a.jpg", "b.jpg"], "y": 4}\n{"images": ["c.jpg"], "y": 5}')
    assert file.labels() == ([4, 4, 5], None)


def test_a_template_makes_paths_of_any_columns():
    file = parse('[{"id": 7, "class": "a"}]', template=["{class}/{id:04}.jpg", "{{m}}/{1}.png"])
    assert (file.urls, file.width) == (urls(["a/0007.jpg", "{m}/7.png"]), 2)
    assert file.labels() == ([0], ["a"])
    speech = parse('LJ1-1|"Come\nLJ1-2|sit"\n', template="{1}.wav")
    assert speech.urls == urls(["LJ1-1.wav", "LJ1-2.wav"])


def test_a_command_s_file_can_be_picked_by_its_column():
    assert parse(each("u{n} sox {key} -t wav - |"), separator="space", column=3).urls == urls(KEYS)


def test_a_plus_in_a_gcs_address_is_a_plus():
    text = "https://storage.googleapis.com/b/a+%20.jpg\nhttps://storage.cloud.google.com/b/c.jpg"
    assert parse(text).urls == ["gs://b/a+ .jpg", "gs://b/c.jpg"]
