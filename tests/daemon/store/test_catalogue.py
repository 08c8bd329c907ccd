"""The catalogue's rows, as written and as read back."""

import random
from contextlib import closing

import pytest

from cacheproxy._daemon.store.catalogue import Catalogue, Change, Recency
from cacheproxy._daemon.store.rows import Page, Row


@pytest.fixture
def catalogue(tmp_path):
    catalogue = Catalogue(tmp_path, 2**18)
    catalogue.open()
    with closing(catalogue.database):
        yield catalogue


def row(file_id, checked_at=1.0):
    return Row(file_id, 1, 2, 3, 4, checked_at, 5, b"common", b"record")


def page_keys(catalogue):
    return sorted(key for key in catalogue.database.newest_keys() if key.startswith(b"page"))


@pytest.mark.parametrize("share_removed", [0, 0.3, 0.5])
def test_any_history_reads_back_from_few_pages_with_little_waste(catalogue, share_removed):
    draw, model = random.Random(0), {}
    for file_id in range(1, 1500):
        if model and draw.random() < share_removed:
            page = Page([], [model.pop(draw.choice(list(model))).file_id])
        else:
            page = Page([row(it, file_id) for it in {file_id, draw.choice([file_id, *model])}])
            model |= {it.file_id: it for it in page.rows}
        catalogue.write([Change(7, page, len(model))])
    lengths = [int(key.split()[3]) for key in page_keys(catalogue)]
    assert len(lengths) < 30
    assert sum(lengths) <= 2 * len(model)
    catalogue.open()
    assert catalogue.read(7)[0] == [model[it] for it in sorted(model)]


def test_rows_come_in_their_saved_order_and_else_as_they_were_written(catalogue):
    catalogue.write([Change(0, Page([row(3), row(1), row(2)]), None)])
    catalogue.put_recency(0, Recency([1, 9], [5, 0]))
    rows, places = catalogue.read(0)
    assert ([it.file_id for it in rows], list(places)) == ([2, 3, 1], [2, 3, 5])


def test_what_a_damaged_page_may_have_corrected_is_distrusted(catalogue):
    for file_id in (1, 2, 3):
        catalogue.write([Change(0, Page([row(file_id)]), None)])
    catalogue.database.put(page_keys(catalogue)[1], "no page")
    for _ in range(2):
        assert catalogue.read(0)[0] == [row(1, 0.0), row(3)]
    assert len(page_keys(catalogue)) == 1
