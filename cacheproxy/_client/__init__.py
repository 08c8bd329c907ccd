"""The trainer's blocking API. Standard library only, and no threads but a transfer's or a glob's.

The layers: bucket_path; copies and path_globs; client; contents, shared, stream, jobs and transfer;
lease, manifest, holds and writing; files, objects, uploads, batches and listing; transport;
address, tokens and connections.
"""
