"""The log: one printable line an event, with no secret in it, and no flood."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from cacheproxy._protocol.urls import printable

BURST = 10
WINDOW_S = 60.0

_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# A shorter one is a placeholder, and may be an ordinary word.
_MIN_SECRET_CHARS = 12
# What comes before a secret in a header, a query, a URL or a JSON document.
_SECRET = re.compile(
    r"""(bearer\ (?=[\w.~+/=-]{12})
        |(?:signature|credential|security-token|(?:access|refresh|id)_token|sessiontoken
           |secretaccesskey|client_secret|upload_id|(?:customer|encryption)-key)
         ["']?(?:=|:\ ?)["']?
        )[^\s&"',]+
        |(://)[^\s/@:]*:[^\s/@]+(?=@)""",
    re.IGNORECASE | re.VERBOSE,
)
_OWN_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3}


def log_to_stderr(level: str, style: str, *tokens: str | None) -> None:
    """A later call replaces an earlier one."""
    secrets = [*filter(None, tokens), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    if style == "text" and _stderr_is_the_journal():
        style = "journal"
    handler = logging.StreamHandler()
    handler.setFormatter(Lines(style, secrets))
    handler.addFilter(Quiet())
    # Libraries stay at warnings whatever the level: their debug lines hold credentials.
    logging.basicConfig(
        handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING, force=True
    )
    logging.getLogger("cacheproxy").setLevel(level.upper())
    logging.captureWarnings(True)


class Lines(logging.Formatter):
    """What a call passes as ``extra`` becomes fields."""

    def __init__(self, style: str, secrets: Iterable[str]) -> None:
        super().__init__()
        self._line_style = style
        self._secrets = [secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS]

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = self._redacted(record.getMessage())
        fields = {
            name: value if isinstance(value, int | float) else self._redacted(str(value))
            for name, value in vars(record).items()
            if name not in _OWN_ATTRIBUTES
        }
        if record.exc_info:
            fields["traceback"] = self._redacted(self.formatException(record.exc_info))
        if self._line_style == "json":
            head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            return json.dumps({**head, "message": message, **fields})
        if self._line_style == "journal":
            return _as_text(f"<{_SYSLOG_PRIORITIES.get(record.levelname, 2)}>", message, fields)
        return _as_text(f"{time} {record.levelname} ", message, fields)

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return _SECRET.sub(r"\1\2[redacted]", text)


class Quiet(logging.Filter):
    """Lets each line of code log a burst a minute. Its next line tells how many were dropped."""

    def __init__(self) -> None:
        super().__init__()
        # By file and line: when its window began, and how many events it has had since.
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno <= logging.DEBUG:
            return True
        place = record.pathname, record.lineno
        began_at, seen = self._windows.get(place, (record.created, 0))
        if not 0 <= record.created - began_at < WINDOW_S:
            if seen > BURST:
                record.dropped = seen - BURST
            began_at, seen = record.created, 0
        self._windows[place] = began_at, seen + 1
        return seen < BURST


def _as_text(head: str, message: str, fields: Mapping[str, object]) -> str:
    pairs = [f"{name}={json.dumps(value)}" for name, value in fields.items() if name != "traceback"]
    lines = [" ".join((head + message, *pairs))]
    if "traceback" in fields:
        # Indented, so that no text in an exception can pass for an event of its own.
        lines += [f"    {line}" for line in str(fields["traceback"]).split("\n")]
    return "\n".join(map(printable, lines))


def _stderr_is_the_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
