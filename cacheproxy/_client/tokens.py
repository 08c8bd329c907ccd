"""The daemon's token. No message repeats it."""

import codecs
import os
import re
from contextlib import suppress

from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

TOKEN_VARIABLE = "CACHEPROXY_TOKEN"
TOKEN_FILE_VARIABLE = "CACHEPROXY_TOKEN_FILE"

_TOKEN = re.compile(r"[!-~]{1,4096}")
_MAX_FILE_BYTES = 16 * 2**10


class _FileToken(str):
    path: str


def find_token(token: str | None) -> str | None:
    """``token``, or else the one in the environment, or else the one in the file that it names."""
    source = "token="
    if token is None:
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            source = TOKEN_VARIABLE
        elif path := os.environ.get(TOKEN_FILE_VARIABLE):
            return _from_file(os.path.abspath(os.path.expanduser(path)))
        else:
            return None
    return _checked(token, source)


def renewed(token: str | None) -> str | None:
    """What its file holds now, if it came from one."""
    with suppress(InvalidRequestError):
        if isinstance(token, _FileToken):
            return _from_file(token.path)
    return token


def _from_file(path: str) -> str:
    token = _FileToken(_checked(_read(path), f"{shown(path)} (from {TOKEN_FILE_VARIABLE})"))
    token.path = path
    return token


def _checked(token: object, source: str) -> str:
    if not isinstance(token, str) or not _TOKEN.fullmatch(token.strip()):
        raise InvalidRequestError(
            f"{source} holds no token: give the one line of the daemon's --token-file, as text"
        )
    return token.strip()


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidRequestError(
            f"cannot read {shown(path)} ({error.strerror}): correct {TOKEN_FILE_VARIABLE}"
        ) from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
