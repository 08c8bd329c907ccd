"""Processes that run the fill pipeline for prefetches, and write the blocks.

They know nothing of the index or the plan. Whatever a worker declines, or leaves undone by dying,
the daemon fetches itself.
"""
