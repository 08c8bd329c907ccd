"""Many jobs whose clients are killed."""

import random
from contextlib import ExitStack
from itertools import pairwise

from cacheproxy import Client
from cacheproxy._protocol.limits import MAX_JOBS
from tests.faults.dying import hang_up, hold
from tests.faults.readers import outcome, post, put_many

RANKS = 8
STEP = 80
OBJECTS = 800
OBJECT_BYTES = 16_000


def train(daemon, bodies, run, epochs, *, is_killed=False):
    """The ranks post each epoch one ahead, read in step, and stop halfway through the last."""
    jobs, chance = [f"{run}-{rank}" for rank in range(RANKS)], random.Random(run)
    orders = [chance.sample(list(bodies), OBJECTS) for _ in range(epochs + 1)]

    def post_epoch(order):
        for rank, job in enumerate(jobs):
            post(daemon, order[rank::RANKS], job=job)

    post_epoch(orders[0])
    with Client(daemon.url) as client, ExitStack() as stack:
        holders = [stack.enter_context(hold(daemon, job)) for job in jobs]
        for order, following in pairwise(orders):
            post_epoch(following)
            for at in range(0, OBJECTS // (2 if following is orders[-1] else 1), STEP):
                for rank, job in enumerate(jobs):
                    batch = order[at : at + STEP][rank::RANKS]
                    assert client.read_many(batch, job=job) == [bodies[url] for url in batch]
        for job, holder in zip(jobs, holders, strict=True):
            if not is_killed:
                assert daemon.request("DELETE", f"/v1/jobs/{job}").status == 204
            hang_up(daemon, holder)


def test_ranks_that_are_killed_and_started_again_refetch_no_more_than_after_a_clean_exit(
    bucket, start_daemon
):
    bodies = put_many(bucket, OBJECTS, OBJECT_BYTES)

    def refetched_objects(*, is_killed):
        daemon = start_daemon(f"--cache-size={int(0.6 * OBJECTS * OBJECT_BYTES) + 2 * 10**6}")
        train(daemon, bodies, "first", 1, is_killed=is_killed)
        bucket.reset_counts()
        train(daemon, bodies, "second", 3)
        return bucket.sent_bytes() / OBJECT_BYTES

    assert refetched_objects(is_killed=True) <= 1.15 * refetched_objects(is_killed=False)


def test_more_killed_jobs_than_the_limit_leave_room_for_the_next(bucket, daemon):
    bodies = put_many(bucket, 2)
    # So no job has all that it needs, which would let it give way.
    with bucket.hold(op="get"):
        for number in range(MAX_JOBS + 1):
            post(daemon, bodies, job=f"killed-{number}")
            hang_up(daemon, hold(daemon, f"killed-{number}"))
    assert outcome(daemon, post(daemon, bodies))["ready"] == 2
