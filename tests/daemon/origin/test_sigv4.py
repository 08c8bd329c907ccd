"""Our signer gives botocore's signature."""

import datetime
from unittest import mock
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheproxy._daemon.origin.pool import encode_query
from cacheproxy._daemon.origin.s3.sigv4 import EMPTY_PAYLOAD, AwsKeys, sign

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("/.+ %=&~-"), max_size=12)
words = st.text("abcXYZ019+/=", min_size=1, max_size=12)


@settings(max_examples=200)
@given(
    keys=st.builds(AwsKeys, words, words, st.none() | words),
    region=st.sampled_from(["us-east-1", "eu-west-1", "auto"]),
    method=st.sampled_from(["GET", "HEAD", "DELETE"]),
    host=st.sampled_from(["b.s3.eu-west-1.amazonaws.com", "127.0.0.1:9000", "[::1]:9000"]),
    key=texts,
    query=st.dictionaries(texts.filter(bool), texts, max_size=4),
    extra=st.dictionaries(
        st.sampled_from(["range", "if-match", "x-amz-meta-a", "x-amz-meta-a-b", "content-type"]),
        st.text('ab \t"=-é', max_size=8),
    ),
    now=st.integers(1_700_000_000, 2_000_000_000),
)
def test_signatures_equal_botocores(keys, region, method, host, key, query, extra, now):
    path, query_text = f"/{quote(key)}", encode_query(query)
    ours = {"host": host, **extra}
    sign(keys, region, method, path, query_text, ours, EMPTY_PAYLOAD, now + 0.9)

    theirs = AWSRequest(method, f"http://{host}{path}", extra, params=query)
    credentials = ReadOnlyCredentials(keys.access_key, keys.secret_key, keys.token)
    moment = datetime.datetime.fromtimestamp(now, datetime.UTC)
    with mock.patch("botocore.auth.get_current_datetime", return_value=moment):
        S3SigV4Auth(credentials, "s3", region).add_auth(theirs)

    assert ours == {"host": host} | {name.lower(): value for name, value in theirs.headers.items()}


def test_keys_do_not_show_their_secrets():
    assert "hunter2" not in repr(AwsKeys("id", "hunter2", "hunter2"))
