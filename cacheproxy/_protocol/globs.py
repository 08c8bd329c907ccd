"""Globs over keys.

``*``, ``?``, ``[...]`` and braces stay within a name, and ``**`` stands for any number of folders.
To match a special character itself, put it in brackets: ``[*]``.
"""

import fnmatch
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter

from cacheproxy._protocol.braces import (
    BRACES,
    MAX_CHOICES,
    MAX_MEMBERS,
    Group,
    Tokens,
    groups_of,
    too_many,
)
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

_WILDCARD = re.compile(r"[*?[]")
_BRACKETS = r"\[(?>[!^]?)(?>\]?)[^\]/]*\]"
_TOKEN = re.compile(rf"{_BRACKETS}|\*+|.", re.DOTALL)
_SHOWN_MEMBERS = 3


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def is_glob(text: str) -> bool:
    """Whether it could be read as one. A key that exists as written comes first."""
    return has_wildcard(text) or BRACES.search(text) is not None


def escape(key: str) -> str:
    """A pattern that matches ``key`` and nothing else."""
    return re.sub(r"[*?[{]", r"[\g<0>]", key)


def no_match(text: str, *, as_glob: bool, what: str = "object") -> str:
    """Says that ``text`` found nothing, and how it was read."""
    if not as_glob:
        reading = "a plain prefix"
    elif not has_wildcard(text):
        reading = "a glob whose braces name whole keys, or folders if it ends in /"
    elif text.endswith("/"):
        reading = "a glob for folder markers: add ** for what is in the folders"
    else:
        reading = "a glob over whole keys, in which * stays within a folder and ** goes deeper"
    hint = "; braces do not nest or hold a /" if re.search(r"\{[^{}]*[{/]", text) else ""
    return f"no {what} matches {shown(text)}, which was read as {reading}{hint}"


