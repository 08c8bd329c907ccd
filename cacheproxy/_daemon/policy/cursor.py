"""How far the reader and the scheduler have come through one manifest.

    base        floor             front        pointer              total
     | passed     | being read      | fetched ahead | not yet scheduled |

Workers read out of order, so a gap is no proof of a skip. Reads are watched in rounds, and the
floor moves to the lowest position of the last two. One stray read therefore moves nothing, and a
reader that resumes in mid-epoch, or goes back, is followed after a round.
"""

from collections import deque

# An entry that is TO_RETRY has failed in a way that may pass.
NEW, SCHEDULED, READ, FAILED, TO_RETRY = range(5)
# An entry that fails or is dropped more often is left to its reader, so that nothing loops.
MOST_SETBACKS = 3

_ROUND_S = 1.0
_ROUND_READS = 16
_LATE_READS_TO_GO_BACK = 4
_LONGEST_DETOUR = 256
_UNSCHEDULE = bytes.maketrans(bytes([SCHEDULED]), bytes([NEW]))
_RETRY = bytes.maketrans(bytes([TO_RETRY]), bytes([NEW]))


class Cursor:
    def __init__(self) -> None:
        self.base = 0
        self.floor = 0
        self.front = 0
        self.pointer = 0
        self.total = 0
        self.read = 0
        self.skipped = 0
        self.may_skip = True
        self._marks = bytearray()
        # Counts beside the marks, as far as the last entry that has had one.
        self._setbacks = bytearray()
        # Stretches past the pointer where someone is reading.
        self._detours: deque[range] = deque(maxlen=64)
        self._strays = 0
        self._round_began_at = 0.0
        self._round_reads = 0
        self._round_low = 0
        self._late: list[int] = []
        self._earlier_low: int | None = None

    @property
    def lead(self) -> int:
        """How many entries the scheduler is ahead of the reader."""
        return max(0, self.pointer - max(self.front, self.floor))

    def extend(self, count: int) -> None:
        self._marks.extend(bytes(count))
        self.total += count

    def is_new(self, position: int) -> bool:
        return self._marks[position - self.base] == NEW

    def is_read(self, position: int) -> bool:
        return self._marks[position - self.base] == READ

    def is_scheduled(self, position: int) -> bool:
        return position >= self.floor and self._marks[position - self.base] == SCHEDULED

    def is_passed(self, position: int) -> bool:
        return position < self.floor or self.is_read(position)

    def count_unread(self, start: int, most: int) -> int:
        """How many entries in a row, from ``start`` on, are unread."""
        at = start - self.base
        found = self._marks.find(READ, at, at + most)
        return min(most, self.total - start) if found < 0 else found - at

    def count_new(self, start: int, most: int) -> int:
        """How many entries in a row, from ``start`` on, are neither scheduled nor read."""
        marks = self._marks[start - self.base : start - self.base + most]
        return len(marks) - len(marks.lstrip(bytes([NEW])))

    def next_due(self) -> int | None:
        """The position to prefetch next. It lies past the pointer only on a detour."""
        while self._detours:
            if (position := self._first_new(self._detours[0])) is not None:
                return position
            self._detours.popleft()
        position = self._first_new(range(self.pointer, self.total))
        self.pointer = self.total if position is None else position
        return position

    def schedule(self, start: int, count: int = 1) -> None:
        self._marks[start - self.base : start - self.base + count] = bytes([SCHEDULED]) * count
        if start <= self.pointer < start + count:
            self.pointer = start + count

    def unschedule(self, position: int) -> None:
        self._marks[position - self.base] = NEW
        self.pointer = min(self.pointer, position)

    def note_setback(self, position: int) -> bool:
        """Whether the entry is still worth another fetch."""
        at = position - self.base
        self._setbacks.extend(bytes(max(0, at + 1 - len(self._setbacks))))
        if self._setbacks[at] == MOST_SETBACKS:
            return False
        self._setbacks[at] += 1
        return True

    def fail(self, position: int, *, may_pass: bool) -> None:
        if not self.is_passed(position):
            is_worth_a_retry = may_pass and self.note_setback(position)
            self._marks[position - self.base] = TO_RETRY if is_worth_a_retry else FAILED

    def retry(self) -> int:
        """Make the unread entries new again whose failure may have passed. Gives how many."""
        marks = self._marks
        if (first := marks.find(TO_RETRY, self.floor - self.base)) < 0:
            return 0
        stretch = slice(first, marks.rfind(TO_RETRY) + 1)
        count = marks[stretch].count(TO_RETRY)
        marks[stretch] = marks[stretch].translate(_RETRY)
        self.pointer = min(self.pointer, self.base + first)
        return count

    def mark_read(self, start: int, now: float, count: int = 1) -> None:
        """For entries that are all unread."""
        end = start + count
        if count > 1 and (start == self.floor or self.floor < start < end <= self.pointer):
            self.front = max(self.front, end)
            self._add_to_round(start, count, now)
            self._mark(start, end)
        else:
            for position in range(start, end):
                self.observe(position, now)
                self._mark(position, position + 1)

    def observe(self, position: int, now: float) -> None:
        """Note that someone is reading at ``position``."""
        if position < self.floor:
            self._late.append(position)
        elif position <= self.pointer:
            if position >= self.front:
                self.front = position + 1
        else:
            self._strays += 1
            reach = min(_LONGEST_DETOUR, 8 * self._strays)
            self._detours.append(range(position + 1, position + 1 + reach))
        self._add_to_round(position, 1, now)

    def skip_to(self, position: int) -> None:
        passed = self._marks.count(READ, self.floor - self.base, position - self.base)
        self.skipped += position - self.floor - passed
        self.floor = position
        self._step_over_read()

    def forget_before(self, position: int) -> None:
        del self._marks[: position - self.base], self._setbacks[: position - self.base]
        self.base = position

    def _mark(self, start: int, end: int) -> None:
        self._marks[start - self.base : end - self.base] = bytes([READ]) * (end - start)
        self.read += end - start
        if start < self.floor:
            self.skipped -= 1
        elif start == self.floor:
            self.floor = end
            self._step_over_read()

    def _add_to_round(self, lowest: int, count: int, now: float) -> None:
        if not self._round_reads:
            self._round_began_at, self._round_low = now, lowest
        elif lowest < self._round_low:
            self._round_low = lowest
        self._round_reads += count
        if now - self._round_began_at >= _ROUND_S and self._round_reads >= _ROUND_READS:
            self._end_round()

    def _end_round(self) -> None:
        low = self._round_low
        lowest = low if self._earlier_low is None else min(low, self._earlier_low)
        if len(self._late) >= _LATE_READS_TO_GO_BACK:
            self._go_back_to(max(self.base, min(self._late)))
        elif lowest > self.floor and self.may_skip:
            self.skip_to(lowest)
        self._earlier_low = low
        self._round_reads = 0
        self._late.clear()
        self._strays //= 2

    def _go_back_to(self, position: int) -> None:
        # What was passed may have been evicted since, so it is scheduled again.
        passed = slice(position - self.base, self.floor - self.base)
        marks = self._marks[passed] = self._marks[passed].translate(_UNSCHEDULE)
        self.skipped -= len(marks) - marks.count(READ)
        self.floor = self.front = self.pointer = position
        self._step_over_read()

    def _step_over_read(self) -> None:
        marks, base, floor = self._marks, self.base, self.floor
        while floor < self.total and marks[floor - base] == READ:
            floor += 1
        self.floor = floor
        self.pointer = max(self.pointer, floor)

    def _first_new(self, stretch: range) -> int | None:
        start = max(stretch.start, self.floor)
        if start >= stretch.stop:
            return None
        found = self._marks.find(NEW, start - self.base, stretch.stop - self.base)
        return None if found < 0 else found + self.base
