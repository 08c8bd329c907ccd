from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.policy.cursor import Cursor

TOTAL = 40
steps = st.lists(st.tuples(st.booleans(), st.integers(0, TOTAL - 1), st.integers(1, 12)))


def state(cursor):
    marks = [(cursor.is_new(at), cursor.is_read(at)) for at in range(TOTAL)]
    return marks, cursor.floor, cursor.front, cursor.lead, cursor.read, cursor.next_due()


@given(steps)
def test_a_run_of_reads_or_prefetches_counts_as_its_entries_would_one_by_one(steps):
    in_runs, singly = Cursor(), Cursor()
    for cursor in (in_runs, singly):
        cursor.extend(TOTAL)
    for is_read, start, most in steps:
        count = (in_runs.count_unread if is_read else in_runs.count_new)(start, most)
        fits = [
            not singly.is_read(at) if is_read else singly.is_new(at)
            for at in range(start, min(TOTAL, start + most))
        ]
        assert count == [*fits, False].index(False)
        if is_read:
            in_runs.mark_read(start, 0.0, count)
        else:
            in_runs.schedule(start, count)
        for at in range(start, start + count):
            singly.mark_read(at, 0.0) if is_read else singly.schedule(at)
        assert state(in_runs) == state(singly)


def test_a_reader_of_runs_that_resumes_in_mid_epoch_is_followed():
    cursor = Cursor()
    cursor.extend(1000)
    cursor.schedule(0, 1000)
    cursor.mark_read(500, 0.0, 20)
    cursor.mark_read(520, 1.0, 20)
    assert (cursor.floor, cursor.skipped, cursor.read) == (540, 500, 40)
