"""Gather what the gateway has seen of the canary and the champion, and act on it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

from mera.core.errors import MeraError
from mera.core.values import Json
from mera.gate.bounds import Drop
from mera.lake.journal import Segment, segments
from mera.lake.manifest import Snapshot
from mera.lake.queries import SERVED, at_positions, attached, connect
from mera.release import changes
from mera.release.controller import Releases
from mera.release.edit_proof import follow_edits
from mera.release.evidence import (
    CONTROL,
    HANDOVER_REFUSED,
    REFUSED,
    Evidence,
    Ruling,
    TapeRefusals,
    Tapes,
    judge_canary,
    judge_champion,
    refusal_bets,
    trouble_in,
)
from mera.release.history import AUTOMATIC
from mera.release.live import ConflictError, Live, LiveRecord, Released
from mera.release.shadow_evidence import Proof, charge_tapes
from mera.release.shadow_proof import PROVEN, as_it_stands, proof_underway, start_of
from mera.runtime.attempts import FAILED, TIMED_OUT
from mera.workload.folder import Workload

Ruled = tuple[Released, Evidence, Ruling]
_MOST_TAPES = 100_000
_TAIL = 0.025
_OVERDUE_SECONDS = 20
"""A gateway moves its journal into the lake well within this, unless something holds the lake."""
_TABLES = """
CREATE TABLE audited AS
SELECT coalesce(l.tape_id, a.slice_id) AS tape_id, a.* FROM _audits a LEFT JOIN {links} l ON l.id = a.slice_id
WHERE a.version = $version AND a.timestamp >= $since
"""
_BY_TIER = """
SELECT tier, count(wrong), count(*) FILTER (wrong) FROM audited WHERE tier IS NOT NULL GROUP BY tier ORDER BY tier
"""
_CALLS = """
CREATE TABLE recent AS
SELECT id, tape_id, trace, span, response_id, c.position, timestamp, version, route, reason, student_seconds
FROM _calls c JOIN _links USING (id) WHERE timestamp >= $since AND route IS DISTINCT FROM 'solo'
"""
_TRIED = """
CREATE TABLE tried AS
SELECT tape_id, timestamp, route, reason, student_seconds FROM recent WHERE version = ? AND route <> 'holdout'
UNION ALL SELECT tape_id, timestamp, 'shadow', reason, student_seconds FROM audited WHERE in_shadow
"""
_SCORES = f"""
CREATE TABLE scores AS SELECT tape_id, score FROM ({attached("recent", "recent", "since")})
WHERE score IS NOT NULL AND tape_id IN (SELECT tape_id FROM recent);
CREATE TABLE older AS SELECT id, tape_id, added FROM _links SEMI JOIN scores USING (tape_id) ANTI JOIN recent USING (id)
"""
# A tape's side was drawn at random. Each of ours is set against the tape just before it, from the same hour.
_FEEDBACK = """
WITH begun AS (SELECT tape_id FROM _calls JOIN older USING (id) WHERE route IS NOT NULL AND {older}), tapes AS (
    SELECT tape_id, min(timestamp) AS started,
           bool_or(version IS NOT DISTINCT FROM $version AND route <> 'holdout') AS ours
    FROM recent SEMI JOIN scores USING (tape_id) ANTI JOIN begun USING (tape_id)
    WHERE route IS NOT NULL GROUP BY tape_id
), rated AS (
    SELECT ours, bool_or(score < $bad)::INT AS bad, row_number() OVER (ORDER BY min(started), tape_id) AS n
    FROM tapes JOIN scores USING (tape_id) GROUP BY tape_id, ours
)
SELECT a.bad - b.bad, 1 FROM rated a JOIN rated b ON b.n = a.n - 1 WHERE a.ours AND NOT b.ours ORDER BY a.n
"""
# A refused call is in no tape. Its row names an earlier call of its tape, or itself. Calls that are the teacher's in
# every tape are left out, since they don't show which side their tape was drawn to.
_REFUSALS = f"""
WITH events AS (
    SELECT tape_id, timestamp, version, route = 'holdout' AS held_out, NULL AS reason
    FROM _calls JOIN _links USING (id) WHERE timestamp >= $since AND route <> 'solo' AND key_chance < 1
    UNION ALL
    SELECT coalesce(l.tape_id, q.tape_id, a.slice_id), a.timestamp, a.version, a.version = {CONTROL}, a.reason
    FROM _audits a LEFT JOIN _links l ON l.id = a.slice_id LEFT JOIN _quarantine q ON q."call" = a.slice_id
    WHERE a.timestamp >= $since AND a.reason IN ($handover, $other)
), tapes AS (
    SELECT min(timestamp) AS started, bool_or(held_out) OR count(version) = 0 AS control,
           count(*) FILTER (version = $version) > 0 AS drawn, count(reason) > 0 AS has_any,
           count(*) FILTER (version = $version AND reason = $handover) > 0 AS has_handover
    FROM events GROUP BY tape_id HAVING control OR drawn ORDER BY started DESC LIMIT {_MOST_TAPES}
)
SELECT NOT control, has_any, has_handover FROM tapes ORDER BY started
"""
_DIFFERENCES = f"""
SELECT tape_id, wrong::INT - teacher_disagrees::INT FROM audited WHERE wrong IS NOT NULL
ORDER BY timestamp DESC LIMIT {_MOST_TAPES}
"""
_FRESH_SECONDS = 15
_Gathering = Callable[[object, Callable[[], Evidence]], Evidence]
_gathering: ContextVar[_Gathering | None] = ContextVar("gathering", default=None)


class LatestEvidence:
    """What a gateway's judge has just gathered, so that its check of health need not gather the same again."""

    def __init__(self) -> None:
        self._noted: list[tuple[object, float, Evidence]] = []

    def noting(self) -> AbstractContextManager[None]:
        """Within it, evidence is always gathered afresh."""
        return self._through(self._note)

    def reusing(self) -> AbstractContextManager[None]:
        """Within it, evidence may be some seconds old, so nothing may act on it."""
        return self._through(self._reuse)

    @contextmanager
    def _through(self, gathering: _Gathering) -> Iterator[None]:
        token = _gathering.set(gathering)
        try:
            yield
        finally:
            _gathering.reset(token)

    def _note(self, subject: object, gather: Callable[[], Evidence]) -> Evidence:
        evidence, now = gather(), time.monotonic()
        others = [noted for noted in self._noted if noted[0] != subject and now - noted[1] < _FRESH_SECONDS]
        self._noted = [*others, (subject, now, evidence)]
        return evidence

    def _reuse(self, subject: object, gather: Callable[[], Evidence]) -> Evidence:
        since = time.monotonic() - _FRESH_SECONDS
        return (
            next((found for about, when, found in self._noted if about == subject and when > since), None) or gather()
        )


