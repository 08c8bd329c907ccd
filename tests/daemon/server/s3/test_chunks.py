import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.server.s3.chunks import ChunkDecoder
from cacheproxy._daemon.server.statuses import S3Error


def decode(body: bytes, step: int) -> tuple[bytes, dict[str, str]]:
    decoder = ChunkDecoder()
    payload = b"".join(decoder.feed(body[at : at + step]) for at in range(0, len(body), step))
    return payload, decoder.finish()


@given(
    st.lists(st.binary(min_size=1) | st.just(b"\r\n0\r\n\r\n")),
    st.sampled_from([b"", b";chunk-signature=" + b"f" * 64]),
    st.integers(1, 200),
)
def test_the_payload_comes_out_however_the_body_is_cut(chunks, extension, step):
    body = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
    body += b"0%b\r\nX-Amz-Checksum-CRC32: AAAAAA==\n\r\n\r\n" % extension
    assert decode(body, step) == (b"".join(chunks), {"x-amz-checksum-crc32": "AAAAAA=="})


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"3\r\nab",
        b"3\r\nabc\r\n",
        b"3\r\nabcd\r\n0\r\n\r\n",
        b"-3\r\nabc\r\n0\r\n\r\n",
        b"plain text\n",
        b"1" * 5000,
        b"0\r\n" + b"x" * 10_000,
    ],
    ids=lambda body: repr(body[:12]),
)
def test_a_malformed_body_is_refused(body):
    with pytest.raises(S3Error, match="not aws-chunked"):
        decode(body, 7)
