"""The answer to a batch read: one frame for each entry, in order."""

import struct

CONTENT_TYPE = "application/vnd.cacheproxy.frames"

# The kind of frame, and the length of the payload that follows.
FRAME_HEADER = struct.Struct("<BQ")
BODY = 0
ERROR = 1  # the payload is the JSON of error_to_json
