"""A simulated bucket: S3 and the GCS JSON API on one loopback port, over the same objects.

It checks no token, and S3's signatures only if it is given the key. Everything else that a reader
can see follows the real services, and it can be made slow, faulty or absent.
"""

from cacheproxy._demo.bucket.contents import Synthetic
from cacheproxy._demo.bucket.faults import Behaviour, Fault, Gate
from cacheproxy._demo.bucket.objects import LONG_AGO, StoredObject
from cacheproxy._demo.bucket.simulated import SimulatedBucket
from cacheproxy._demo.bucket.traffic import Call, Counts

__all__ = [
    "LONG_AGO",
    "Behaviour",
    "Call",
    "Counts",
    "Fault",
    "Gate",
    "SimulatedBucket",
    "StoredObject",
    "Synthetic",
]
