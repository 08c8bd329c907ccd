"""Manifest files as people save them: the one reader behind the command line and the adapters.

Bytes (source) become tables, one for each way that the file may be meant (formats). A table's rows
may name objects in several ways too (candidates), each of them a reading. The bucket decides among
the readings (probing). Standard library only, but for Parquet.
"""

from cacheproxy._manifests.columns import Column
from cacheproxy._manifests.labels import Labels
from cacheproxy._manifests.reader import ManifestFile, parse_manifest, read_manifest
from cacheproxy._manifests.source import Location
from cacheproxy._manifests.writer import write_manifest

__all__ = [
    "Column",
    "Labels",
    "Location",
    "ManifestFile",
    "parse_manifest",
    "read_manifest",
    "write_manifest",
]
