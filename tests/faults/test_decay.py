"""Bits that flip on the disk, and leave a file's size and time of change alone."""

import errno
import mmap
import os
from types import SimpleNamespace

import pytest

from benchmarks.harness.damage import block_files
from cacheproxy import Client
from cacheproxy._client import blocks, direct, direct_blocks
from cacheproxy._daemon.store import nowait
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._protocol import page_cache
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.disks import drop_pages
from tests.faults.readers import Reader, body_of, cache, metric, put_many, read, span
from tests.support.daemons import HOST, exchange

SIZES = [200_000, 300_000, 5_000_000]
# Each way of reading covers this byte of every block, counted from the block's end.
FLIPPED = -1000


@pytest.fixture
def daemon(start_daemon, clock):
    fronts = f"--s3-listen={HOST}:0", f"--gcs-listen={HOST}:0"
    immutable = "--immutable=s3://data/", "--immutable=gs://data/"
    return start_daemon(*fronts, *immutable, clock=clock)


def decay(daemon, *, resident=False):
    """Flip a bit in each file. If ``resident``, another program has read it back since."""
    for path in block_files(daemon.cache_dir):
        times = path.stat()
        with path.open("r+b", buffering=0) as file:
            fd, place = file.fileno(), times.st_size + FLIPPED
            os.pwrite(fd, bytes([os.pread(fd, 1, place)[0] ^ 1]), place)
            os.utime(fd, ns=(times.st_atime_ns, times.st_mtime_ns))
            if not resident:
                drop_pages(daemon, fd, place)


def through(front, path):
    def way(daemon, url, size):
        port = int(daemon.context.addresses[front].rpartition(":")[2])
        with daemon.connect() as connection:
            connection.port = port
            return body_of(exchange(connection, "GET", path))

    return way


def in_ranges(range_bytes):
    def way(daemon, url, size):
        starts = range(0, size, range_bytes)
        return b"".join(read(daemon, url, span(start, start + range_bytes)) for start in starts)

    return way


def by_client(call, *, direct):
    def way(daemon, url, size):
        with Client(daemon.url, direct=direct) as client:
            return call(client, url)

    return way


def the_only(bodies):
    (body,) = set(bodies)
    return body


def read_file(client, url):
    with client.open(url) as file:
        return b"".join(iter(lambda: file.read(500_000), b""))


def read_ranges(client, url):
    starts = range(0, client.stat(url).size, 90_001)
    return b"".join(client.read(url, start, start + 90_001) for start in starts)


def after_a_large_object(call):
    return lambda client, url: client._direct.note_size(2 * BLOCK_BYTES) or call(client, url)


def as_another_user(way):
    """To whom Linux shows every page as present."""

    def blind(daemon, url, size):
        another = SimpleNamespace(**{**vars(os), "geteuid": lambda: os.geteuid() + 1})
        with pytest.MonkeyPatch.context() as patch:
            for module in (blocks, direct):
                patch.setattr(module, "os", another)
            patch.setattr(blocks, "is_resident", lambda *_: True)
            return way(daemon, url, size)

    return blind


CALLS = {
    "read": after_a_large_object(Client.read),
    "open again": after_a_large_object(read_file),
    "ranges": read_ranges,
    "open": read_file,
    # One URL many times, so that a first attempt to read it could bring it in for the next.
    "read_many": lambda client, url: the_only(client.read_many([url] * 8)),
    "stream": lambda client, url: the_only(body for _, body in client.stream([url] * 2)),
}
WAYS = {
    "native": lambda daemon, url, size: read(daemon, url),
    "s3": through("s3", "/data/d/00000"),
    "gcs": through("gcs", "/download/storage/v1/b/data/o/d%2F00000?alt=media"),
    "small ranges": in_ranges(90_001),
    "large ranges": in_ranges(1_000_001),
    **{f"{name} in place": by_client(call, direct=True) for name, call in CALLS.items()},
    **{
        f"{name} as another user": as_another_user(by_client(call, direct=True))
        for name, call in CALLS.items()
    },
    **{
        f"{name} over HTTP": by_client(CALLS[name], direct=False)
        for name in ("open", "read_many", "stream")
    },
}


