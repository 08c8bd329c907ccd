"""Processes that fetch, check and write small objects for the prefetcher.

They know nothing of the index or the plan, and take only the usual case. Whatever a worker
declines, or leaves undone by dying, the daemon fetches itself.
"""
