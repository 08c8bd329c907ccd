from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.compact import compact, expand, whole_seconds
from cacheproxy._daemon.model import ObjectInfo

tags = st.sampled_from(["", '"a"', "17", f'"{"0a" * 16}"', f'"{"0A" * 16}"', f'"{"0a" * 16}-2"'])
names = st.sampled_from(["content-type", "x-amz-meta-a", "x-amz-storage-class", "expires"])
values = st.text(max_size=3) | st.sampled_from(["4waSgw==", "4waSgx==", "4waSgw", "4waS gw=="])
pairs = st.lists(st.tuples(names, values), max_size=4).map(tuple)
times = st.floats(-1e9, 1e10) | st.integers(0, 2**33).map(float)
infos = st.builds(ObjectInfo, st.integers(0), tags, tags, times, pairs, pairs, st.booleans())


@given(infos)
def test_the_index_gives_back_what_it_was_told(info):
    packed = compact("tag", "s3://data/", ".jpg", info)
    assert expand(*packed, info.size, whole_seconds(info.modified_at)) == info


def test_objects_share_their_common_part_even_if_each_has_headers_of_its_own():
    def common_of(version_id):
        headers = (("content-type", "image/jpeg"), ("x-amz-version-id", version_id))
        return compact(
            "tag", "s3://data/", ".jpg", ObjectInfo(1, version_id, "v", 0.0, (), headers)
        )[0]

    assert common_of("a") == common_of("b")