def verified(daemon, bucket, size, way="native"):
    """An object that is cached and was read again, and a function that tells if it reads right."""
    bodies = put_many(bucket, 1, size, store="gs" if way == "gcs" else "s3")
    ((url, body),) = bodies.items()
    cache(daemon, bodies)
    cache(daemon, bodies)
    reads_right = lambda: WAYS[way](daemon, url, size) == body  # noqa: E731
    assert reads_right()
    daemon.settle()
    return url, body, reads_right


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("way", WAYS)
def test_a_bit_that_flips_on_the_disk_is_never_served(bucket, daemon, way, size):
    *_, reads_right = verified(daemon, bucket, size, way)
    decay(daemon)
    assert reads_right()
    assert metric(daemon, "damaged_blocks_total") == -(-size // BLOCK_BYTES)


def test_one_page_that_has_left_memory_is_enough_to_verify_again(bucket, daemon):
    *_, reads_right = verified(daemon, bucket, 300_000)
    decay(daemon)
    (path,) = block_files(daemon.cache_dir)
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read((path.stat().st_size + FLIPPED) // mmap.PAGESIZE * mmap.PAGESIZE)
    assert reads_right()


@pytest.mark.parametrize("way", ["native", "read_many in place", "open in place"])
def test_decay_that_another_program_brings_into_memory_shows_within_a_minute(
    bucket, daemon, clock, way
):
    *_, reads_right = verified(daemon, bucket, 5_000_000 if "open" in way else 300_000, way)
    decay(daemon, resident=True)
    clock.advance(60)
    assert reads_right()


def test_a_small_range_is_checksummed_on_every_read(bucket, daemon):
    *_, reads_right = verified(daemon, bucket, 300_000, "small ranges")
    decay(daemon, resident=True)
    assert reads_right()


def test_what_the_kernel_reads_ahead_of_a_range_does_not_pass_for_verified(bucket, daemon):
    url, body, reads_right = verified(daemon, bucket, 300_000)
    assert read(daemon, url, span(0, 10)) == body[:10]
    decay(daemon)
    assert read(daemon, url, span(0, 10)) == body[:10]
    block_files(daemon.cache_dir)[0].read_bytes()
    assert reads_right()


def test_what_a_client_brings_in_by_a_failed_read_does_not_pass_for_verified(bucket, daemon):
    url, _, reads_right = verified(daemon, bucket, 300_000)
    assert all(locate(daemon, urls=[url])["objects"])
    decay(daemon, resident=True)
    assert reads_right()


def locate(daemon, **fields):
    return daemon.request("POST", "/v1/locate", {"format": 2, **fields}).json()


@pytest.mark.parametrize("way", ["native", "read_many in place"])
@pytest.mark.parametrize("is_reported_late", [False, True])
def test_what_a_client_loads_and_never_checks_does_not_pass_for_verified(
    bucket, daemon, way, is_reported_late
):
    url, _, reads_right = verified(daemon, bucket, 300_000, way)
    earlier = locate(daemon, urls=[url], user=os.geteuid())
    locate(daemon, urls=[url], user=os.geteuid(), load=True)
    decay(daemon, resident=True)
    if is_reported_late:
        ((_, file),) = earlier["objects"]
        locate(daemon, reports=[{"grant": earlier["grant"], "checked": [file[:2]]}])
    assert reads_right()


def test_decay_under_a_lease_for_ranges_is_not_served(bucket, daemon):
    url, body, _ = verified(daemon, bucket, 300_000)
    with Client(daemon.url) as client:
        assert read_ranges(client, url) == body
        decay(daemon)
        is_right = read_ranges(client, url) == body
    assert is_right


def test_decay_under_an_open_file_that_holds_a_grant_is_not_served(bucket, daemon, monkeypatch):
    monkeypatch.setattr(direct_blocks, "time", SimpleNamespace(monotonic=lambda: 1.0))
    url, body, _ = verified(daemon, bucket, 5_000_000)
    with Client(daemon.url) as client, client.open(url) as file:
        first = file.read(2**20)
        decay(daemon)
        is_right = first + b"".join(iter(lambda: file.read(100_000), b"")) == body
    assert is_right


@pytest.mark.parametrize("is_damaged", [True, False])
def test_what_leaves_memory_while_its_reader_pauses_is_verified_again(bucket, daemon, is_damaged):
    url, body, _ = verified(daemon, bucket, BLOCK_BYTES)
    with Reader(daemon, url, slow=True) as reader:
        reader.take(1000)
        decay(daemon)
        if not is_damaged:
            decay(daemon)
        is_right = body_of(reader.finish()) == body
    assert is_right
    assert bucket.count("get") == 1 + is_damaged


@pytest.fixture
def verifications(monkeypatch):
    seen, verify = [], BlockFiles.verify
    monkeypatch.setattr(BlockFiles, "verify", lambda *it: seen.append(it) or verify(*it))
    return seen


@pytest.mark.parametrize("has_cachestat", [True, False])
@pytest.mark.parametrize("way", ["native", "large ranges", "read_many in place"])
def test_what_has_stayed_in_memory_is_not_verified_again(
    bucket, daemon, verifications, monkeypatch, way, has_cachestat
):
    if not has_cachestat:
        monkeypatch.setattr(page_cache, "_by_cachestat", lambda *_: 0)
    *_, reads_right = verified(daemon, bucket, 2_000_000, way)
    verifications.clear()
    assert reads_right()
    assert not verifications
    decay(daemon)
    assert reads_right()


def test_a_range_from_the_disk_does_not_cost_its_whole_block_again(bucket, daemon, verifications):
    url, body, _ = verified(daemon, bucket, BLOCK_BYTES, "small ranges")
    decay(daemon)
    verifications.clear()
    assert read(daemon, url, span(70_000, 400_000)) == body[70_000:400_000]
    assert not verifications


@pytest.mark.parametrize("way", ["native", "large ranges", "stream in place", "open in place"])
def test_where_nothing_tells_what_is_in_memory_every_read_is_verified(
    bucket, daemon, monkeypatch, way
):
    for probe in ("_by_cachestat", "_by_mincore"):
        monkeypatch.setattr(page_cache, probe, lambda *_: 0)
    *_, reads_right = verified(daemon, bucket, 300_000 if "stream" in way else 5_000_000, way)
    decay(daemon, resident=True)
    assert reads_right()


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_without_rwf_nowait_a_small_hit_needs_no_thread_if_it_is_in_memory(
    bucket, daemon, monkeypatch, is_in_memory
):
    def as_on_tmpfs(fd, buffers, offset, flags=0):
        if flags:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return os.preadv(fd, buffers, offset)

    url, _, reads_right = verified(daemon, bucket, 200_000)
    monkeypatch.setattr(nowait, "os", SimpleNamespace(**{**vars(os), "preadv": as_on_tmpfs}))
    if not is_in_memory:
        decay(daemon)
    assert (daemon.call(daemon.service.read_now, url, None) is not None) == is_in_memory
    assert reads_right()