def watch(workload: Workload) -> str:
    """One look, from a schedule or a command."""
    releases = Releases(workload)
    releases.catch_up()
    text = act_on(workload, workload.snapshot("never"))
    try:
        edits = follow_edits(workload)
    except MeraError as error:
        edits = [f"Edited prompts can't be followed: {error}"]
    return " ".join([text, *edits, *releases.catch_up()])


def act_on(workload: Workload, snapshot: Snapshot) -> str:
    """Any number of processes may do this at once. A change lands only on the record that it was decided on."""
    live, said = LiveRecord(workload.store).read(), []
    ruled = champions_ruling(workload, snapshot, live), canarys_ruling(workload, snapshot, live, charges=True)
    for released, evidence, ruling in (*filter(None, ruled), *_stand_ins_fall(workload, snapshot, live)):
        change, summary = None, evidence.summary()
        if ruling.action == "rollback":
            change = changes.rollback(live, version=released.version)
        elif ruling.action == "step" and live.canary:
            change = changes.canary_step(live.canary, ruling.share)
        elif ruling.action == "promote":
            change = changes.promotion(live, released)
        elif ruling.action == "admit" and live.canary:
            change, summary[PROVEN] = changes.admission(live.canary, ruling.share), released.report_id
        if change:
            with suppress(ConflictError):
                LiveRecord(workload.store).swap(live, change, AUTOMATIC, ruling.reason, summary)
                return f"{change.text} {ruling.reason}"
        said.append(f"Version {released.version} holds. {ruling.reason}")
    return " ".join(said) or "Nothing is live."


def champions_ruling(workload: Workload, snapshot: Snapshot, live: Live) -> Ruled | None:
    if not live.champion:
        return None
    evidence = _gather(workload, snapshot, live.champion, live.champion_since, None)
    return live.champion, evidence, judge_champion(evidence)


