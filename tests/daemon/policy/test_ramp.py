import heapq
import random

import pytest

from cacheproxy._daemon.policy.ramp import FIRST_WIDTH, Ramp


class Path:
    """Fetches wait for the origin, and then queue for what is scarce: the link or the CPU."""

    def __init__(self, rate, latency_s=0.1, jitter=0.0, is_cpu=False):
        self.rate, self.latency_s, self.jitter, self.is_cpu = rate, latency_s, jitter, is_cpu
        self.now = self._free_at = self._cpu_s = 0.0
        self.ramp = Ramp(8, lambda: self.now, lambda: self._cpu_s)
        self._chance, self._events = random.Random(0), []

    def run(self, seconds, wanted=10**6):
        """Gives the fetches a second, and the most that were in flight."""
        until, ended, most = self.now + seconds, 0, 0
        while self.now < until:
            while len(self._events) < min(wanted, max(FIRST_WIDTH, self.ramp.width)):
                wait_s = self.latency_s * self._chance.lognormvariate(0, self.jitter)
                heapq.heappush(self._events, (self.now + wait_s, False))
            self.ramp.note(len(self._events))
            most = max(most, len(self._events))
            self.now, is_served = heapq.heappop(self._events)
            if is_served:
                ended += 1
                self._cpu_s += self.is_cpu / self.rate
                self.ramp.note(len(self._events))
            else:
                self._free_at = max(self._free_at, self.now) + 1 / self.rate
                heapq.heappush(self._events, (self._free_at, True))
        return ended / seconds, most


@pytest.mark.parametrize("jitter", [0.0, 0.5])
def test_with_nothing_scarce_thousands_are_in_flight_within_a_dozen_round_trips(jitter):
    assert Path(10**6, jitter=jitter).run(1.2, wanted=4000)[1] == 4000


@pytest.mark.parametrize("jitter", [0.0, 0.5])
@pytest.mark.parametrize(("is_cpu", "most"), [(False, 3.0), (True, 1.7)])
def test_it_settles_near_the_rate_times_the_latency(jitter, is_cpu, most):
    path = Path(2000, jitter=jitter, is_cpu=is_cpu)
    assert path.run(2)[1] <= most * 200
    rate, in_flight = path.run(30)
    assert rate > 0.95 * 2000
    assert in_flight <= most * 200


def test_the_handshakes_of_the_first_round_are_not_taken_for_latency():
    path = Path(600, latency_s=0.5)
    path.run(0.01)
    path.latency_s = 0.1
    assert path.run(10)[1] <= 3 * FIRST_WIDTH


def test_it_follows_an_origin_that_becomes_slower():
    path = Path(2000)
    path.run(3)
    path.latency_s = 0.4
    path.run(8)
    assert path.run(4)[0] > 0.95 * 2000


def test_it_follows_a_link_that_becomes_narrower():
    path = Path(6000)
    path.run(2)
    path.rate = 2000
    path.run(3)
    assert path.run(3)[1] <= 3 * 200


def test_width_that_is_not_used_is_neither_gained_nor_kept():
    path = Path(6000)
    path.run(2, wanted=20)
    assert path.ramp.width <= 40
    assert path.run(2)[1] > 600
    path.run(20, wanted=20)
    assert path.ramp.width <= FIRST_WIDTH


def test_it_starts_again_after_a_pause():
    path = Path(6000)
    path.run(2)
    path.ramp.note(0)
    path.now += 60
    path.ramp.note(0)
    assert path.ramp.width <= FIRST_WIDTH
