"""Deciding which new files repeat other files, replace them, or leave the matter open."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.overlap import FEWEST_COPIED, OverlapQuery, Pair
from gme_pipeline.jobs.events.plan import Delivery, Plan


class Repeats:
    """Amends a plan. Files are known by their numbers, in which new ones come last and the smallest very last."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.selection = plan.selection
        fresh = defaultdict[str, dict[str, Delivery]](dict)
        for delivery in plan.deliveries:
            if delivery.is_fresh and delivery.day in plan.open_parts(delivery.file.content):
                fresh[delivery.file.content][delivery.day] = delivery
        days = {day for deliveries in fresh.values() for day in deliveries}
        others = [digest for digest in plan.contents if digest not in fresh and days & plan.open_parts(digest).keys()]
        self.digests = sorted(others, key=lambda digest: plan.contents[digest].age)
        self.digests += sorted(fresh, key=lambda digest: (-sum(plan.contents[digest].rows.values()), digest))
        self.contents = [plan.contents[digest] for digest in self.digests]
        self.parts = [plan.open_parts(digest) for digest in self.digests]
        self.fresh = {number: fresh[digest] for number, digest in enumerate(self.digests) if digest in fresh}
        self.gone = {number for number, digest in enumerate(self.digests) if digest not in self.selection.present}
        self.settled: set[int] = set()  # files whose successors are known
        self.explained: set[int] = set()  # new files whose rows are exactly those of some others

    def resolve_repeats(self, compare: Callable[[OverlapQuery], list[Pair]]) -> None:
        if self.selection.is_table or self.selection.request.overlap in ("add", "merge") or not self.fresh:
            return
        question = self._question()
        if question.fresh:
            self._follow_checksums()
            pairs = compare(question)
            for number in sorted(self.gone - self.settled):
                self._follow_gone_file(number, [pair for pair in pairs if pair.older == number], question)
            for pair in sorted(pairs, key=lambda pair: pair.newer):
                self._follow_pair(pair)
        self._follow_reload()

    def _question(self) -> OverlapQuery:
        """Equal rows have equal times, so only parts that overlap in time are compared."""
        by_day = defaultdict(list)
        for number, parts in enumerate(self.parts):
            for day, part in parts.items():
                delivery = self.fresh.get(number, {}).get(day)
                flags = bool(delivery), bool(delivery and not delivery.has_keys), number in self.gone
                by_day[day].append((number, part.first, part.last, *flags))
        question = OverlapQuery([], [], self.gone)
        for day, found in by_day.items():
            numbers, first, last, is_fresh, lacks_keys, is_gone = map(np.array, zip(*found, strict=True))
            is_asked = np.zeros(len(found), bool)
            for place in np.flatnonzero(is_fresh):
                # Rows with keys need no comparison, except to tell whether they replace a file that is gone.
                meets = (first <= last[place]) & (last >= first[place]) & (is_gone | lacks_keys[place])
                meets[place] = False
                is_asked |= meets
                is_asked[place] |= meets.any()
            for file in numbers[is_asked & is_fresh].tolist():
                question.fresh.append((file, self.contents[file].path, day))
            for file in numbers[is_asked & ~is_fresh].tolist():
                question.earlier.append((file, self.parts[file][day].key, day))
        return question

    def _follow_checksums(self) -> None:
        """Find new files that together have exactly the rows of some others: they were merged, split or recut."""
        figures = [
            (part.rows, part.checksum, part.first, part.last, number)
            for number, parts in enumerate(self.parts)
            for part in parts.values()
        ]
        rows, checksums, firsts, lasts, numbers = np.array(figures, np.int64).T
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        rows, checksums = np.add.reduceat(rows, starts), np.add.reduceat(checksums, starts)
        firsts, lasts = np.minimum.reduceat(firsts, starts), np.maximum.reduceat(lasts, starts)
        files = np.arange(len(starts))
        folders = np.array([content.ds or "" for content in self.contents])
        is_gone, is_fresh = np.isin(files, [*self.gone]), np.isin(files, [*self.fresh])
        is_open = np.ones(len(files), bool)
        for group in self._groups_of_new_files():
            if not is_open[group].all() or rows[group].sum() < FEWEST_COPIED:
                continue
            within = is_open & (firsts >= firsts[group].min()) & (lasts <= lasts[group].max())
            within[group] = False
            for others in (within & is_gone, within & ~is_fresh, within & (folders == folders[group[0]]), within):
                if checksums[others].sum() == checksums[group].sum():
                    for other in files[others].tolist():
                        if other in self.gone:
                            self._succeed(other, group, self.parts[other])
                        else:
                            self._repeat(other, group)
                    self.explained.update(group)
                    is_open[group] = False
                    is_open[others & is_gone] = False
                    break

    def _groups_of_new_files(self) -> Iterator[list[int]]:
        yield from ([number] for number in self.fresh)
        by_period = defaultdict(list)
        for number, deliveries in self.fresh.items():
            by_period[self.contents[number].ds or max(deliveries)].append(number)
        yield from by_period.values()
        yield list(self.fresh)

    def _follow_gone_file(self, number: int, pairs: list[Pair], question: OverlapQuery) -> None:
        """New files replace a file that is gone if they have most of its rows, and are not just a later export."""
        if not pairs:
            return
        side = pairs[0].older_side
        shared = sum(pair.older_side.shared for pair in pairs)
        heirs = [pair.newer for pair in pairs]
        if 2 * shared <= side.rows or shared < FEWEST_COPIED:
            return
        is_coarse = any(pair.is_coarse for pair in pairs)
        if is_coarse and self.selection.request.overlap != "replace" and not self._have_keys(heirs):
            if not any(pair.is_copy for pair in pairs):
                raise self._unsettled(number, heirs[0], "times so coarse that equal rows prove nothing")
            return
        ds = self.contents[number].ds
        is_same_folder = bool(ds) and all(self.contents[heir].ds == ds for heir in heirs)
        has_gaps = not any(pair.older_side.is_repeated for pair in pairs)
        if shared >= side.rows or is_same_folder or has_gaps:
            self._succeed(number, heirs, [day for file, _, day in question.earlier if file == number])

    def _follow_pair(self, pair: Pair) -> None:
        overlap = self.selection.request.overlap
        if pair.older in self.settled:
            return
        if pair.is_copy or (pair.is_alike and self._have_keys([pair.newer])):
            self._repeat(pair.older, [pair.newer])
        elif self.fresh.keys() & {pair.older, pair.newer} <= self.explained:
            return  # an earlier load has settled these rows
        elif pair.is_alike and overlap == "replace":
            older, newer = sorted(
                (pair.older, pair.newer), key=lambda number: version_of(self.plan, self.digests[number])
            )
            self._succeed(older, [newer], self.parts[newer])
        elif pair.is_alike and not pair.is_coarse:
            raise self._unsettled(
                pair.older, pair.newer, f"{pair.older_side.shared:,} rows in common, but differ in others"
            )

    def _follow_reload(self) -> None:
        """With `--reload`, a `{ds}` whose files are all new has only their rows, unless they are just a few."""
        for ds in {self.contents[number].ds for number in self.fresh}:
            if not ds or not self.selection.reloads(ds):
                continue
            files = {number for number, content in enumerate(self.contents) if content.ds == ds}
            new = {number for number in files if self.digests[number] not in self.selection.ledger.contents}
            gone = files & self.gone
            if files == new | gone and not gone & self.settled and 2 * self._rows(new) >= self._rows(gone):
                for number in gone:
                    self._succeed(number, sorted(new), self.parts[number])

    def _repeat(self, original: int, copies: list[int]) -> None:
        """In a batch of their own, the copies' rows are the same events as the original's that equal them."""
        for delivery in self._deliveries(copies):
            if part := self.parts[original].get(delivery.day):
                delivery.part.batch = max(delivery.part.batch, part.batch + 1)
                delivery.repeat(part)

    def _succeed(self, number: int, heirs: list[int], days: Iterable[str]) -> None:
        self.settled.add(number)
        for day in self.plan.open_parts(self.digests[number]).keys() & {*days}:
            part = self.plan.withdraw(self.digests[number], day)
            if unread := self.fresh.get(number, {}).get(day):
                self.plan.deliveries.remove(unread)
                self.plan.skipped_rows += part.rows
            for delivery in self._deliveries(heirs):
                if delivery.day == day:
                    delivery.succeed(part)

    def _deliveries(self, numbers: Iterable[int]) -> list[Delivery]:
        return [delivery for number in numbers for delivery in self.fresh.get(number, {}).values()]

    def _have_keys(self, numbers: list[int]) -> bool:
        return all(delivery.has_keys for delivery in self._deliveries(numbers))

    def _rows(self, numbers: Iterable[int]) -> int:
        return sum(sum(self.contents[number].rows.values()) for number in numbers)

    def _unsettled(self, older: int, newer: int, reason: str) -> PipelineError:
        source = self.selection.request.source
        return PipelineError(
            f"{self.contents[older].path} and {self.contents[newer].path} cover the same time, and have {reason}. "
            f"Without a key, the files do not settle which rows are new. Set {source}.event_id, or {source}.overlap: "
            "`replace` if the newer file restates the older, `merge` if equal rows are copies, or `add` if none is."
        )


def version_of(plan: Plan, digest: str) -> tuple:
    """Return what orders the files from the oldest version to the newest."""
    content = plan.contents[digest]
    return content.ds or "", content.age, content.path
