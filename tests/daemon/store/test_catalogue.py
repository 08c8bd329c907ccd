"""The catalogue's rows, as written and as read back."""

from contextlib import closing

import pytest
from msgspec import Struct, msgpack

from cacheproxy._daemon.store.catalogue import Catalogue, Row, Summary


@pytest.fixture
def catalogue(tmp_path):
    with closing(Catalogue(tmp_path, 2**20)) as catalogue:
        catalogue.open()
        yield catalogue


def row(file_id):
    return Row(b"info", 1.0, [(0, file_id)], [(0, "crc64nvme", 2**64 - 1)])


def test_rows_come_back_newest_first_and_alone(catalogue):
    catalogue.write([(b"a", row(1)), (b"b", row(2)), (b"c", row(3))])
    catalogue.put_summary(Summary(0, 0))
    catalogue.write([(b"b", None), (b"absent", None), (b"a", row(4))])
    assert list(catalogue.rows()) == [(b"c", row(3)), (b"a", row(4))]


def test_a_prefix_gives_all_its_rows_and_few_others_but_never_a_long_silence(catalogue):
    catalogue.write([(b"%d/%d" % (n % 100, n), row(n)) for n in range(1000)])
    found = dict(catalogue.rows(b"7/"))
    assert all(found.pop(b"7/%d" % n) == row(n) for n in range(7, 1000, 100))
    assert 5 <= len(found) <= 10


def test_the_first_release_can_read_a_row_with_crcs():
    class FirstRow(Struct, array_like=True):
        packed_info: bytes
        checked_at: float
        files: list[tuple[int, int]]

    assert msgpack.decode(msgpack.encode(row(1)), type=FirstRow).files == [(0, 1)]
