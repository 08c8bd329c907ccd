import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_for_its_samples_and_for_every_start_of_one(name):
    check, samples = TARGETS[name]
    for sample in samples:
        for length in range(len(sample) + 1):
            check(sample[:length])


def test_origin_answers_hold_for_spliced_samples():
    check, samples = TARGETS["origin_answers"]
    chance = random.Random(0)
    for _ in range(2000):
        data = bytearray(chance.choice(samples))
        data[0] = chance.randrange(16)
        for _ in range(chance.randint(1, 3)):
            other, at = chance.choice([*samples, chance.randbytes(8)]), chance.randrange(len(data))
            start = chance.randrange(len(other))
            data[at : at + chance.randrange(3)] = other[start : start + chance.choice([1, 2, 20])]
        check(bytes(data))
