"""The index's name for an object is its URL, if it came from the endpoint that the URL has now."""

import hashlib
import re
from collections.abc import Mapping

from cacheproxy._daemon.compact import compact, expand, unpack_common, whole_seconds
from cacheproxy._daemon.model import ObjectInfo, folder_of
from cacheproxy._daemon.store.rows import NAME_END, Row
from cacheproxy._protocol.access import origin_name

# Any other name has this and the endpoint's tag before the URL, so that no read can match it.
_FOREIGN = "\0"
_TAG_CHARS = 16
_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}")

# A row's ``modified_s``, ``common`` and ``record``.
Packed = tuple[int, bytes, bytes]


def url_in(name: str) -> str:
    return name[1 + _TAG_CHARS :] if name.startswith(_FOREIGN) else name


class Names:
    def __init__(self, endpoints: Mapping[str, str]) -> None:
        # Some object from another endpoint has been named.
        self.has_foreign = False
        self.set_endpoints(endpoints)

    def set_endpoints(self, endpoints: Mapping[str, str]) -> None:
        self._tags = {
            name: hashlib.sha256(endpoint.encode()).hexdigest()[:_TAG_CHARS]
            for name, endpoint in endpoints.items()
        }

    def tag_of(self, name: str) -> str:
        if name.startswith(_FOREIGN):
            return name[1 : 1 + _TAG_CHARS]
        return self._tags.get(origin_name(self._tags, name), "")

    def name_of(self, tag: str, url: str) -> str:
        if self.tag_of(url) == tag:
            return url
        self.has_foreign = True
        return _FOREIGN + tag.ljust(_TAG_CHARS) + url

    def affixes_in(self, common: bytes) -> tuple[str, str]:
        """What the names of its objects begin and end with."""
        tag, folder, suffix = unpack_common(common)[:3]
        return self.name_of(tag, folder), suffix

    def pack(self, name: str, info: ObjectInfo) -> Packed:
        return pack(self.tag_of(name), url_in(name), info)

    def name_in(self, row: Row) -> str:
        return row.record.partition(NAME_END)[0].decode().join(self.affixes_in(row.common))


def pack(tag: str, url: str, info: ObjectInfo) -> Packed:
    folder, suffix = folder_of(url), url[url.rfind(".") :]
    suffix = suffix if _SUFFIX.fullmatch(suffix) else ""
    common, own = compact(tag, folder, suffix, info)
    stem = url[len(folder) : len(url) - len(suffix)]
    return whole_seconds(info.modified_at), common, stem.encode() + NAME_END + own


def info_in(row: Row) -> ObjectInfo:
    size = row.length if row.part is None else row.part.size
    return expand(row.common, row.record.partition(NAME_END)[2], size, row.modified_s)