def _stand_ins_fall(workload: Workload, snapshot: Snapshot, live: Live) -> list[Ruled]:
    """The previous champion answers in a gateway that can't load the present one, and is held to the same test."""
    if not (live.champion and live.previous and live.champion_since):
        return []
    with connect(snapshot) as db:
        scope = [live.previous.version, live.champion_since.replace(tzinfo=None)]
        if not db.execute("FROM _audits WHERE version = ? AND timestamp >= ? LIMIT 1", scope).fetchall():
            return []
    evidence = _gather(workload, snapshot, live.previous, live.champion_since, None)
    ruling = judge_champion(evidence)
    return [(live.previous, evidence, ruling)] if ruling.action == "rollback" else []


def canarys_ruling(workload: Workload, snapshot: Snapshot, live: Live, *, charges: bool = False) -> Ruled | None:
    """Whoever may act on a proof `charges` its tapes."""
    if not (canary := live.canary):
        return None
    settings = workload.settings.release
    evidence = _gather(
        workload, snapshot, canary.released, canary.started, canary.stepped, not live.champion and canary.share < 1
    )
    ruling = judge_canary(evidence, canary.share, settings)
    if terms := proof_underway(workload.store, live):
        with connect(snapshot, memory_mb=400) as db:
            proof = Proof.gather(db, terms, canary.released, canary.started)
        if charges:
            charge_tapes(workload, live, proof)
        # The proof judges its answers, over all calls. Failing or being slow ends it as it would any canary.
        trouble = trouble_in(replace(evidence, audits=()))
        ruling = Ruling("rollback", trouble) if trouble else proof.ruling(settings.steps[0])
        evidence = replace(evidence, figures=evidence.figures | {"proof": proof.figures()})
    elif ruling.action == "step" and not canary.share and _may_lack_proof(workload, live, canary.released):
        ruling = Ruling("hold", "The history has lost the terms of its proof. Run `mera cycle` for a new version.")
    if ruling.action in ("admit", "step", "promote") and evidence.figures.get("audits_waiting"):
        ruling = Ruling("hold", "Its latest calls are waiting in the journal.")
    if ruling.action == "promote" and settings.mode == "manual":
        ruling = Ruling(
            "hold", f"{ruling.reason} It waits for `mera promote {canary.released.version}`.", is_proven=True
        )
    return canary.released, evidence, ruling


def _may_lack_proof(workload: Workload, live: Live, canary: Released) -> bool:
    return not start_of(workload.store, live) and as_it_stands(workload, canary.report_id).verdict != "admitted"


def _gather(
    workload: Workload,
    snapshot: Snapshot,
    released: Released,
    since: datetime | None,
    stepped: datetime | None,
    teacher_has_the_rest: bool = False,
) -> Evidence:
    """`stepped` is given for a canary. A champion is judged by its audits and the teacher's refusals alone."""
    subject = released, since, stepped, teacher_has_the_rest
    gather = partial(_from_the_lake, workload, snapshot, *subject)
    return gathering(subject, gather) if (gathering := _gathering.get()) else gather()


