"""Whether new files repeat other files' rows, or only happen to hold equal ones."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from scipy.special import pdtrc

from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.warehouse.ledger import Part

RARE = 0.2  # where a row has more equals than this by chance, equal rows prove nothing
CHANCE = 1e-3


@dataclass(frozen=True)
class Question:
    fresh: dict[tuple[str, str], int]  # the rows of each part that was never read, by path and day
    stored: dict[int, tuple[str, str, Part]]  # the other parts of those days, by key, with their content and day
    sizes: dict[str, int]  # the rows of those contents
    edited: set[int]  # the keys of parts whose file has a new version

    @cached_property
    def days(self) -> set[str]:
        """Those with more than one part."""
        parts = Counter([*(day for _, day in self.fresh), *(day for _, day, _ in self.stored.values())])
        return {day for day, count in parts.items() if count > 1}

    @cached_property
    def ranks(self) -> dict[tuple[str, str], int]:
        """Of two new files the smaller is the one that repeats. Stored parts rank 0."""
        sizes = Counter[str]()
        for (path, _), rows in self.fresh.items():
            sizes[path] += rows
        return {part: rank for rank, part in enumerate(sorted(self.fresh, key=lambda p: (-sizes[p[0]], p)), 1)}


@dataclass(frozen=True)
class Tally:
    rows: int = 0  # usable ones
    twins: int = 0  # pairs of equal rows within the part
    shared: int = 0  # of a fresh part, rows that a part of lower rank has too; of a stored one, rows that come again


@dataclass(frozen=True)
class Overlap:
    question: Question
    fresh: dict[tuple[str, str], Tally] = field(default_factory=dict)
    stored: dict[int, Tally] = field(default_factory=dict)

    def missing(self, key: int, rows: int) -> int:
        """How many of a stored part's `rows` no new file has."""
        tally = self.stored.get(key, Tally() if key in self.question.stored else Tally(rows))
        return tally.rows - tally.shared

    def is_repeated(self, key: int) -> bool:
        """A few rows may all come again by chance, so they count only with the rest of their file."""
        if not (tally := self.stored.get(key)) or tally.shared < tally.rows:
            return False
        return tally.rows >= FEWEST_CASES or self._share_of(self.question.stored[key][0]) == 1

    def is_mostly_repeated(self, content: str) -> bool:
        chance = max(self._chance[day][0] for digest, day, _ in self.question.stored.values() if digest == content)
        return chance < RARE and self._share_of(content) > 0.5

    def arrivals_repeated(self, day: str) -> list[str]:
        return [self.question.stored[key][2].arrived for key in self._repeated[day]]

    def takes_over(self, path: str, day: str) -> bool:
        tally = self.fresh.get((path, day), Tally())
        return 2 * tally.shared > tally.rows

    def repeating(self) -> set[str]:
        """The new files with more rows in common with others than chance explains, or with a whole small file's."""
        rows, shared, plain, coarse = Counter[str](), Counter[str](), set(), set()
        for (path, day), count in self.question.fresh.items():
            tally, (chance, at_most) = self.fresh.get((path, day), Tally(count)), self._chance[day]
            rows[path] += tally.rows
            shared[path] += tally.shared
            if chance >= RARE:
                coarse.add(path)
            elif tally.shared:
                whole = [self.stored[key].rows for key in self._repeated[day] if key not in self.question.edited]
                if tally.shared >= min(whole, default=inf) or pdtrc(tally.shared - 1, at_most * tally.rows) < CHANCE:
                    plain.add(path)
        return (plain | {path for path in rows if 2 * shared[path] > rows[path]}) - coarse

    def _share_of(self, content: str) -> float:
        """Of a file's rows, those that come again. Its unusable rows need not."""
        keys = [key for key, (digest, _, _) in self.question.stored.items() if digest == content]
        unasked = self.question.sizes[content] - sum(self.question.stored[key][2].rows for key in keys)
        tallies = [self.stored.get(key, Tally()) for key in keys]
        return sum(each.shared for each in tallies) / max(unasked + sum(each.rows for each in tallies), 1)

    @cached_property
    def _repeated(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for key in filter(self.is_repeated, self.stored):
            found[self.question.stored[key][1]].append(key)
        return found

    @cached_property
    def _chance(self) -> dict[str, tuple[float, float]]:
        """By day, how many of its rows equal a row by chance: by the twins within each file, and by one pair more."""
        tallies, found = defaultdict(list), defaultdict[str, tuple[float, float]](lambda: (0, 0))
        for (_, day), tally in self.fresh.items():
            tallies[day].append(tally)
        for key, tally in self.stored.items():
            tallies[self.question.stored[key][1]].append(tally)
        for day, parts in tallies.items():
            twins, pairs = sum(each.twins for each in parts), sum(each.rows * (each.rows - 1) / 2 for each in parts)
            per_pair = sum(each.rows for each in parts) / max(pairs, 1)
            found[day] = twins * per_pair, (twins + 1) * per_pair
        return found
