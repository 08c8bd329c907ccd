import gzip
import random

import pytest
import tensorflow as tf

import cacheproxy.tensorflow as cptf
from cacheproxy import InvalidRequestError, NotFoundError

GLOB = "s3://data/set/part-*"


@pytest.fixture
def put_parts(bucket, daemon, tmp_path):
    def put(parts, compression=""):
        paths = [tmp_path / f"part-{number}" for number in range(len(parts))]
        for path, records in zip(paths, parts, strict=True):
            with tf.io.TFRecordWriter(str(path), compression) as writer:
                for record in records:
                    writer.write(record)
            bucket.put(f"set/{path.name}", path.read_bytes())
        return paths

    return put


def read(dataset):
    return [record for batch in dataset.batch(1000).as_numpy_iterator() for record in batch]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_of_any_size_come_back_exactly(put_parts, compression):
    rng = random.Random(0)
    many = [rng.randbytes(rng.randrange(600)) for _ in range(3000)]
    parts = [many, [], [b"", b"\0", bytes(5 * 2**20), b"last"]]
    put_parts(parts, compression)
    expected = [record for part in parts for record in part]
    assert read(cptf.TFRecordDataset(GLOB)) == expected
    assert read(cptf.TFRecordDataset(GLOB, compression).prefetch(tf.data.AUTOTUNE)) == expected


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_plain_file_that_starts_like_a_compressed_one_is_plain(put_parts, length):
    put_parts([[bytes(length)]])
    assert read(cptf.TFRecordDataset(GLOB)) == [bytes(length)]


def test_gzip_files_may_be_joined(put_parts, bucket):
    paths = put_parts([[b"a"], [b"b"]], "GZIP")
    bucket.put("joined", b"".join(path.read_bytes() for path in paths))
    assert read(cptf.TFRecordDataset("gs://data/joined")) == [b"a", b"b"]


@pytest.mark.parametrize("width", [2, 3, 9])
def test_parallel_reads_have_tensorflows_order(put_parts, width):
    counts = [3, 0, 7, 1, 4, 4]
    paths = put_parts([[b"%d.%d" % (at, n) for n in range(c)] for at, c in enumerate(counts)])
    theirs = tf.data.TFRecordDataset(list(map(str, paths)), num_parallel_reads=width)
    assert read(cptf.TFRecordDataset(GLOB, num_parallel_reads=width)) == read(theirs)


def test_files_are_reshuffled_each_epoch_and_fetched_once(put_parts, bucket):
    put_parts([[b"%d" % number] for number in range(9)])
    dataset = cptf.TFRecordDataset(GLOB, shuffle=True, seed=1)
    first, second = read(dataset), read(dataset)
    assert first != second
    assert sorted(first) == sorted(second) == [b"%d" % number for number in range(9)]
    assert bucket.count("get") == 9


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda body: body[:-1], "record 1 of 's3://data/bad' is cut short"),
        (lambda body: body + b"\x01", "record 2 of 's3://data/bad' is cut short"),
        (lambda body: gzip.compress(body)[:-9], "s3://data/bad' does not decompress"),
        (lambda body: b"label,img_path\n" * 9, "record 0 of 's3://data/bad' has no valid header"),
        (lambda body: body.replace(b"second", b"secomd"), "corrupted record"),
    ],
)
def test_damage_is_an_error_and_never_a_short_epoch(put_parts, bucket, damage, message):
    (path,) = put_parts([[b"first", b"second"]])
    bucket.put("bad", damage(path.read_bytes()))
    with pytest.raises(tf.errors.OpError, match=message):
        read(cptf.TFRecordDataset("s3://data/bad"))


def test_a_range_names_the_files_and_each_must_exist(put_parts):
    put_parts([[b"a"], [b"b"], [b"c"]])
    assert read(cptf.TFRecordDataset("s3://data/set/part-{1..2}")) == [b"b", b"c"]
    with pytest.raises(NotFoundError, match="1 of the 3 members"):
        cptf.TFRecordDataset("s3://data/set/part-{1..3}")


def test_bad_arguments_are_refused_at_once(daemon):
    with pytest.raises(NotFoundError, match="no object matches"):
        cptf.TFRecordDataset(GLOB)
    with pytest.raises(InvalidRequestError, match="GZIP"):
        cptf.TFRecordDataset(GLOB, "zstd")
    with pytest.raises(InvalidRequestError, match="list_files"):
        cptf.TFRecordDataset(tf.data.Dataset.from_tensor_slices(["part-0"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_vocabulary_keeps_its_numbering_however_it_is_saved(bucket, daemon, encoding, line_end):
    tokens = ["", "[UNK]", " ", "\u2028", "\x85", "é"]
    bucket.put("words", (line_end.join(tokens) + 2 * line_end).encode(encoding))
    assert cptf.read_vocabulary("s3://data/words") == tokens
