"""``(url, start, end)`` as an entry of a batch or a stream."""

import itertools
import random

import pytest

from cacheproxy import Client, InvalidRequestError, NotFoundError
from cacheproxy._protocol.blockfile import BLOCK_BYTES


class Integer:
    """Like NumPy's, it is no ``int`` and JSON cannot carry it."""

    def __init__(self, value):
        self._value = value

    def __index__(self):
        return self._value


@pytest.fixture
def samples(put, dataset):
    """Entries of every form, each with its body."""
    (small, few), (large, many) = put("small", 1000), put("large", BLOCK_BYTES + 500_000)
    empty, _ = put("empty", 0)
    edge = BLOCK_BYTES
    ranges = [
        ((small, 0, 1), few[:1]),
        ([small, Integer(10), Integer(20)], few[10:20]),
        ((small, 990, 2**70), few[990:]),
        ((small, 1000, None), b""),
        ((small, 0, None), few),
        ((empty, 0, None), b""),
        ((large, edge - 5, edge + 5), many[edge - 5 : edge + 5]),
        ((large, 7, None), many[7:]),
        ((large, 9 * edge, 10 * edge), b""),
    ]
    wholes = list(dataset(len(ranges)).items())
    return [*wholes, *itertools.chain(*zip(ranges, wholes, strict=True)), *wholes]


def test_a_batch_mixes_ranges_and_urls(client, samples):
    entries, bodies = map(list, zip(*samples, strict=True))
    for fresh in (False, False, True):
        assert client.read_many(entries, fresh=fresh) == bodies
    assert [
        client.read(*it) if type(it) is not str else client.read(it) for it in entries
    ] == bodies


def test_a_stream_gives_each_entry_back_as_it_was_given(client, samples):
    for entries in ([it for it, _ in samples], (it for it, _ in samples)):
        for got, wanted in zip(client.stream(entries), samples, strict=True):
            assert got[0] is wanted[0]
            assert got[1] == wanted[1]


def test_a_stream_reads_what_a_reused_list_held_when_it_was_given(client, put):
    url, body = put("a", 5)

    def entries():
        entry = [url, 0, 0]
        for start in range(5):
            entry[1:] = start, start + 1
            yield entry

    assert b"".join(part for _, part in client.stream(entries())) == body


def test_a_range_of_a_missing_object_fails_alone_or_is_skipped(client, bucket, put):
    url, body = put("a", 10)
    entries = [(bucket.url("absent"), 0, 5), (url, 2, 4)]
    absent, part, malformed = client.read_many([*entries, ("a", 0, 1)], return_exceptions=True)
    assert (type(absent), part, type(malformed)) == (NotFoundError, body[2:4], InvalidRequestError)
    stream = client.stream(entries, skip_missing=True)
    assert (list(stream), stream.skipped) == ([(entries[1], body[2:4])], 1)


@pytest.mark.parametrize("bounds", [(5, 5), (-1, None), (1,), (None, 4), (0.0, 4), (0, 1, 2)])
@pytest.mark.parametrize("method", ["read_many", "stream", "prefetch"])
def test_every_call_refuses_the_same_entries(client, method, bounds):
    with pytest.raises(InvalidRequestError, match=r"0 <= start < end|offset is an integer"):
        next(getattr(client, method)([("s3://data/a", *bounds)]))


def test_the_daemon_fails_an_empty_range_alone(daemon, put):
    url, body = put("a", 10)
    entries = [{"url": url, "start": 4, "end": 4}, {"url": url, "start": 4}]
    answer = daemon.request("POST", "/v1/read", {"urls": entries}).body
    assert b"from 4 to 4 is empty" in answer
    assert answer.endswith(body[4:])


def shuffled_ranges(put):
    """Of two shards, whose blocks each hold many, with each one's body."""
    step = 50_001
    shards = dict(put(f"shard-{n}", 2 * BLOCK_BYTES + 1000) for n in range(2))
    samples = [
        ((url, start, start + step), body[start : start + step])
        for url, body in shards.items()
        for start in range(0, len(body), step)
    ]
    random.Random(0).shuffle(samples)
    return samples


def test_ranges_that_workers_read_out_of_order_each_advance_the_job(client, daemon, put):
    samples = shuffled_ranges(put)
    batches = [dict(samples[at : at + 16]) for at in range(0, len(samples), 16)]
    with client.prefetch([entry for entry, _ in samples], paced=True) as job:
        job.wait()
        read = 0
        for batch in (it for at in range(0, len(batches), 4) for it in batches[at : at + 4][::-1]):
            assert client.read_many(batch, job=job) == list(batch.values())
            read += len(batch)
            assert job.status().read == read
    reads = daemon.metrics().reads()
    assert reads["prefetched"] > 0 == reads["miss"]


def test_a_stream_of_ranges_is_prefetched_and_rides_out_a_restart(daemon, bucket, put):
    samples = shuffled_ranges(put)
    # In place, the reads would not meet the new daemon until their grant ends.
    client = Client(daemon.url, direct=False)
    with client, client.stream([entry for entry, _ in samples]) as stream:
        seen = list(itertools.islice(stream, 50))
        daemon.restart()
        seen += itertools.islice(stream, 200)
        [job] = client.status()["jobs"]
        assert job["manifests"][0]["total"] <= len(samples) - 50
        assert job["reads"] > 0
        assert [*seen, *stream] == samples
