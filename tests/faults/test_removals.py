"""Files, or the whole cache folder, are removed under the daemon."""

import shutil

import pytest

from benchmarks.harness.damage import block_files
from cacheproxy._protocol.errors import StartupError
from tests.faults.readers import cache, loaded, metric, outcome, post, put_many, wrong_among
from tests.support.daemons import eventually


def warm(daemon, bodies):
    assert outcome(daemon, post(daemon, bodies, warm=True))["ready"] == len(bodies)
    daemon.settle()


def refetched_bytes(daemon, bucket, bodies):
    bucket.reset_counts()
    assert not wrong_among(daemon, bodies)
    return bucket.sent_bytes()


@pytest.mark.parametrize("is_running", [True, False])
def test_a_warm_up_fetches_the_files_that_were_deleted(bucket, daemon, is_running):
    bodies = put_many(bucket, 60)
    warm(daemon, bodies)
    loaded(daemon)
    if not is_running:
        daemon.stop()
    for path in block_files(daemon.cache_dir)[::2]:
        path.unlink()
    if not is_running:
        daemon.start()
        loaded(daemon)
    bucket.reset_counts()
    warm(daemon, bodies)
    assert bucket.sent_bytes() == 30 * 1000
    assert refetched_bytes(daemon, bucket, bodies) == 0


@pytest.mark.parametrize("part", ["", "catalogue-v2", "catalogue-v2/cache.db", "cacheproxy.lock"])
def test_a_removed_folder_gets_its_lock_and_catalogue_back(bucket, daemon, start_daemon, part):
    old, new = put_many(bucket, 5), put_many(bucket, 5, prefix="new/")
    cache(daemon, old)
    loaded(daemon)
    removed = daemon.cache_dir / part
    # Moved, so that the daemon cannot come between the steps of a removal.
    removed.rename(daemon.cache_dir.with_name("removed"))
    cache(daemon, new)
    eventually((daemon.cache_dir / (part or "catalogue-v2/cache.db")).exists)
    daemon.keep_house()
    with pytest.raises(StartupError, match="another cacheproxy"):
        start_daemon(cache_dir=daemon.cache_dir)
    assert metric(daemon, "cache_blocks") == (10 if part else 5)
    daemon.restart()
    assert refetched_bytes(daemon, bucket, old | new) == (0 if part else 5 * 1000)


def test_a_stop_just_after_the_removal_saves_what_was_cached_since(bucket, daemon):
    bodies = put_many(bucket, 5)
    loaded(daemon)
    daemon.call(shutil.rmtree, daemon.cache_dir)
    cache(daemon, bodies)
    daemon.restart()
    assert refetched_bytes(daemon, bucket, bodies) == 0


def test_a_daemon_that_lost_its_folder_to_another_stays_out_until_it_is_free(
    bucket, start_daemon, monkeypatch
):
    monkeypatch.setattr("cacheproxy._daemon.service._TICK_S", 1e6)
    monkeypatch.setattr("cacheproxy._daemon.cache.index._ADMISSION_PATIENCE_S", 0.01)
    first, ours, theirs = start_daemon(), put_many(bucket, 3), put_many(bucket, 2, prefix="t/")
    loaded(first)
    first.keep_house()
    shutil.rmtree(first.cache_dir)
    second = start_daemon(cache_dir=first.cache_dir)
    cache(second, theirs)
    first.keep_house()
    cache(first, ours)
    second.restart()
    assert refetched_bytes(second, bucket, theirs) == 0
    assert len(block_files(first.cache_dir)) == len(theirs)

    second.stop()
    first.keep_house()
    cache(first, ours)
    assert len(block_files(first.cache_dir)) == len(ours)
    assert refetched_bytes(first, bucket, ours) == 0
