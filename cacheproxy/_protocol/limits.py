"""The stated limits. Input past one is refused before it is read."""

MAX_KEY_BYTES = 1024
MAX_JOB_NAME_CHARS = 200

MAX_BATCH_URLS = 10_000
MAX_BATCH_REQUEST_BYTES = 16 * 2**20

MAX_LOCATE_URLS = 512
MAX_REPORTED_STRETCHES = 512
MAX_REPORTED_GRANTS = 16
MAX_LOCATE_REQUEST_BYTES = 256 * 2**10

MAX_MANIFEST_REQUEST_BYTES = 128 * 2**20
# Entries that all manifests together hold and have not yet seen read.
MAX_PENDING_ENTRIES = 50_000_000
MAX_PEERS = 4096
MAX_JOBS = 256
MAX_MANIFESTS_PER_JOB = 1000
MAX_REPORTED_FAILURES = 1000

MAX_PINS = 256
MAX_PIN_NAME_CHARS = 2048
MAX_CHECKED_URLS = 512

MAX_PATHS_AHEAD = 256
MAX_PATHS_REQUEST_BYTES = 4 * 2**20
# A path that came ahead of its use is of the current version for this long.
PATH_AHEAD_S = 2.0
# A bare path lasts this long, and then while it is among its process's most recent.
BARE_PATH_S = 10.0
RECENT_PATHS = 256
