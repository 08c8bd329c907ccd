"""The reads that the origin answers with a document of its own. Nothing of them is cached."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing, suppress
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from aiohttp import web

from cacheproxy._daemon.access import Use
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.refusals import unintelligible
from cacheproxy._daemon.origin.s3.answers import key_decoder, parse_entries
from cacheproxy._daemon.origin.s3.forwarding import PassedDocument
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.server.requests import StoreRequest
from cacheproxy._daemon.server.s3.documents import document, inner_xml
from cacheproxy._daemon.server.s3.requests import CUSTOMER_KEY, EXPECTED_OWNER, READ_CONDITIONS
from cacheproxy._protocol.errors import AccessDeniedError, CredentialsError
from cacheproxy._protocol.urls import ObjectUrl, make_url

_XML = "application/xml"
_KEYS_AT_ONCE = 16
_POSITION = ("prefix", "delimiter", "key-marker")
_OF_UPLOADS = (*_POSITION, "upload-id-marker")
_OF_PARTS = ("x-amz-max-parts", "x-amz-part-number-marker")


@dataclass(frozen=True)
class Forwarded:
    """One operation, which is also its handler."""

    # The parameter that marks it.
    mark: str
    # Of the object, or of the prefix that it lists.
    use: Use
    # Checked, since a server that ignores the mark sends the object, or lists the whole bucket.
    root_name: str
    # What IAM calls it.
    right: str
    parameters: Collection[str] = ()
    headers: Collection[str] = ()

    async def __call__(self, request: StoreRequest) -> web.Response:
        request.allow((self.mark, *self.parameters), (EXPECTED_OWNER, *self.headers))
        if "prefix" in self.parameters:
            answer = await self._list(request)
        else:
            answer = await self._ask(request, request.url, self.use, request.query)
        status, headers, body, _ = answer
        return web.Response(status=status, body=body, headers=headers, content_type=_XML)

    async def _ask(
        self, request: StoreRequest, url: ObjectUrl, use: Use, query: dict[str, str]
    ) -> PassedDocument:
        headers = request.headers((EXPECTED_OWNER, *self.headers))

        async def ask(origin: Origin) -> PassedDocument:
            with closing(await as_s3(origin).pass_read("GET", request.url, headers, query)) as got:
                return await got.read_document(self.root_name)

        try:
            return await request.service.forward(url, use, ask)
        except AccessDeniedError as error:
            if error.origin_answer and not isinstance(error, CredentialsError):
                error.args = (f"{error}. This request also needs {self.right}",)
            raise

    async def _list(self, request: StoreRequest) -> PassedDocument:
        """A page with nothing outside the allowed prefixes. The cache learns what is current."""
        use, query, asked_at = self.use, request.query, request.service.clock()
        prefix = make_url("s3", request.url.bucket, query.get("prefix", ""))
        is_all_uploads = use == "write" and not any(map(query.get, _OF_UPLOADS))
        if is_all_uploads and not _may(request, prefix, use):
            # Clean-up tools ask about the whole bucket, and MinIO takes no folder for a prefix.
            # With a marker or a limit, the pages' ends would tell what the hidden keys are.
            use = "write in bucket"
            query.pop("max-uploads", None)
        page = await self._ask(request, prefix, use, query)
        root, count, decoded = page.root, len(page.root), key_decoder(page.root)

        def may_show(text: str) -> bool:
            key = decoded(text)
            has_passed = use == self.use and key.startswith(prefix.key)
            return has_passed or _may(request, prefix._replace(key=key), self.use)

        try:
            _cut(root, may_show)
            current = parse_entries(root, [e for e in root.iter("Version") if _is(e, "IsLatest")])
            upload_keys = {decoded(entry.findtext("Key")) for entry in root.iter("Upload")}
        except ValueError:
            raise unintelligible(prefix, f"a malformed {self.root_name}") from None
        if upload_keys and not prefix.key and not _is(root, "IsTruncated"):
            # With no prefix, MinIO lists the uploads of all its buckets, on one page.
            own = await self._upload_ids(request, sorted(upload_keys))
            root[:] = [e for e in root if e.tag != "Upload" or e.findtext("UploadId") in own]
        if current:
            await request.service.learn_listed(prefix, current, asked_at)
        if len(root) == count:
            return page
        return page._replace(body=document(root.tag, inner_xml(root)))

    async def _upload_ids(self, request: StoreRequest, keys: list[str]) -> set[str | None]:
        def ask(key: str) -> Awaitable[PassedDocument]:
            query = {"uploads": "", "prefix": key, "encoding-type": "url"}
            return self._ask(request, request.url, "write in bucket", query)

        ids: set[str | None] = set()
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            for page in await asyncio.gather(*map(ask, keys[start : start + _KEYS_AT_ONCE])):
                ids.update(element.text for element in page.root.iter("UploadId"))
        return ids


def _cut(page: Element, may_show: Callable[[str], bool]) -> None:
    """Take out what names any other key."""
    kept = [
        child
        for child in page
        if not (key := child.text if child.tag == "NextKeyMarker" else _key_in(child))
        or may_show(key)
    ]
    if len(kept) == len(page):
        return
    if _is(page, "IsTruncated"):
        raise AccessDeniedError(
            "this listing goes on among keys outside the daemon's --allow or --allow-write "
            "prefixes: ask for a prefix within them"
        )
    page[:] = [child for child in kept if not child.tag.startswith("Next")]


def _key_in(entry: Element) -> str | None:
    return entry.findtext("Key") or entry.findtext("Prefix")


def _is(element: Element, name: str) -> bool:
    return element.findtext(name, "").strip().lower() == "true"


def _may(request: StoreRequest, url: ObjectUrl, use: Use) -> bool:
    with suppress(AccessDeniedError):
        request.service.allow(url, use)
        return True
    return False


OF_OBJECT = (
    Forwarded("tagging", "read", "Tagging", "s3:GetObjectTagging", ("versionId",)),
    Forwarded(
        "attributes",
        "read",
        "GetObjectAttributes",
        "s3:GetObjectAttributes",
        ("versionId",),
        ("x-amz-object-attributes", *_OF_PARTS, *CUSTOMER_KEY, *READ_CONDITIONS),
    ),
)
OF_BUCKET = (
    Forwarded("location", "bucket", "LocationConstraint", "s3:GetBucketLocation"),
    Forwarded("versioning", "bucket", "VersioningConfiguration", "s3:GetBucketVersioning"),
    Forwarded(
        "versions",
        "list",
        "ListVersionsResult",
        "s3:ListBucketVersions",
        (*_POSITION, "version-id-marker", "max-keys", "encoding-type"),
        ("x-amz-optional-object-attributes",),
    ),
    Forwarded(
        "uploads",
        "write",
        "ListMultipartUploadsResult",
        "s3:ListBucketMultipartUploads",
        (*_OF_UPLOADS, "max-uploads", "encoding-type"),
    ),
)
