from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.blocks import CachedObject
from cacheproxy._daemon.compact import compact
from cacheproxy._daemon.model import ObjectInfo

tags = st.sampled_from(["", '"a"', "17", f'"{"0a" * 16}"', f'"{"0A" * 16}"', f'"{"0a" * 16}-2"'])
names = st.sampled_from(["content-type", "x-amz-meta-a", "x-amz-storage-class", "expires"])
pairs = st.lists(st.tuples(names, st.text(max_size=3)), max_size=4)
headers = (pairs | pairs.map(sorted)).map(tuple)
times = st.floats(0, 2e9)
infos = st.builds(ObjectInfo, st.integers(0), tags, tags, times, headers, headers, st.booleans())


@given(infos)
def test_the_index_gives_back_what_it_was_told(info):
    assert CachedObject.of("s3://data/k", info, 0.0, 0.0).info == info


def test_objects_share_their_common_headers_even_if_each_has_its_own_too():
    def common_of(version_id):
        headers = (("content-type", "image/jpeg"), ("x-amz-version-id", version_id))
        return compact(ObjectInfo(1, "v", "v", 0.0, (), headers))[1]

    assert common_of("a") == (("content-type", "image/jpeg"),)
    assert common_of("a") is common_of("b")
