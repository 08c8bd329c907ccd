"""The trainer's blocking API. Standard library only, and no threads but a transfer's own.

The layers: client; stream, jobs and transfer; lease, manifest, holds and writing; files,
objects, uploads, batches and listing; transport; address, tokens and connections.
"""
