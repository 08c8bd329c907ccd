"""Brace lists and ranges in a glob, by bash's rules: ``{a,b}``, ``{000..127}``, ``{a..f..2}``.

A range of numbers is never written out. ``{000..127}`` becomes the three choices ``0[0-9][0-9]``,
``1[0-1][0-9]`` and ``12[0-7]``, so a long range costs no more than a short one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from cacheproxy._protocol.errors import LimitExceededError

MAX_CHOICES = 256
MAX_MEMBERS = 1_000_000

# Each is a character, a wildcard or a pair of brackets.
Tokens: TypeAlias = tuple[str, ...]

_RANGE = re.compile(r"(?:(-?[0-9]+)\.\.(-?[0-9]+)|([a-zA-Z])\.\.([a-zA-Z]))(?:\.\.-?([0-9]+))?")
BRACES = re.compile(r"\{(?:[^{}/,]*,[^{}/]*|" + _RANGE.pattern + r")\}")


@dataclass(frozen=True, slots=True)
class Group:
    """What one pair of braces stands for, or with a single choice, the text between two pairs."""

    choices: list[Tokens]
    is_range: bool = False
    # Set if the choices only cover these numbers. Otherwise each choice is one member.
    numbers: range | None = None
    width: int = 0

    @property
    def size(self) -> int:
        return len(self.numbers or self.choices)

    def member(self, index: int) -> str:
        if self.numbers is None:
            return "".join(self.choices[index])
        return str(self.numbers[index]).zfill(self.width)


def groups_of(tokens: Tokens) -> list[Group]:
    """Braces that hold no list or range, are unmatched or hold others are ordinary characters."""
    groups: list[Group] = []
    done, opened = 0, None
    for index, token in enumerate(tokens):
        if token == "{":
            opened = index
        elif token == "}" and opened is not None:
            inner = tokens[opened + 1 : index]
            if group := _list(inner) or _range("".join(inner)):
                groups += [Group([tokens[done:opened]]), group]
                done = index + 1
            opened = None
    return [*groups, Group([tokens[done:]])]


def too_many(limit: int, what: str) -> LimitExceededError:
    return LimitExceededError(f"the braces give over {limit:,} {what}: use a wildcard")


def _list(tokens: Tokens) -> Group | None:
    choices: list[Tokens] = [()]
    for token in tokens:
        if token == ",":
            choices.append(())
        else:
            choices[-1] += (token,)
    return Group(list(dict.fromkeys(choices))) if len(choices) > 1 else None


def _range(text: str) -> Group | None:
    if (found := _RANGE.fullmatch(text)) is None:
        return None
    is_letters = found[3] is not None
    ends = found.group(3, 4) if is_letters else found.group(1, 2)
    first, last = map(ord, ends) if is_letters else map(int, ends)
    step = int(found[5] or 1) or 1
    width = max(map(len, ends)) if any(re.match("-?0.", end) for end in ends) else 0
    low, high = sorted((first, last))
    count = (high - low) // step + 1
    if not is_letters and step == 1 and low >= 0:
        if count > MAX_MEMBERS:
            raise too_many(MAX_MEMBERS, "members")
        numbers = range(low, high + 1)
        return Group(list(_covering(numbers, width)), True, numbers, width)
    if count > MAX_CHOICES:
        raise too_many(MAX_CHOICES, "choices")
    values = (first + at * (step if first < last else -step) for at in range(count))
    return Group([tuple(chr(it) if is_letters else str(it).zfill(width)) for it in values], True)


def _covering(numbers: range, width: int) -> Iterator[Tokens]:
    """Each choice is some fixed digits, then one from a stretch, then any digits."""
    start = numbers.start
    while start < numbers.stop:
        digits = str(start).zfill(width)
        head, unit = digits, 1
        while len(head) > 1 and head[-1] == "0" and start + 10 * unit <= numbers.stop:
            head, unit = head[:-1], 10 * unit
        low = int(head[-1])
        count = min(10 - low, (numbers.stop - start) // unit)
        stretch = f"[{low}-{low + count - 1}]" if count > 1 else head[-1]
        yield (*head[:-1], stretch, *["[0-9]"] * (len(digits) - len(head)))
        start += count * unit
