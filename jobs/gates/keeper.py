"""Checking one step's staged output, and recording the results."""

from dataclasses import dataclass, field

from gme_pipeline.jobs.errors import GateFailed
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.staged import Executors, Staged
from gme_pipeline.jobs.gates.usual import share_limits
from gme_pipeline.jobs.warehouse.manifests import Findings, GateResult, Manifest
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Table


@dataclass
class Gatekeeper:
    """The gate of one step. It records every check in the findings, and raises `GateFailed` if one fails."""

    staging: Staging
    findings: Findings
    earlier: list[Manifest]  # this step's manifests of the nights before
    last_run: list[GateResult]  # of the step's previous run for this night; what an operator accepted stays accepted
    accept_unusual: bool = False  # `--accept-unusual`
    executors: Executors = field(default=lambda _: None, kw_only=True)  # by default, no table is checked in Spark

    def staged(self, table: Table, files: list[str]) -> Staged:
        return Staged(self.staging, table, files, self.executors)

    def audit(self, table: Table, files: list[str]) -> str:
        """Check the files against the table's declaration, and return a digest of their rows."""
        # Great Expectations takes seconds to load, so it is imported only once it is needed.
        from gme_pipeline.jobs.gates.audit import audit_limits, audit_rows, profile_of

        staged = self.staged(table, files)
        profile = profile_of(staged)
        self.findings.rows[table.name] = profile.rows
        self._record_results(audit_limits(table, profile.limits) + audit_rows(staged))
        return profile.digest

    def require(self, table: Table, *limits: Limit, advice: str = "") -> None:
        """Fail unless every limit holds, or has a `usual` value and is accepted by an operator.

        `advice` is added to the message of a failure that an operator could accept.
        """
        if not limits:
            return
        hint = ""
        from gme_pipeline.jobs.gates.audit import audit_limits

        results = audit_limits(table, list(limits))
        accepted = {_subject(result) for result in self.last_run if result.outcome == "accepted"}
        for limit, result in zip(limits, results, strict=True):
            if result.outcome == "failed" and limit.may_be_accepted:
                if self.accept_unusual or _subject(result) in accepted:
                    result.outcome = "accepted"
                    self.findings.warn(f"An operator accepted the unusual {limit.name}: {result.seen}.")
                else:
                    hint = f" If the data is right, rerun with --accept-unusual.{advice}"
        self._record_results(results, hint)

    def require_usual_share(self, table: Table, name: str, cases: int, total: int, jump: float) -> None:
        """Record the share `cases / total`, and fail if it is more than `jump` above its usual value."""
        self.require(table, *share_limits(self.findings, self.earlier, name, cases, total, jump))

    def _record_results(self, results: list[GateResult], hint: str = "") -> None:
        """Record the results, and raise `GateFailed` if any failed."""
        self.findings.gates += results
        if failed := [result for result in results if result.outcome == "failed"]:
            seen = "; ".join(f"{result.expectation} saw {result.seen}" for result in failed)
            raise GateFailed(f"The gate of {failed[0].table} failed: {seen}. Nothing was changed.{hint}")


def _subject(result: GateResult) -> tuple[str, str, str]:
    """Return the table, the figure's name and its value, which identify what an operator accepted.

    The allowed range and the usual value are left out: they move as earlier days are corrected, which is no reason to
    ask again.
    """
    without_range = result.expectation.rpartition(": ")[0]  # `audit_limits` writes `...(NAME: at most 5)`
    without_usual = result.seen.partition(",")[0]  # `Limit.finding` writes `7, usually 3`
    return result.table, without_range, without_usual
