"""Reads: hits, streamed reads, direct reads, and their accounting."""
