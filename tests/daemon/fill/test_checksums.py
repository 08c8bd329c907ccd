import itertools

import pytest

from cacheproxy._daemon.fill.checksums import Digest, combined


def crc_of(algorithm, *pieces):
    digest = Digest([algorithm])
    for piece in pieces:
        digest.update(bytearray(piece))
    return digest


@pytest.mark.parametrize(
    ("algorithm", "published"),
    [("crc32", "cbf43926"), ("crc32c", "e3069283"), ("crc64nvme", "ae8b14860a799888")],
)
def test_a_crc_has_its_published_check_value_however_it_is_cut(algorithm, published):
    for start, end in itertools.combinations_with_replacement(range(10), 2):
        pieces = (b"123456789"[:start], b"123456789"[start:end], b"123456789"[end:])
        parts = [(crc_of(algorithm, piece).crcs[algorithm], len(piece)) for piece in pieces]
        assert crc_of(algorithm, *pieces).value(algorithm).hex() == published
        assert combined(algorithm, parts).hex() == published
