"""What `compare` calls: take over stored timings if they still hold, and leave what a later run needs to do so."""

from dataclasses import replace
from typing import Any

from opstudy import store
from opstudy.errors import UsageError
from opstudy.job import Job
from opstudy.records import Checked, Measurement, Row
from opstudy.request import Request
from opstudy.reuse import offers
from opstudy.reuse.evidence import PROVENANCE_KEYS, Evidence
from opstudy.reuse.observer import Observer
from opstudy.reuse.offers import Offer
from opstudy.spec import JUDGED
from opstudy.stages import rows

_RowsByVariant = dict[tuple[str, str], Row]  # rows of the table `outcomes`, by case and variant

_asked_for: list[dict[str, str]] = []  # the digests of this process's experiments so far


def begin(request: Request, job: Job) -> "Attempt":
    """Return the attempt to reuse an experiment. Outside a report or a stored study, it does and costs nothing."""
    if offers.is_reuse_on():
        return _RealAttempt(request, job)
    return Attempt()


class Attempt:
    """The steps of reuse, in the order in which `compare` takes them."""

    observer: type[Observer] | None = None  # for the checking processes

    def stored_measurement(self, checked: Checked) -> Measurement | None:
        """Return stored timings that hold for the experiment as it has just been checked, or None."""
        return None

    def described(self, measurement: Measurement) -> Measurement:
        """Add the provenance by which a later run recognises the experiment, and why it was measured again."""
        return measurement

    def keep(self, tables: store.Tables) -> None:
        """Store the finished experiment until its study is, so that an interrupted run can be resumed."""


class _RealAttempt(Attempt):
    observer = Observer

    def __init__(self, request: Request, job: Job) -> None:
        self._request, self._job = request, job
        self._evidence: Evidence | None = None  # there is none until it has been checked
        self._provenance: dict[str, Any] = {}

    def stored_measurement(self, checked: Checked) -> Measurement | None:
        self._evidence = evidence = Evidence(self._request, self._job, checked)
        is_repeated = evidence.digests in _asked_for
        _asked_for.append(evidence.digests)
        stored = offers.on_offer()
        may_time = offers.objections_file() is None
        if not self._request.cases:  # edge cases are never timed
            return None
        if may_time and not stored:
            return None
        if may_time and is_repeated:  # whoever repeats an experiment wants a second opinion
            self._measure_again("it repeats another experiment")
            return None
        todays_rows = {(row["case"], row["variant"]): row for row in rows.without_times(checked).outcomes}
        reasons = []
        for offer in self._candidates(stored, evidence):
            reason = evidence.difference_from(offer.facts) or _changed_status(offer, todays_rows)
            if not reason:
                return _take_over(offer, todays_rows)
            reasons.append(reason)
        self._measure_again(reasons[0] if reasons else "no result of it was stored")
        return None

    def described(self, measurement: Measurement) -> Measurement:
        if self._evidence:
            self._provenance |= self._evidence.provenance()
        return replace(measurement, provenance=measurement.provenance | self._provenance)

    def keep(self, tables: store.Tables) -> None:
        folder, digest = offers.folder_to_keep_in(), self._provenance.get("digest")
        if folder and digest:
            renamed = {name: table.assign(study=digest) for name, table in tables.items()}
            store.write_study(folder, digest, renamed, replace=True)

    def _candidates(self, stored: list[Offer], evidence: Evidence) -> list[Offer]:
        """Return the offers that may be this experiment, the likeliest first. It may have been renamed, or edited."""
        namesakes = [offer for offer in stored if offer.has_name(self._request.experiment)]
        others = [offer for offer in stored if not offer.has_name(self._request.experiment)]
        same_definition = [offer for offer in namesakes + others if offer.facts.get("digests") == evidence.digests]
        return same_definition or namesakes

    def _measure_again(self, reason: str) -> None:
        """Record the reason. Where timing is forbidden, tell the command, and raise UsageError."""
        self._provenance["measured_again"] = reason
        if objections := offers.objections_file():
            objection = f"{self._request.experiment} would be measured again, because {reason}"
            objections.write_text(objection, "utf-8", "backslashreplace")  # the notebook may catch the error
            raise UsageError(objection)


def _changed_status(offer: Offer, todays_rows: _RowsByVariant) -> str:
    """Say which variant ended with another status than its check gives, as after a crash while it was timed."""
    for row in offer.rows("outcomes"):
        if row["status"] != todays_rows[row["case"], row["variant"]]["status"]:
            return f"last time {row['variant']} got the status {row['status']} while it was timed"
    return ""


def _take_over(offer: Offer, todays_rows: _RowsByVariant) -> Measurement:
    outcomes = offer.rows("outcomes")
    for row in outcomes:
        today = todays_rows[row["case"], row["variant"]]
        if row["status"] not in JUDGED:
            # Its lines may have moved, and a private message was not stored, though the terminal must get it.
            row |= {column: today[column] for column in ("message", "traceback", "error_type") if column in today}
    provenance = {key: value for key, value in offer.facts.items() if key not in PROVENANCE_KEYS}
    if offer.run:
        provenance.pop("measured_again", None)
        provenance.setdefault("reused_from", offer.run)  # it may already name the run that measured it
    return Measurement(outcomes, offer.rows("samples"), offer.rows("profile"), provenance)
