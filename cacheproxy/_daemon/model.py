"""What the daemon knows of an object and of a listing, whichever store they come from."""

from typing import NamedTuple

from msgspec import Struct

from cacheproxy._protocol.urls import ObjectUrl

# Of a manifest: a URL, or a URL with the start and end of the bytes that will be read.
Entry = str | tuple[str, int, int | None]


def url_of(entry: Entry) -> str:
    return entry if isinstance(entry, str) else entry[0]


def folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


class ObjectInfo(Struct, frozen=True, gc=False, array_like=True):
    """One version of an object. The catalogue stores it by position, so only append fields."""

    size: int
    # What pins a read: the quoted ETag on S3, the generation on GCS. A read, a stat and a
    # listing of the same version give the same string.
    version: str
    # Quoted, ready for a header.
    etag: str
    # Seconds since 1970, or 0 if the origin does not say.
    modified_at: float
    # Of the whole object, as (algorithm, base64): crc32c, crc32, crc64nvme, md5, sha1, sha256.
    # Never a checksum of part checksums, and never taken from an ETag.
    checksums: tuple[tuple[str, str], ...] = ()
    # What a reader should see, under lower-case names: content-type, content-encoding,
    # cache-control and their like, and the store's own x-amz-* or x-goog-* for the object.
    headers: tuple[tuple[str, str], ...] = ()
    # False if a stat would show more, as after an S3 listing or a GCS download.
    complete: bool = True


class ListedObject(Struct, frozen=True, gc=False):
    key: str
    info: ObjectInfo
    # The fields of S3's Owner, if the query asked for them.
    owner: tuple[tuple[str, str], ...] = ()


class ListQuery(NamedTuple):
    prefix: ObjectUrl
    delimiter: str = ""
    token: str | None = None
    start_after: str = ""
    limit: int = 1000
    with_owners: bool = False


class ListPage(Struct, frozen=True):
    """One page of a listing. It can be empty and still have a token."""

    objects: list[ListedObject]
    prefixes: list[str]
    next_token: str | None
