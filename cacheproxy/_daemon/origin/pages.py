"""What holds for a page of a listing on every store, however its server reads the request."""

from cacheproxy._daemon.model import ListPage
from cacheproxy._daemon.origin.refusals import unintelligible
from cacheproxy._protocol.urls import ObjectUrl

MAX_PAGE_BYTES = 32 * 2**20


def checked_page(
    page: ListPage, prefix: ObjectUrl, token: str | None, start_after: str
) -> ListPage:
    """Leave out every key and folder up to ``start_after``, and refuse a listing that strays."""
    if token and page.next_token == token:
        raise unintelligible(prefix, "the same page of a listing again")
    # Callers show, and some delete, what a page holds.
    keys = [*page.prefixes, *(listed.key for listed in page.objects)]
    if not all(key.startswith(prefix.key) for key in keys):
        raise unintelligible(prefix, "keys from outside the prefix")
    if not start_after:
        return page
    return ListPage(
        [listed for listed in page.objects if listed.key > start_after],
        [folder for folder in page.prefixes if folder > start_after],
        page.next_token,
    )
