"""The S3 protocol, as a front on the service."""