class Name:
    """The pattern for what lies between two slashes."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        heads, is_literal = set(), True
        # For each way through the braces: the choice taken in each group, and the expression.
        self._ways: list[tuple[tuple[int, ...], re.Pattern[str]]] = []
        for way in itertools.product(*(range(len(group.choices)) for group in groups)):
            choices = [group.choices[at] for group, at in zip(groups, way, strict=True)]
            tokens = list(itertools.chain(*choices))
            head = list(itertools.takewhile(bool, map(_literal, tokens)))
            heads.add("".join(head))
            is_literal &= len(head) == len(tokens)
            self._ways.append((way, _expression(groups, choices)))
        # All the names that match, if there is no wildcard.
        self.literals = sorted(heads) if is_literal else None
        # A name that matches starts with exactly one of these. They are in order.
        self.heads: list[str] = []
        for text in sorted(heads):
            if not self.heads or not text.startswith(self.heads[-1]):
                self.heads.append(text)
        self.match = re.compile("|".join(it.pattern for _, it in self._ways), re.DOTALL).fullmatch

    def members(self, text: str) -> Iterator[list[int]]:
        """For each way in which ``text`` matches, which member of each group it has."""
        for way, expression in self._ways:
            if found := expression.fullmatch(text):
                numbers = map(int, found.groups())
                yield [
                    at if group.numbers is None else next(numbers) - group.numbers.start
                    for group, at in zip(self.groups, way, strict=True)
                ]


class Glob:
    def __init__(self, pattern: str) -> None:
        parts = [part for text in pattern.split("/") for part in _parts(text, pattern)]
        groups = [group for part in parts if part for group in part]
        if math.prod(len(group.choices) for group in groups) > MAX_CHOICES:
            raise too_many(MAX_CHOICES, "choices")
        if math.prod(group.size for group in groups) > MAX_MEMBERS:
            raise too_many(MAX_MEMBERS, "members")
        # None stands for any number of folders.
        self.names: list[Name | None] = []
        for part in parts:
            if part is not None:
                self.names.append(Name(part))
            elif not self.names or self.names[-1] is not None:
                self.names.append(None)
        if self.names[-1] is None:
            self.names.append(Name(groups_of(("*",))))
        self._wants_markers = pattern.endswith("/")
        self._last_folder: tuple[str, bool] | None = None

    def matches(self, key: str) -> bool:
        """A key that ends in a slash marks a folder, and matches only a pattern that does too."""
        cut = key.rfind("/") + 1
        folder, last = key[:cut], self.names[-1]
        assert last is not None
        if (cut == len(key)) != self._wants_markers or not last.match(key[cut:]):
            return False
        # Keys come in order, so most share the folder of the one before.
        known = self._last_folder
        if known is None or known[0] != folder:
            known = self._last_folder = folder, self._folder_matches(folder)
        return known[1]

    def _folder_matches(self, folder: str) -> bool:
        """Follow every place in the pattern at once, so that ``**`` needs no backtracking."""
        names, goal = self.names, len(self.names) - 1
        places = {0, 1} if names[0] is None else {0}
        for text in folder.split("/")[:-1]:
            reached = set()
            for place in places - {goal}:
                name = names[place]
                if name is None:
                    reached.add(place)
                elif name.match(text):
                    reached.add(place + 1)
            places = reached | {place + 1 for place in reached if names[place] is None}
        return goal in places


class Members:
    """Which of the things that a glob's braces name have been seen.

    Each member of a range is meant to exist, and so is each of a list before the first wildcard.
    A later list, as in ``*.{jpg,png}``, only says what may match.
    """

    def __init__(self, glob: Glob) -> None:
        # Each name that has such braces, its place in a key, and their places among its groups.
        self._names: list[tuple[Name, int, list[int]]] = []
        is_past_wildcard = False
        for depth, name in enumerate(glob.names):
            counted = []
            for at, group in enumerate(name.groups if name else []):
                tokens = itertools.chain(*group.choices)
                is_past_wildcard |= not group.is_range and not all(map(_literal, tokens))
                if group.size > 1 and (group.is_range or not is_past_wildcard):
                    counted.append(at)
            is_past_wildcard |= name is None
            # Past a ** its place is known only from the end, and between two not at all.
            from_end = None in glob.names[:depth]
            if name and counted and not (from_end and None in glob.names[depth:]):
                self._names.append((name, depth - len(glob.names) if from_end else depth, counted))
        self._groups = [name.groups[at] for name, _, counted in self._names for at in counted]
        self._seen = bytearray(math.prod(group.size for group in self._groups))

    def note(self, keys: Iterable[str]) -> None:
        """Of keys that match."""
        if not self._names:
            return
        pick = itemgetter(*(place for _, place, _ in self._names))
        # The keys of one folder most often stand for the same member.
        for texts in {pick(parts): parts for parts in (key.split("/") for key in keys)}.values():
            indexes = {0}
            for name, place, counted in self._names:
                earlier, indexes = indexes, set()
                for index, members in itertools.product(earlier, name.members(texts[place])):
                    combined = index
                    for at in counted:
                        combined = combined * name.groups[at].size + members[at]
                    indexes.add(combined)
            for index in indexes:
                self._seen[index] = 1

    def shortfall(self, text: str) -> str | None:
        """Says which members have no object, if only some have."""
        missing = self._seen.count(0)
        if missing in (0, len(self._seen)):
            return None
        examples, index = [], -1
        for _ in range(min(missing, _SHOWN_MEMBERS)):
            index = self._seen.index(0, index + 1)
            examples.append(self._shown(index))
        return (
            f"no object matches {missing:,} of the {len(self._seen):,} members of the braces in "
            f"{shown(text)}: {', '.join(examples)}{', ...' if missing > len(examples) else ''}"
        )

    def _shown(self, index: int) -> str:
        members: list[str] = []
        for group in reversed(self._groups):
            index, at = divmod(index, group.size)
            members.insert(0, shown(group.member(at)))
        return " with ".join(members)


def _parts(text: str, pattern: str) -> list[list[Group] | None]:
    tokens = tuple(_TOKEN.findall(text))
    if any(token.startswith("**") for token in tokens[1:]):
        raise InvalidRequestError(
            f"{shown(pattern)} has ** within a name: write folder/**/*.jpg to go through "
            "subfolders, or a single * to stay in one"
        )
    if tokens and tokens[0].startswith("**"):
        # gsutil's **.jpg means **/*.jpg.
        return [None, groups_of(("*", *tokens[1:]))] if tokens[1:] else [None]
    return [groups_of(tokens)]


def _literal(token: str) -> str:
    """The one character that a token matches, or nothing if it matches others."""
    if len(token) == 3 and token[0] == "[":
        return token[1]
    return token if len(token) == 1 and token not in "*?" else ""


def _expression(groups: list[Group], choices: list[Tokens]) -> re.Pattern[str]:
    """It captures the number in each range."""
    between_stars = [""]
    for group, tokens in zip(groups, choices, strict=True):
        if group.numbers is not None:
            between_stars[-1] += f"({''.join(tokens)})"
            continue
        for token in tokens:
            if token == "*":
                between_stars.append("")
            else:
                between_stars[-1] += _one_character(token)
    first, *rest = between_stars
    # It never goes back over a star, so no name can make it slow.
    middle = "".join(f"(?>.*?{text})" for text in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


def _one_character(token: str) -> str:
    if literal := _literal(token):
        return re.escape(literal)
    # Without the anchor at its end.
    return fnmatch.translate(f"[!{token[2:]}" if token.startswith("[^") else token)[:-2]
