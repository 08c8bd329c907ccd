"""``cacheproxy.Path``, held against pathlib on the same tree."""

import mmap
import os
import pathlib
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from PIL import Image

from cacheproxy import AccessDeniedError, Client, InvalidRequestError, Path
from cacheproxy._client import copies

KEYS = [
    *("a/1.jpg", "a/2.png", "a/.hidden", "a/deep/er/3.jpg", "a/deep/a", "a/z.jpg", "a-b/4.jpg"),
    *("a.tar.gz", "b[1]/5.jpg", "b1/6.jpg", "{x,y}/é +%.jpg", "folder.jpg/7.txt", "*", "top.jpg"),
]
PATTERNS = [
    *("*", "*/*.jpg", "*/*", "*/", "**", "**/*", "**/*.jpg", "a/**", "a*/**/*.jpg", "**/a/**"),
    *("**/deep/*", "*/deep/er/3.jpg", "a", "top.jpg", "b[1]/*", "b[[]1]/*", "{x,y}/*", "[!a]*"),
    *("a/?.*", "./a/*", "absent/*", "absent/**", "top.jpg/*", "empty/*", "**/", "[*]"),
]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    copies._copies.remove_all()


@pytest.fixture
def local(tmp_path, bucket):
    for key in KEYS:
        (file := tmp_path / "tree" / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"\ufeff{key}\r\n", encoding="utf-8")
    bucket.put_folder(tmp_path / "tree", "r[0]t/")
    (tmp_path / "tree/empty").mkdir()
    for marker in ("r[0]t/", "r[0]t/empty/", "r[0]t/a/", "r[0]t2/other"):
        bucket.put(marker, b"")
    return tmp_path / "tree"


@pytest.fixture
def root(local, client):
    return Path("s3://data/r[0]t/", client=client)


@pytest.fixture
def copying(daemon):
    """A client that does not use the daemon's files."""
    return Client(daemon.url, direct=False)


@pytest.fixture
def out(writer):
    return Path("s3://data/w", client=writer)


def described(paths, root):
    return [(str(it.relative_to(root)), it.is_dir(), it.is_file()) for it in sorted(paths)]


def test_globs_find_what_pathlib_does_in_its_order(local, client, store):
    root = Path(f"{store}://data/r[0]t", client=client)
    for pattern in PATTERNS:
        for method in ("glob", "rglob"):
            ours, theirs = (getattr(it, method)(pattern) for it in (root, local))
            assert described(ours, root) == described(set(theirs), local), (method, pattern)
    for pattern in ("", "/a", "../*", "s3://data/*"):
        with pytest.raises(InvalidRequestError, match="relative"):
            root.glob(pattern)


def outcome(call, path, root):
    try:
        result = call(path)
    except (OSError, ValueError) as error:
        kinds = FileNotFoundError, NotADirectoryError, ValueError
        return [isinstance(error, kind) for kind in kinds]
    return str(result.relative_to(root)) if isinstance(result, os.PathLike) else result


def test_names_and_questions_are_answered_as_by_pathlib(local, root):
    calls = [
        lambda it: (it.name, it.stem, it.suffix, it.suffixes, it.parts[-1], it.match("a/*.jpg")),
        lambda it: (it.exists(), it.is_dir(), it.is_file()),
        lambda it: stat.S_IFMT(it.stat().st_mode),
        lambda it: it.is_file() and (it.stat().st_size, it.read_bytes(), it.read_text("utf-8")),
        lambda it: sorted(child.name for child in it.iterdir()),
        lambda it: it.parent,
        lambda it: it.parents[0] / "./x//y/",
        lambda it: it.with_suffix(".json").with_stem("s"),
        lambda it: it.with_name("not/a name"),
    ]
    for key in [*KEYS, "a", "a/deep/", "empty", "absent", "a/1"]:
        for call in calls:
            assert outcome(call, root / key, root) == outcome(call, local / key, local), key
    assert root / "a/../b1" == root.joinpath("/r[0]t", "b1") == Path(root, "b1")
    top = root.parent
    assert (str(top), top.name, top.parent, top.exists()) == ("s3://data", "", top, True)


def test_other_text_is_a_local_path_or_an_error(tmp_path):
    assert type(Path(tmp_path, "a")) is type(Path("a")) is type(Path()) is type(pathlib.Path())
    assert Path(tmp_path, "a") == tmp_path / "a"
    with pytest.raises(InvalidRequestError, match="s3://bucket/key"):
        Path("gcs://data/a")


def test_a_listed_path_pickles_with_its_stat_and_needs_no_daemon_for_it(root, bucket, daemon):
    paths = list(root.rglob("*"))
    daemon.stop()
    again = pickle.loads(pickle.dumps(paths))
    assert (again, set(again)) == (paths, {Path(str(it)) for it in paths})
    assert [it.stat() for it in again] == [it.stat() for it in paths]
    found = again[again.index(root / "top.jpg")].stat()
    assert (found.st_size, found.st_mtime) == (12, bucket.get("r[0]t/top.jpg").modified_at)


