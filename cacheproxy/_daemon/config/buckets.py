"""What the ``[buckets."s3://name"]`` tables of the file may hold, and what that means."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from cacheproxy._daemon.config import values
from cacheproxy._daemon.config.table import Setting
from cacheproxy._daemon.settings import BucketTable, OriginSettings
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import bucket_of, parse_prefix

_OF_BOTH = {
    "endpoint": values.ENDPOINT,
    "credentials-file": values.FILE,
    "anonymous": values.SWITCH,
    "requester-pays": values.SWITCH,
}
_OF_S3 = {"profile": values.PROFILE, "region": values.REGION, "addressing": values.ADDRESSING}
_KINDS = {"s3": _OF_BOTH | _OF_S3, "gs": _OF_BOTH | {"billing-project": values.NAME}}
# By store, then by key.
BUCKET_KEYS = {
    store: {key: Setting(key, key.replace("-", "_"), kind, "") for key, kind in kinds.items()}
    for store, kinds in _KINDS.items()
}


def bucket_name(text: str) -> str:
    """The URL of a whole bucket, with no slash at its end. Raises ``ValueError`` with the cure."""
    with suppress(InvalidRequestError):
        if not (url := parse_prefix(text)).key:
            return bucket_of(url)
    raise ValueError('name one whole bucket, as in [buckets."s3://data"] or [buckets."gs://data"]')


def bucket_settings(
    flags: OriginSettings, name: str, fields: dict[str, Any], source: str
) -> OriginSettings:
    """What the table's ``fields`` leave out stays as in ``flags``."""
    names_credentials = "profile" in fields or "credentials_file" in fields
    anonymous = fields.pop("anonymous", flags.anonymous and not names_credentials)
    if anonymous and names_credentials:
        raise InvalidRequestError(f"{source} is anonymous and names credentials: keep one of them")
    pays, own_project = fields.get("requester_pays"), fields.get("billing_project")
    project = None if pays is False else own_project or flags.gcs_billing_project
    if name.startswith("gs:") and pays and not project:
        raise InvalidRequestError(f"{source} has no project to pay: add billing-project")
    if own_project and pays is False:
        raise InvalidRequestError(f"{source} has a billing-project: remove requester-pays = false")
    return replace(
        flags,
        anonymous=anonymous,
        requester_pays=flags.requester_pays if pays is None else pays,
        gcs_billing_project=project,
        table=BucketTable(bucket=name, **fields),
    )
