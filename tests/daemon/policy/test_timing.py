import random

from cacheproxy._daemon.policy.timing import ByteRate, Concurrency, Hedging, backoff_s


def test_hedges_stay_within_four_percent():
    hedging, hedges = Hedging(), 0
    for _ in range(10_000):
        hedging.note_request()
        hedging.note_answer(0.1)
        hedges += hedging.take(5.0)
    assert 395 <= hedges <= 402


def test_the_hedge_delay_follows_the_origin():
    hedging = Hedging()
    for latency_s in (0.1, 2.0):
        for _ in range(256):
            hedging.note_answer(latency_s)
        assert hedging.delay_s == 3 * latency_s


def limit_under(throttled_share, concurrency):
    chance = random.Random(0)
    for _ in range(20_000):
        concurrency.note_answer(384, throttled=chance.random() < throttled_share)
    return concurrency.limit


def test_scattered_throttling_leaves_the_limit_alone_and_real_throttling_lowers_it():
    concurrency = Concurrency(384)
    assert limit_under(0.02, concurrency) == 384
    assert limit_under(0.5, concurrency) == 4
    assert limit_under(0, concurrency) == 384


def test_throttling_cuts_what_is_in_flight_however_high_the_cap():
    concurrency = Concurrency(6144)
    for _ in range(200):
        concurrency.note_answer(100, throttled=True)
    assert concurrency.limit == 70


def test_backoff_grows_to_a_bound_with_jitter():
    assert backoff_s(1, 0.5) < backoff_s(4, 0.5) < backoff_s(1000, 0.5) <= 2
    assert backoff_s(4, 0.0) < backoff_s(4, 0.9) / 2


def test_a_rate_makes_the_next_fetch_wait_for_the_last():
    rate = ByteRate(1000, now=0)
    rate.spend(3000, now=0)
    assert (rate.wait_s(1), rate.wait_s(4)) == (2, 0)
