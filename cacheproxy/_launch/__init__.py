"""Finding or starting a daemon, and pointing a program's S3 and GCS clients at it.

Importing this loads only the standard library. ``requested`` alone needs the daemon's.
"""

from cacheproxy._launch.api import start

__all__ = ["start"]
