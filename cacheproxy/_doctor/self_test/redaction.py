"""The origins' errors without what is the user's own.

They put all text from elsewhere in quotes: keys, paths, profiles, and a server's message, which
may name an account. Only hosts and buckets stand bare, and a host may hold an account's id.
"""

import re

from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl

_HIDDEN = "[hidden]"
_PRIVATE = re.compile(
    "|".join(
        (
            r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\])*\1""",  # what repr() writes
            r"\b\w+://(?!host:port)[^\s(),]*[^\s(),:]",  # a URL
            r"(?<=through the proxy )[^\s,]*[^\s,:]",
            r"\barn:\S+|\S+@\S+|\b\d{12}\b",  # an account
        )
    )
)
_ERROR_CODE = re.compile(r"[A-Za-z.]{1,40}")


def without_names(error: CacheProxyError, url: ObjectUrl) -> str:
    """As a sentence."""
    text = _PRIVATE.sub(_HIDDEN, str(error))
    text = re.sub(rf"(?<![\w.-]){re.escape(url.bucket)}(?![\w-])", _HIDDEN, text)
    status, code = error.origin_answer or (0, "")
    if _ERROR_CODE.fullmatch(code):
        text = text.replace(f"({status} {_HIDDEN})", f"({status} {code})")
    return f"{text[:1].upper()}{text[1:]}."


def kind_of_identity(identity: str) -> str:
    """Without the name of a profile or file, or the fingerprint of a key or role."""
    return re.split(""" [#'"]""", identity)[0]
