import pytest

from cacheproxy._protocol.endpoints import is_same_store

AWS = "https://s3.amazonaws.com"


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("https://s3.eu-west-1.amazonaws.com/", AWS, True),
        ("https://s3-fips.dualstack.us-east-2.amazonaws.com", AWS, True),
        ("https://s3.us-gov-west-1.amazonaws.com", AWS, False),
        ("https://s3.cn-north-1.amazonaws.com.cn", AWS, False),
        ("https://s3.amazonaws.com.store.test", AWS, False),
        ("https://storage.googleapis.com/storage/v1/", "https://storage.googleapis.com", True),
        ("https://Store.test:443", "https://store.test", True),
        ("localhost:9000", "http://127.0.0.1:9000", True),
        ("http://store.test:9001", "http://store.test:9000", False),
        ("http://store.test/a", "http://store.test/b", False),
        ("http://[broken", AWS, False),
    ],
)
def test_a_store_has_several_spellings(one, other, expected):
    assert is_same_store(one, other) is expected
