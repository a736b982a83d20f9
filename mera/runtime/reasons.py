"""Why a call reached the teacher, in words that name the fix."""

from mera.providers.support import HISTORY_NOT_HELD
from mera.runtime.attempts import (
    ANOTHER_MODEL,
    CHECK_FAILED,
    DISABLED,
    FAILED,
    NOT_CONFIDENT,
    NOVEL,
    OTHER_TOOLS,
    ROUTED_AWAY,
    TIMED_OUT,
    UNKNOWN,
)
from mera.tiers.protocol import UNASKED

NO_CHAMPION, HOLDOUT, OVERLOADED = "no champion", "holdout", "student overloaded"
ROLLED_BACK, ABANDONED, NOT_STORED = "rolled back", "client left", "response can't be stored"
UNREADABLE = "uses a form that can't be read"
_PARAMETER, _UNSUPPORTED = "uses the parameter", "unsupported"
_MORE_CALLS = "Run `mera cycle` again when more such calls are recorded."
_A_FULL_CYCLE = "Run `mera cycle` without --quick, or set hosted.models, for a student that can write it."
_A_GRADE = "Nothing can grade prose. Add a judge or a grade under [verify], and run `mera cycle`."
_HOSTED_AGAIN = "Check hosted.models and hosted.max_dollars, and run `mera cycle`."
_FIXES = {
    NO_CHAMPION: "None has been promoted, or it was rolled back. `mera history` says which. Promote an admitted one.",
    HOLDOUT: "Nothing is wrong: gateway.holdout keeps some conversations with the teacher, to judge the next version.",
    ROLLED_BACK: "Its version was taken out of service during the call. `mera history` says why.",
    ABANDONED: "The client gave up first. Raise its timeout, or lower gateway.student_timeout_seconds.",
    OVERLOADED: "Raise gateway.max_student_in_flight, or add workers.",
    UNKNOWN: "The prompt or its tools are new or edited. `mera status` follows an edit; `mera cycle` learns the rest.",
    ANOTHER_MODEL: "Run `mera cycle` once calls to this model are recorded, and check gateway.student_models.",
    NOVEL: f"Training had too few calls like it. {_MORE_CALLS}",
    OTHER_TOOLS: f"The gate saw too few lists of tools like this one. {_MORE_CALLS}",
    NOT_CONFIDENT: "The student was less sure than the margin allows. More calls, or `mera labels`, let it take more.",
    ROUTED_AWAY: "The router expects a student to miss this kind of call. More calls or labels let it take more.",
    CHECK_FAILED: "The student's answer broke a check. If the check is too strict, change it and run `mera cycle`.",
    DISABLED: "`mera skills enable` turns it on again.",
    FAILED: "The gateway's log has the cause.",
    TIMED_OUT: "Raise gateway.student_timeout_seconds, or give the gateway more cores.",
    UNASKED: _HOSTED_AGAIN,
    "free text": _A_GRADE,
    "the teacher would write its own answer": _A_GRADE,
    "no experience": f"No mined rule covers it. {_MORE_CALLS}",
    "answer of another shape": _A_FULL_CYCLE,
    "input of another shape": _A_FULL_CYCLE,
    "input too long": "It is more than the encoder reads. Set hosted.models for a student with a longer context.",
    "prompt too long": "Raise student.max_prompt_tokens, and run `mera cycle`.",
    "answer too long": "Raise the request's limit on tokens, or student.max_answer_tokens.",
    "answer unreadable": "The decoder needs more training. Raise train.max_minutes, and run `mera cycle`.",
    "no hosted model pays for this prompt": "Name another model in hosted.models, and run `mera cycle`.",
    "hosted model changed": "The provider has replaced the model that was judged. Run `mera cycle`.",
    "hosted answer cut off": "Raise hosted.max_answer_tokens, and run `mera cycle`.",
    "hosted tier is not set up as it was judged": _HOSTED_AGAIN,
    "no log-probabilities came": "The provider has stopped giving them. Run `mera cycle`.",
    _PARAMETER: "No student can honour it. Leave it out of the calls that don't need it.",
    "uses images or audio": "Students read only text. Send media in calls of their own.",
    "uses the provider's own tools": "Only the provider can run them. Offer them only in the calls that need them.",
    f"uses {HISTORY_NOT_HELD}": "Send a conversation through the gateway from its start, or send its whole history.",
    "uses a prefilled answer": "No student can continue an answer. Ask for the form in the prompt or with a schema.",
    "uses a tool result marked is_error": "Nothing is wrong: the teacher handles the turn after a tool's failure.",
    "answer runs past a stop sequence": "Leave `stop` out, or choose sequences that a whole answer doesn't hold.",
    "arguments can't be sent as an object": "Ask for numbers of over 18 digits as strings.",
    NOT_STORED: "The gateway's disk may be full, and its log has the cause.",
    UNREADABLE: "`mera sql 'FROM quarantine'` has the field that could not be read.",
    _UNSUPPORTED: "No student can honour this. Leave it out of the calls that don't need it.",
}
_OTHERWISE = "The tier passed it on. `mera report` shows how often, and `mera cycle` fits the tier again."


def kind_of(reason: str) -> str:
    """One of a bounded set, and so fit for a metric's label. The rest of a reason may quote the request."""
    kind = reason.partition(":")[0]
    if kind.startswith(_PARAMETER):
        return _PARAMETER
    return _UNSUPPORTED if kind.startswith("uses ") and kind not in _FIXES else kind


def fix_for(reason: str) -> str:
    return _FIXES.get(kind_of(reason), _OTHERWISE)


def named(reason: str) -> str:
    """For a table that a person reads: its kind, with the name of any parameter."""
    return reason.partition(":")[0][:80]
