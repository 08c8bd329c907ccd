"""The JSON and XML APIs of Google Cloud Storage, as a front on the service."""
