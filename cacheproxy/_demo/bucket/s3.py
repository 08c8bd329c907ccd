"""S3's protocol, in path style."""

from email.utils import mktime_tz, parsedate_tz
from urllib.parse import quote_plus, unquote

from aiohttp.web import BaseRequest

from cacheproxy._demo.bucket.answers import (
    Answer,
    Dialect,
    RefusalError,
    iso_time,
    page_for,
    path_and_query,
    ranged,
)
from cacheproxy._demo.bucket.faults import Behaviour
from cacheproxy._demo.bucket.objects import Objects, StoredObject
from cacheproxy._demo.bucket.s3_documents import elements, xml
from cacheproxy._demo.bucket.s3_writes import CUSTOMER_KEY, write
from cacheproxy._demo.bucket.traffic import Call, Operation

_ERRORS = {
    400: ("InvalidArgument", "Invalid Argument"),
    403: ("AccessDenied", "Access Denied"),
    404: ("NoSuchKey", "The specified key does not exist."),
    412: ("PreconditionFailed", "At least one of the pre-conditions you specified did not hold"),
    416: ("InvalidRange", "The requested range is not satisfiable"),
    500: ("InternalError", "We encountered an internal error. Please try again."),
    501: ("NotImplemented", "The simulated bucket does not implement this request."),
    503: ("SlowDown", "Please reduce your request rate."),
}


def _parse(request: BaseRequest) -> Call:
    path, query = path_and_query(request)
    bucket, _, key = unquote(path[1:]).partition("/")
    op: Operation
    if request.method in ("PUT", "POST", "DELETE"):
        op = "write"
    elif request.method not in ("GET", "HEAD") or "tagging" in query or "attributes" in query:
        op = "other"
    elif key:
        op = "get" if request.method == "GET" else "stat"
    elif request.method == "HEAD" or "location" in query:
        op = "bucket"
    elif query.get("list-type") == "2":
        op, key = "list", query.get("prefix", "")
    else:
        op = "other"
    return Call("s3", op, bucket, key, query, request.headers, is_tls=request.secure)


def _answer(call: Call, objects: Objects, behaviour: Behaviour) -> Answer:
    if call.op == "other":
        raise RefusalError(501)
    if not objects.has_bucket(call.bucket):
        raise RefusalError(
            404, "NoSuchBucket", "The specified bucket does not exist", BucketName=call.bucket
        )
    if call.op == "write":
        return write(call, objects)
    if call.op == "list":
        return _list(call, objects, behaviour)
    if call.op == "bucket":
        return _describe_bucket(call, behaviour)
    stored = objects.get(call.bucket, call.key)
    if stored is None:
        raise RefusalError(403) if behaviour.deny_listing else RefusalError(404, Key=call.key)
    return _read(call, stored)


def _describe_bucket(call: Call, behaviour: Behaviour) -> Answer:
    if "location" in call.query:
        region = behaviour.region
        return xml("LocationConstraint", "" if region == "us-east-1" else region)
    if behaviour.deny_listing:
        raise RefusalError(403)
    return Answer(200, {"x-amz-bucket-region": behaviour.region})


def _read(call: Call, stored: StoredObject) -> Answer:
    if stored.headers.get(CUSTOMER_KEY) != call.headers.get(CUSTOMER_KEY):
        raise RefusalError(
            400, "InvalidRequest", "The encryption parameters do not fit the object."
        )
    headers = {"ETag": stored.etag, "Last-Modified": stored.last_modified}
    if "ignore_conditions" not in call.faults:
        if _unchanged(call, stored, "If-Match", "If-Unmodified-Since") is False:
            raise RefusalError(412)
        if _unchanged(call, stored, "If-None-Match", "If-Modified-Since"):
            return Answer(304, headers)
    headers["Accept-Ranges"] = "bytes"
    headers.update(stored.standard_headers)
    for name, value in stored.user_metadata.items():
        headers[f"x-amz-meta-{name}"] = value
    answer = ranged(call, stored, headers)
    is_whole = answer.end - answer.start == stored.content.size
    if is_whole and stored.algorithm and call.headers.get("x-amz-checksum-mode") == "ENABLED":
        headers[f"x-amz-checksum-{stored.algorithm}"] = stored.checksum(stored.algorithm)
        headers["x-amz-checksum-type"] = "FULL_OBJECT"
    return answer


def _unchanged(call: Call, stored: StoredObject, by_etag: str, by_date: str) -> bool | None:
    """Whether the object is what the caller knows, or None if these headers do not say."""
    if etags := call.headers.get(by_etag):
        return any(tag.strip(' "') in ("*", stored.etag[1:-1]) for tag in etags.split(","))
    if date := parsedate_tz(call.headers.get(by_date)):
        return int(stored.modified_at) <= mktime_tz(date)
    return None


def _list(call: Call, objects: Objects, behaviour: Behaviour) -> Answer:
    query = call.query
    start_after, token = query.get("start-after", ""), query.get("continuation-token", "")
    page = page_for(
        call,
        objects,
        behaviour,
        first_key=start_after and start_after + "\0",
        token=token,
        limit=query.get("max-keys", ""),
    )

    def shown(text: str) -> str:
        # S3 writes a space as a plus, and a plus as %2B.
        return quote_plus(text, safe="/") if query.get("encoding-type") == "url" else text

    optional = {
        "Delimiter": shown(query.get("delimiter", "")),
        "StartAfter": shown(start_after),
        "EncodingType": query.get("encoding-type"),
        "ContinuationToken": token,
        "NextContinuationToken": page.next_token,
    }
    head = elements(
        Name=call.bucket,
        Prefix=shown(call.key),
        KeyCount=str(len(page.objects) + len(page.prefixes)),
        MaxKeys=query.get("max-keys", "1000"),
        IsTruncated="true" if page.next_token else "false",
        **{name: value for name, value in optional.items() if value},
    )
    entries = [_list_entry(stored, shown(stored.key)) for stored in page.objects]
    for prefix in page.prefixes:
        entries.append(f"<CommonPrefixes>{elements(Prefix=shown(prefix))}</CommonPrefixes>")
    return xml("ListBucketResult", head + "".join(entries))


def _list_entry(stored: StoredObject, key: str) -> str:
    fields = {
        "Key": key,
        "LastModified": iso_time(int(stored.modified_at)),
        "ETag": stored.etag,
        "Size": str(stored.content.size),
        "StorageClass": stored.headers.get("x-amz-storage-class", "STANDARD"),
    }
    if stored.algorithm:
        fields.update(ChecksumAlgorithm=stored.algorithm.upper(), ChecksumType="FULL_OBJECT")
    return f"<Contents>{elements(**fields)}</Contents>"


def _refuse(call: Call, refusal: RefusalError) -> Answer:
    code, message = _ERRORS.get(refusal.status, _ERRORS[500 if refusal.status >= 500 else 400])
    fields = elements(
        Code=refusal.code or code, Message=refusal.message or message, **refusal.details
    )
    return xml("Error", fields, status=refusal.status)


S3 = Dialect(_parse, _answer, _refuse, throttled_status=503)