def test_the_allowed_folder_itself_exists(local, start_daemon, monkeypatch):
    root = Path("s3://data/r[0]t")
    monkeypatch.setenv("CACHEPROXY_URL", start_daemon("--allow=s3://data/r[0]t/").url)
    assert (root.exists(), root.is_dir(), root.is_file()) == (True, True, False)
    with pytest.raises(IsADirectoryError, match="iterdir"):
        os.listdir(root)
    with pytest.raises(AccessDeniedError):
        Path("s3://data/r[0]t2/other").exists()


def test_paths_are_entries(root, client, temporary):
    paths = sorted(root.glob("a/*.jpg"))
    assert client.prefetch(paths).wait().ready == 2
    bodies = [it.read_bytes() for it in paths]
    assert client.read_many([*paths, (paths[0], 0, 3)]) == [*bodies, bodies[0][:3]]
    entries = [*paths, (paths[0], 0, 3), str(paths[1])] * 5
    assert list(client.stream(entries)) == [(it, *client.read_many([it])) for it in entries]
    assert not list(temporary.iterdir())


def test_writes_replace_the_object_its_stat_and_its_file(out, bucket):
    out.mkdir(parents=True, exist_ok=True)
    assert (out / "k.txt").write_text("é") == 1
    [path] = out.iterdir()
    with open(path, "rb") as old, mmap.mmap(old.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert path.write_bytes(b"longer") == 6 == path.stat().st_size
        assert (pathlib.Path(path).read_bytes(), mapped[:]) == (b"longer", "é".encode())
    with pytest.raises(ZeroDivisionError), path.open("wb") as file:
        file.write(b"half" * (1 // 0))
    assert bucket.get("w/k.txt").content.read() == b"longer"
    path.unlink()
    for call in (path.unlink, path.__fspath__):
        with pytest.raises(FileNotFoundError):
            call()
    with pytest.raises(AccessDeniedError):
        (out.parent / "elsewhere").mkdir()


def test_libraries_take_it_as_a_path(out):
    array = numpy.arange(3_000_000, dtype="u2")
    with (out / "a.npy").open("wb") as file:
        numpy.save(file, array)
    with (out / "b.png").open("wb") as file:
        Image.new("L", (3, 2), 7).save(file, "png")
    assert (numpy.load(out / "a.npy", mmap_mode="r") == array).all()
    assert numpy.memmap(out / "a.npy", "u2", "r")[-1] == array[-1]
    with Image.open(out / "b.png") as image:
        assert image.tobytes() == bytes([7] * 6)


def test_a_copy_is_read_only_made_once_and_not_trusted_after_a_write(root, copying, caplog):
    path = Path(root, "a.tar.gz", client=copying)
    with ThreadPoolExecutor(4) as threads:
        [file] = map(pathlib.Path, set(threads.map(os.fspath, [path] * 8)))
    assert (file.suffixes, file.stat().st_mode & 0o777) == ([".tar", ".gz"], 0o400)
    assert list(file.parent.iterdir()) == [file]
    file.chmod(0o600)
    file.write_bytes(bytes(file.stat().st_size))
    assert pathlib.Path(path).read_bytes() == path.read_bytes()
    assert "is lost" in caplog.text


@pytest.mark.parametrize(("limit", "most"), [("_MOST_COPIES", 2), ("_MOST_BYTES", 250)])
def test_only_valid_copies_outlive_the_limits(copying, dataset, monkeypatch, limit, most):
    monkeypatch.setattr(copies, limit, most)
    monkeypatch.setattr(copies, "VALID_S", 3600)
    *paths, last = (Path(url, client=copying) for url in dataset(6, 100))
    files = [os.fspath(it) for it in paths]
    assert all(map(os.path.exists, files))
    monkeypatch.setattr(copies, "VALID_S", 0)
    os.fspath(paths[0])
    os.fspath(last)
    assert list(map(os.path.exists, files)) == [True, False, False, False, True]


def test_copies_go_with_their_process_however_it_ends(root, copying, temporary):
    script = f"""if True:
        import cacheproxy, os, sys
        client = cacheproxy.Client({copying.url!r}, direct=False)
        path = cacheproxy.Path({str(root)!r}, "top.jpg", client=client)
        if not os.fork():
            os.fspath(path), os._exit(0)
        assert not os.wait()[1]
        if sys.argv[1] == "killed":
            os.fspath(path), os.kill(os.getpid(), 9)
    """
    ours = pathlib.Path(Path(root, "top.jpg", client=copying))
    assert subprocess.run([sys.executable, "-c", script, "killed"]).returncode == -signal.SIGKILL
    assert len(list(temporary.iterdir())) == 2
    subprocess.run([sys.executable, "-c", script, "exits"], check=True)
    assert list(temporary.glob("*/*")) == [ours]
