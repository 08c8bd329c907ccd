"""What a bucket with versioning keeps of deleted objects. The daemon itself never removes that."""

from functools import partial

from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.gcs.requests import Terms, bucket_path, object_path
from cacheproxy._daemon.origin.s3.origin import S3Origin, as_s3
from cacheproxy._doctor.self_test.bucket import Bucket
from cacheproxy._protocol.urls import ObjectUrl


async def delete_old_versions(bucket: Bucket, folder: ObjectUrl) -> None:
    """The folder has fewer versions than one page holds."""
    origin = bucket.origin
    for key, version in await bucket.ask(
        partial(_generations, origin, folder)
        if isinstance(origin, GcsOrigin)
        else partial(_version_ids, as_s3(origin), folder)
    ):
        if not key.startswith(folder.key):
            continue
        url = bucket.url(key)
        if isinstance(origin, GcsOrigin):
            terms = Terms({"generation": version})
            await bucket.ask(partial(origin.changes.call, "DELETE", object_path(url), url, terms))
        else:
            query = {"versionId": version}
            await bucket.ask(partial(as_s3(origin).writer.send, "DELETE", url, {}, query))


async def _generations(origin: GcsOrigin, folder: ObjectUrl) -> list[tuple[str, str]]:
    query = {"prefix": folder.key, "versions": "true"}
    page = await origin.look_up(f"{bucket_path(folder)}/o", folder, query)
    return [(item["name"], str(item["generation"])) for item in page.get("items") or []]


async def _version_ids(origin: S3Origin, folder: ObjectUrl) -> list[tuple[str, str]]:
    query = {"prefix": folder.key, "versions": ""}
    result = await origin.writer.ask(
        "GET", folder._replace(key=""), {}, query, "ListVersionsResult"
    )
    return [
        (entry.findtext("Key", ""), entry.findtext("VersionId", "null"))
        for entry in result.document
        if entry.tag in ("Version", "DeleteMarker")
    ]