def _from_the_lake(
    workload: Workload,
    snapshot: Snapshot,
    released: Released,
    since: datetime | None,
    stepped: datetime | None,
    teacher_has_the_rest: bool,
) -> Evidence:
    report, settings = workload.report(released.report_id), workload.settings.release
    start = since.replace(tzinfo=None) if since else datetime.min  # noqa: DTZ901
    scope = {"version": released.version, "since": start}
    with connect(snapshot, memory_mb=400) as db:
        if stepped:
            db.execute(_CALLS, {"since": start})
        db.execute(_TABLES.format(links="recent" if stepped else "_links"), scope)
        waiting = _waiting_audits(workload, db, released.version, since.timestamp() if since else 0)
        ((handovers,),) = db.execute("SELECT count(*) FROM audited WHERE reason = ?", [HANDOVER_REFUSED]).fetchall()
        draws_controls = teacher_has_the_rest or workload.settings.gateway.holdout > 0
        sums = "count(*) FILTER (wrong), count(*) FILTER (teacher_disagrees), coalesce(sum(cost), 0)"
        ((last,),) = db.sql("SELECT max(timestamp) FROM audited WHERE wrong IS NOT NULL").fetchall()
        ((wrong, disagrees, cost),) = db.sql(f"SELECT {sums} FROM audited").fetchall()
        shares = f"SELECT avg(({SERVED})::INT) FROM _calls WHERE version = $version"
        ((share,),) = db.execute(f"{shares} AND timestamp >= $since AND route <> 'holdout'", scope).fetchall()
        more: dict[str, Any] = {}
        if stepped:
            db.execute("CREATE TABLE since AS FROM _feedback WHERE ingested_at >= ?", [start])
            db.execute(_TRIED, [released.version]).execute(_SCORES)
            older = at_positions([added for (added,) in db.sql("SELECT added FROM older").fetchall()])
            recent = "SELECT count(DISTINCT tape_id) FROM audited WHERE wrong IS NOT NULL AND timestamp >= ?"
            more = {
                "errors": _by_tape(
                    db, "tried", "split_part(reason, ':', 1) IN (?, ?)", "student_seconds", FAILED, TIMED_OUT
                ),
                "slow": _by_tape(db, "tried", "student_seconds > ?", "student_seconds", settings.slow_seconds),
                "fallbacks": _by_tape(db, "tried", "route = 'fallback'", "nullif(route, 'shadow')"),
                "feedback": db.execute(
                    _FEEDBACK.format(older=older), {"version": released.version, "bad": settings.bad_score}
                ).fetchall(),
                "step_audits": db.execute(recent, [stepped.replace(tzinfo=None)]).fetchall()[0][0],
                "step_minutes": (datetime.now(UTC) - stepped).total_seconds() / 60,
            }
        by_tier = {tier: {"audits": n, "wrong": bad} for tier, n, bad in db.sql(_BY_TIER).fetchall()}
        drop = Drop.of(db.sql(_DIFFERENCES).fetchall())
        limits = {"loss_low": max(-1, drop.lower(_TAIL)), "loss_high": min(1, drop.upper(_TAIL))}
        counts = {"handovers_refused": handovers} | ({"audits_waiting": len(waiting)} if waiting else {})
        return Evidence(
            margin=report.gate.settings.max_quality_drop,
            # If it takes more of the live calls than it did in replay, each answer may be wrong less often.
            student_share=max(report.served_share, share or 0),
            fallback_rate=report.fallback_rate,
            excused=report.gate.decision.chosen.excused if report.gate.decision.chosen else 0,
            audits=[*_by_tape(db, "audited", "wrong::INT - teacher_disagrees::INT", "wrong"), *waiting],
            refusals=_refusals(db, scope, draws_controls) if handovers else (),
            last_audit=last,
            figures={"wrong": wrong, "teacher_disagreed": disagrees, "audit_cost": cost, "tiers": by_tier}
            | limits
            | counts,
            **more,
        )


def _refusals(db: Any, scope: Json, draws_controls: bool) -> Tapes:
    rows = db.execute(_REFUSALS, scope | {"handover": HANDOVER_REFUSED, "other": REFUSED}).fetchall()
    return refusal_bets([TapeRefusals(*row) for row in rows], draws_controls=draws_controls)


def _waiting_audits(workload: Workload, db: Any, version: int, since: float) -> list[tuple[float, int]]:
    """Those that are overdue in the journal, so that a long ingest holds up no rollback. Each counts as a tape."""
    due = time.time() - _OVERDUE_SECONDS
    audits: dict[str, Json] = {}
    for segment in segments(workload.journal):
        with suppress(FileNotFoundError):  # It has just been moved into the lake.
            if segment.path.stat().st_mtime < due:
                audits |= {a["id"]: a for a in _audits_in(segment) if a["version"] == version and a["time"] >= since}
    if audits:
        stored = db.execute("SELECT id FROM audited WHERE id IN (SELECT unnest(?::VARCHAR[]))", [list(audits)])
        for (id,) in stored.fetchall():
            del audits[id]
    return [(audit["wrong"] - audit["teacher_disagrees"], 1) for audit in audits.values()]


@lru_cache(maxsize=2**16)
def _audits_in(segment: Segment) -> list[Json]:
    graded = (record for record in segment.records() if record["kind"] == "audit" and "wrong" in record["request"])
    return [record["request"] | {"id": record["id"], "time": record["time"]} for record in graded]


def _by_tape(db: Any, table: str, value: str, present: str, *parameters: object) -> list[tuple[float, int]]:
    query = f"""SELECT sum(({value})::INT)::DOUBLE, count(*) FROM {table} WHERE {present} IS NOT NULL
                GROUP BY tape_id ORDER BY min(timestamp) DESC, tape_id LIMIT {_MOST_TAPES}"""
    tapes: list[tuple[float, int]] = db.execute(query, list(parameters)).fetchall()
    return tapes[::-1]
