"""The GCS protocol."""
