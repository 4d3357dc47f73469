"""The decision whether each new file repeats other files, replaces them, or is too ambiguous to load.

A delivery is a part that the load takes in, and it is fresh if it is read for the first time. A file is gone if the
ledger knows it but it no longer exists. `request.overlap` is the user's setting for what shared rows mean.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.overlap import FEWEST_COPIED, OverlapQuery, Pair
from gme_pipeline.jobs.events.plan import Delivery, Plan


class Repeats:
    """The amendments to a plan for files that repeat or replace others.

    Files are identified by number, which indexes `digests`, `contents` and `parts`. Those read earlier come first, by
    age, and then the new ones, from large to small.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.selection = plan.selection
        fresh = defaultdict[str, dict[str, Delivery]](dict)  # by the file's digest, then by day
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
        self.replaced: set[int] = set()  # files whose successors are known
        self.explained: set[int] = set()  # new files whose rows are exactly those of some others

    def resolve_repeats(self, compare: Callable[[OverlapQuery], list[Pair]]) -> None:
        """Amend the plan in place. `compare` measures which rows the given files share."""
        if self.selection.is_table or self.selection.request.overlap in ("add", "merge") or not self.fresh:
            return
        query = self._build_overlap_query()
        if query.fresh:
            self._resolve_by_checksums()
            pairs = compare(query)
            for number in sorted(self.gone - self.replaced):
                self._resolve_gone_file(number, [pair for pair in pairs if pair.older == number], query)
            for pair in sorted(pairs, key=lambda pair: pair.newer):
                self._resolve_pair(pair)
        self._resolve_reload()

    def _build_overlap_query(self) -> OverlapQuery:
        """Choose the parts to compare. Equal rows have equal times, so only parts that overlap in time qualify."""
        by_day = defaultdict(list)
        for number, parts in enumerate(self.parts):
            for day, part in parts.items():
                delivery = self.fresh.get(number, {}).get(day)
                has_delivery = bool(delivery)
                is_keyless = bool(delivery and not delivery.has_keys)
                by_day[day].append((number, part.first, part.last, has_delivery, is_keyless, number in self.gone))
        query = OverlapQuery(fresh=[], earlier=[], gone=self.gone)
        for day, day_parts in by_day.items():
            numbers, first, last, is_fresh, lacks_keys, is_gone = map(np.array, zip(*day_parts, strict=True))
            is_compared = np.zeros(len(day_parts), bool)
            for index in np.flatnonzero(is_fresh):
                # Rows with keys need no comparison, except to tell whether they replace a file that is gone.
                overlaps = (first <= last[index]) & (last >= first[index]) & (is_gone | lacks_keys[index])
                overlaps[index] = False
                is_compared |= overlaps
                is_compared[index] |= overlaps.any()
            for file in numbers[is_compared & is_fresh].tolist():
                query.fresh.append((file, self.contents[file].path, day))
            for file in numbers[is_compared & ~is_fresh].tolist():
                query.earlier.append((file, self.parts[file][day].key, day))
        return query

    def _resolve_by_checksums(self) -> None:
        """Find new files that together have exactly the rows of some others, which were merged or split to make them.

        A checksum is the sum of the rows' hashes, so the checksums of two such sets of files have the same sum.
        """
        figures = [
            (part.rows, part.checksum, part.first, part.last, number)
            for number, parts in enumerate(self.parts)
            for part in parts.values()
        ]
        rows, checksums, firsts, lasts, numbers = np.array(figures, np.int64).T
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))  # the index of each file's first part
        # Reduce the figures of the parts to those of their files.
        rows = np.add.reduceat(rows, starts)
        checksums = np.add.reduceat(checksums, starts)
        firsts = np.minimum.reduceat(firsts, starts)
        lasts = np.maximum.reduceat(lasts, starts)
        files = np.arange(len(starts))
        folders = np.array([content.ds or "" for content in self.contents])
        is_gone = np.isin(files, [*self.gone])
        is_fresh = np.isin(files, [*self.fresh])
        is_unmatched = np.ones(len(files), bool)
        for group in self._groups_of_new_files():
            if not is_unmatched[group].all() or rows[group].sum() < FEWEST_COPIED:
                continue
            within = is_unmatched & (firsts >= firsts[group].min()) & (lasts <= lasts[group].max())
            within[group] = False
            is_same_folder = folders == folders[group[0]]  # the same `{ds}`
            # Of the files within the group's span of time, try the sets that it is likeliest to have been made from.
            for others in (within & is_gone, within & ~is_fresh, within & is_same_folder, within):
                if checksums[others].sum() == checksums[group].sum():
                    for other in files[others].tolist():
                        if other in self.gone:
                            self._replace_file(other, group, self.parts[other])
                        else:
                            self._mark_as_copies(other, group)
                    self.explained.update(group)
                    is_unmatched[group] = False
                    is_unmatched[others & is_gone] = False
                    break

    def _groups_of_new_files(self) -> Iterator[list[int]]:
        """Yield each new file alone, then the new files of each `{ds}` or last day, and then all of them together."""
        yield from ([number] for number in self.fresh)
        by_period = defaultdict(list)
        for number, deliveries in self.fresh.items():
            by_period[self.contents[number].ds or max(deliveries)].append(number)
        yield from by_period.values()
        yield list(self.fresh)

    def _resolve_gone_file(self, number: int, pairs: list[Pair], query: OverlapQuery) -> None:
        """Replace a file that is gone with the new files that have most of its rows. `pairs` compares it with them.

        It is not replaced if they have just one whole stretch of its time, as the next export of a rolling window does,
        unless they have the same `{ds}`.
        """
        if not pairs:
            return
        side = pairs[0].older_side
        shared = sum(pair.older_side.shared for pair in pairs)
        successors = [pair.newer for pair in pairs]
        if 2 * shared <= side.rows or shared < FEWEST_COPIED:
            return
        is_coarse = any(pair.is_coarse for pair in pairs)
        if is_coarse and self.selection.request.overlap != "replace" and not self._have_keys(successors):
            if not any(pair.is_copy for pair in pairs):
                raise self._ambiguity_error(number, successors[0], "times so coarse that equal rows prove nothing")
            return
        ds = self.contents[number].ds
        is_same_folder = bool(ds) and all(self.contents[successor].ds == ds for successor in successors)
        has_gaps = not any(pair.older_side.is_repeated for pair in pairs)
        if shared >= side.rows or is_same_folder or has_gaps:
            compared_days = [day for file, _, day in query.earlier if file == number]
            self._replace_file(number, successors, compared_days)

    def _resolve_pair(self, pair: Pair) -> None:
        """Treat two overlapping files as copies or as versions, or raise an error if they may be either."""
        overlap = self.selection.request.overlap
        if pair.older in self.replaced:
            return
        new_files = self.fresh.keys() & {pair.older, pair.newer}
        if pair.is_copy or (pair.is_alike and self._have_keys([pair.newer])):
            self._mark_as_copies(pair.older, [pair.newer])
        elif new_files <= self.explained:
            return  # they have exactly the rows of other files, so the overlap is resolved with those
        elif pair.is_alike and overlap == "replace":
            older, newer = sorted(
                (pair.older, pair.newer), key=lambda number: version_of(self.plan, self.digests[number])
            )
            self._replace_file(older, [newer], self.parts[newer])
        elif pair.is_alike and not pair.is_coarse:
            raise self._ambiguity_error(
                pair.older, pair.newer, f"{pair.older_side.shared:,} rows in common, but differ in others"
            )

    def _resolve_reload(self) -> None:
        """With `--reload`, replace the files that are gone from a `{ds}` whose remaining files are all new.

        This does not apply if the new files have under half as many rows.
        """
        for ds in {self.contents[number].ds for number in self.fresh}:
            if not ds or not self.selection.reloads(ds):
                continue
            files = {number for number, content in enumerate(self.contents) if content.ds == ds}
            new = {number for number in files if self.digests[number] not in self.selection.ledger.contents}
            gone = files & self.gone
            are_all_new_or_gone = files == new | gone
            is_any_replaced = bool(gone & self.replaced)
            if are_all_new_or_gone and not is_any_replaced and 2 * self._count_rows(new) >= self._count_rows(gone):
                for number in gone:
                    self._replace_file(number, sorted(new), self.parts[number])

    def _mark_as_copies(self, original: int, copies: list[int]) -> None:
        """Record that these files repeat the file `original`.

        Equal rows are separate events within a batch, and one event across batches. So the copies get a later batch.
        """
        for delivery in self._deliveries(copies):
            if part := self.parts[original].get(delivery.day):
                delivery.part.batch = max(delivery.part.batch, part.batch + 1)
                delivery.repeat(part)

    def _replace_file(self, number: int, successors: list[int], days: Iterable[str]) -> None:
        """Withdraw a file's parts of these days, and mark the successors' rows as their corrections."""
        self.replaced.add(number)
        for day in self.plan.open_parts(self.digests[number]).keys() & {*days}:
            part = self.plan.withdraw(self.digests[number], day)
            if own_delivery := self.fresh.get(number, {}).get(day):  # the replaced file is itself new in this load
                self.plan.deliveries.remove(own_delivery)
                self.plan.skipped_rows += part.rows
            for delivery in self._deliveries(successors):
                if delivery.day == day:
                    delivery.mark_as_correction(part)

    def _deliveries(self, numbers: Iterable[int]) -> list[Delivery]:
        return [delivery for number in numbers for delivery in self.fresh.get(number, {}).values()]

    def _have_keys(self, numbers: list[int]) -> bool:
        return all(delivery.has_keys for delivery in self._deliveries(numbers))

    def _count_rows(self, numbers: Iterable[int]) -> int:
        return sum(sum(self.contents[number].rows.values()) for number in numbers)

    def _ambiguity_error(self, older: int, newer: int, reason: str) -> PipelineError:
        source = self.selection.request.source
        return PipelineError(
            f"{self.contents[older].path} and {self.contents[newer].path} cover the same time, and have {reason}. "
            f"Without a key, the files do not settle which rows are new. Set {source}.event_id, or {source}.overlap: "
            "`replace` if the newer file restates the older, `merge` if equal rows are copies, or `add` if none is."
        )


def version_of(plan: Plan, digest: str) -> tuple:
    """Return the key that sorts files from the oldest version to the newest: by `{ds}`, then by `Content.age`."""
    content = plan.contents[digest]
    return content.ds or "", content.age, content.path
