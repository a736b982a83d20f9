"""`mera.toml`, with `MERA_SECTION__KEY` laid over it. A section is beside its code, if that is in a lower layer."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from pydantic import Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from mera.core.errors import InputError
from mera.core.stored import Record, read_toml
from mera.core.values import parse_container
from mera.episodes.settings import EpisodeSettings
from mera.gate.cycles import CycleSettings
from mera.gate.decide import GateSettings
from mera.ingest.settings import IngestSettings
from mera.models.pinning import StudentSettings
from mera.privacy.redaction import PrivacySettings
from mera.providers.prices import Prices
from mera.routing.router import RoutingSettings
from mera.sandbox.programs import ProgramLimits
from mera.skills.book import SkillSettings
from mera.skills.experiences import ExperienceSettings
from mera.teacher.settings import TeacherSettings
from mera.tiers.decoder.backends.settings import RemoteSettings
from mera.tiers.decoder.train.settings import GrpoSettings, TrainSettings, TuneSettings
from mera.tiers.encoder.kind import EncoderSettings
from mera.tiers.hosted.settings import HostedSettings
from mera.tiers.kinds import CascadeSettings
from mera.verify.safety import SafetyRule, SafetySettings
from mera.verify.verifiers import VerifySettings
from mera.workload.schedule import ScheduleSettings


class WorkloadSettings(Record, frozen=True):
    name: str = Field("workload", pattern=r"^[\w.-]{1,100}$", description="Of the registered model in MLflow.")
    format_version: Literal[1] = Field(1, description="Of this file.")


class ProgramSettings(ProgramLimits, frozen=True):
    inducer: Literal["off", "templates", "model"] = Field(
        "off", description="What writes [programs](../concepts/programs.md) in a cycle: `off`, `templates` or `model`."
    )
    min_tapes: int = Field(
        3, ge=2, description="For `templates`: the conversations that must show a sequence, a wording or a join."
    )
    min_precision: float = Field(
        0.95, gt=0.5, le=1, description="For `templates`: among the conversations that one fits."
    )
    max_dollars: float = Field(1, gt=0, description="For `model`, in one cycle. It counts toward the teacher's too.")
    max_turns: int = Field(30, ge=1, description="For `model`: its calls in one cycle.")
    replay_tapes: int = Field(
        200, ge=1, description="For each program that an edit affects: conversations played again."
    )


class ChainSettings(Record, frozen=True):
    enabled: bool = Field(False, description="Distil the team of episodes.environment into one model, in each run.")
    planners: tuple[str, ...] = Field(("planner", "plan"), description="Agents and nodes whose words are a `plan`.")
    reflectors: tuple[str, ...] = Field(("critic", "reflector", "reflect"), description="Likewise, a `reflection`.")
    checkers: tuple[str, ...] = Field(("checker", "verifier", "check"), description="Likewise, a `double_check`.")
    drop_wrong: bool = Field(True, description="Drop a trajectory unless its episode is known to have succeeded.")
    drop_redundant: bool = Field(True, description="Drop one in which an agent repeats a call and learns nothing.")
    min_hops: int = Field(5, ge=0, description="Drop one with fewer plans, tool calls, reflections and checks.")
    unreflective_share: float = Field(0.3, ge=0, le=1, description="Kept, of those with no reflection or check.")
    correction_copies: int = Field(2, ge=1, le=100, description="Of each one that corrects its own error.")
    sft_minutes: float = Field(10, gt=0, description="For SFT, which otherwise follows [train].")
    dapo_minutes: float = Field(0, ge=0, description="For DAPO, which otherwise follows [grpo]. 0 turns it off.")
    choice_count: int = Field(50, ge=1, le=10**5, description="Episodes that choose between SFT's and DAPO's adapter.")


class GatewaySettings(Record, frozen=True):
    holdout: float = Field(0.05, ge=0, le=1, description="The share of conversations that the teacher answers whole.")
    student_models: tuple[str, ...] = Field(
        (), description="Of the models that a state was judged on, it takes only these. Empty: all of them."
    )
    workers: int = Field(1, ge=1, le=64, description="Processes. Each loads its own student, unless that is remote.")
    api_keys_env: str = Field("MERA_API_KEYS", description="The variable that holds the clients' keys.")
    max_body_bytes: int = Field(32 * 2**20, ge=1, description="Unpacked. Past it, a request gets 413.")
    max_in_flight: int = Field(512, ge=1, description="For each worker. Past it, a request gets 429.")
    max_student_in_flight: int = Field(64, ge=0, description="For each worker. Past it, the teacher answers.")
    student_timeout_seconds: float = Field(20, gt=0, description="Past it, the teacher answers.")


class ReleaseSettings(Record, frozen=True):
    mode: Literal["manual", "automatic"] = Field(
        "manual",
        description="Whether an admitted version starts its canary, and a proven one becomes champion, unasked.",
    )
    steps: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        (0.05, 0.25, 0.5, 1.0),
        min_length=1,
        description="The canary's shares of the conversations outside the holdout.",
    )
    shadow_audits: int = Field(50, ge=0, description="Before the first step. 0 skips the shadow.")
    step_audits: int = Field(50, ge=1, description="New ones at each step, before the next.")
    step_minutes: float = Field(10, ge=0, description="The least time at each step.")
    canary_audit_share: float = Field(0.5, gt=0, le=1, description="Of a canary's answers, and of calls in shadow.")
    audit_share: float = Field(0.01, ge=0, le=1, description="Of the champion's answers.")
    max_audits_per_hour: float = Field(600, ge=0, description="For one gateway. Each asks the teacher twice.")
    slow_seconds: float = Field(10, gt=0, description="A canary that takes longer on over 5% of its tries fails.")
    bad_score: float = Field(0.5, description="Feedback with a score below this is bad.")
    cooldown_minutes: float = Field(10, ge=0, description="After a rollback, another must name its version.")
    webhook_url: str | None = Field(
        None, pattern=r"^https?://", description="Gets each change. Set it in the environment."
    )

    @field_validator("steps")
    @classmethod
    def _must_grow(cls, steps: tuple[float, ...]) -> tuple[float, ...]:
        if list(steps) != sorted(set(steps)):
            raise ValueError("each must be larger than the one before")
        return steps


class UiSettings(Record, frozen=True):
    gateway_url: str | None = Field(
        None, pattern=r"^https?://", description="Also check that a gateway answers at this address."
    )
    mlflow_url: str | None = Field(None, pattern=r"^https?://", description="For links. Unset: services.mlflow_uri.")
    prefect_url: str | None = Field(None, pattern=r"^https?://", description="Likewise, for services.prefect_api_url.")


class LakeSettings(Record, frozen=True):
    keep_days: float | None = Field(None, ge=1, le=36500, description="Older conversations expire. Unset: none does.")


class ServiceSettings(Record, frozen=True):
    mlflow_uri: str | None = Field(None, description="A tracking server. Unset: SQLite in the workload's folder.")
    prefect_api_url: str | None = Field(None, description="A Prefect server. Unset: mera runs its own.")
    ray_address: str | None = Field(None, description="A Ray cluster that reaches the store. Unset: a local Ray.")
    in_process: bool = Field(False, description="Run `mera cycle` with no Prefect, and train with no Ray if it can.")
    needs_gpu: bool = Field(False, description="Train and replay on a Ray worker with a GPU, or fail without one.")
    store: str | None = Field(
        None, pattern=r"^s3://[\w.-]+(/[\w.=-]+)*/?$", description="s3://BUCKET/PREFIX. Unset: the workload's folder."
    )
    data_dir: str | None = Field(None, description="For this machine's own files. Unset: .mera. Set it as a variable.")
    workers: int = Field(
        1, ge=1, le=256, description="Over 1, that many Ray workers share replays and GRPO's sampling."
    )


class Settings(Record, frozen=True):
    workload: WorkloadSettings = WorkloadSettings()
    ingest: IngestSettings = IngestSettings()
    lake: LakeSettings = LakeSettings()
    privacy: PrivacySettings = PrivacySettings()
    cascade: CascadeSettings = CascadeSettings()
    encoder: EncoderSettings = EncoderSettings()
    hosted: HostedSettings = HostedSettings()
    student: StudentSettings = StudentSettings()
    teacher: TeacherSettings = TeacherSettings()
    skills: SkillSettings = SkillSettings()
    experiences: ExperienceSettings = ExperienceSettings()
    programs: ProgramSettings = ProgramSettings()
    train: TrainSettings = TrainSettings()
    tune: TuneSettings = TuneSettings()
    grpo: GrpoSettings = GrpoSettings()
    chain: ChainSettings = ChainSettings()
    cycles: CycleSettings = CycleSettings()
    routing: RoutingSettings = RoutingSettings()
    verify: VerifySettings = VerifySettings()
    safety: SafetySettings = SafetySettings()
    gate: GateSettings = GateSettings()
    episodes: EpisodeSettings = EpisodeSettings()
    release: ReleaseSettings = ReleaseSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    gateway: GatewaySettings = GatewaySettings()
    ui: UiSettings = UiSettings()
    remote: RemoteSettings = RemoteSettings()
    prices: Prices = Prices()
    services: ServiceSettings = ServiceSettings()

    def for_logging(self) -> dict[str, str]:
        """The settings, without the services' addresses or any password in the teacher's."""
        hidden = ("services.", "ui.", "release.webhook_url")
        values = ((f"{name}.{key}", value) for name, section in self for key, value in section)
        return {name: without_login(str(value)) for name, value in values if not name.startswith(hidden)}


def without_login(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    return scheme + separator + rest.rpartition("@")[2].partition("?")[0]


def all_fields() -> Iterator[tuple[str, FieldInfo]]:
    for section, info in Settings.model_fields.items():
        for key, field in type(info.default).model_fields.items():
            yield f"{section}.{key}", field


def load_settings(path: Path, environment: Mapping[str, str]) -> Settings:
    data = read_toml(path)
    fields = dict(all_fields())
    origins: dict[str, str] = {}
    for variable, text in environment.items():
        if variable.startswith("MERA_") and "__" in variable:
            section, _, key = variable.removeprefix("MERA_").lower().partition("__")
            field = fields.get(f"{section}.{key}")
            if isinstance(table := data.setdefault(section, {}), dict):
                table[key] = _from_text(text, field)
            origins[f"{section}.{key}"] = variable
    try:
        return Settings.model_validate(data)
    except ValidationError as error:
        problems = (_explain(problem, fields, origins, path) for problem in error.errors())
        raise InputError("\n".join(problems)) from None


def _from_text(text: str, field: FieldInfo | None) -> Any:
    if field is SafetySettings.model_fields["rules"]:  # Only JSON will do, and an empty variable must not drop them.
        return text if (rules := parse_container(text)) is None else rules
    if field and get_origin(field.annotation) is dict:
        return text if (tables := parse_container(text)) is None else tables
    if field and get_origin(field.annotation) is tuple:
        listed = parse_container(text)
        return [item.strip() for item in text.split(",") if item.strip()] if listed is None else listed
    return int(text) if field and get_origin(field.annotation) is Literal and text.isdecimal() else text


_PATTERNS = {
    "^https?://": "it must be an address such as http://127.0.0.1:8000 or https://example.com/v1",
    "^s3://": "it must be an address such as s3://BUCKET/PREFIX",
    r"^[\w.-]{1,100}$": "it must be 1 to 100 letters, digits, dots, hyphens or underscores",
    r"\S": "it must not be blank",
}
"""What a setting's pattern asks for, by how the pattern starts."""


def _explain(problem: Any, fields: Mapping[str, FieldInfo], origins: Mapping[str, str], path: Path) -> str:
    name, value = ".".join(map(str, problem["loc"][:2])), problem["input"]
    if name == "safety.rules":
        return f"{origins.get(name, path)}: {_explain_rule(problem)}. See docs/how-to/write-safety-rules.md."
    if name == "prices.models" and len(problem["loc"]) > 3:
        name = 'prices.models."{}".{}'.format(*problem["loc"][2:4])
    if problem["type"] != "extra_forbidden":
        return f"{origins.get(name, path)}: {name} is {value!r}, but {_rule(problem)}. See docs/reference/settings.md."
    if isinstance(value, dict) and value and "." not in name:
        name += f".{next(iter(value))}"
    same_key = [known for known in fields if known.partition(".")[2] == name.rpartition(".")[2]]
    close = same_key if same_key and "." not in name else _closest(name, same_key, fields)
    step = (
        f"Did you mean {' or '.join(close)}?" if close else "Remove it; docs/reference/settings.md lists the settings."
    )
    return f"{origins.get(name, path)}: unknown setting {name}. {step}"


def _rule(problem: Any) -> str:
    if problem["type"] == "tuple_type":
        return "must be a list"
    pattern = problem.get("ctx", {}).get("pattern", "")
    in_words = (words for start, words in _PATTERNS.items() if pattern.startswith(start))
    return next(in_words, str(problem["msg"]).replace("Input", "it", 1))


def _explain_rule(problem: Any) -> str:
    number, *keys = problem["loc"][2:] or (None,)
    cause = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
    if number is None:
        return f"safety.rules is refused: {'it must be a list of tables' if problem['type'] == 'tuple_type' else cause}"
    place, key = f"safety rule {number + 1}", ".".join(map(str, keys))
    if problem["type"] == "missing":
        return f"{place} has no {key}"
    if problem["type"] == "extra_forbidden":
        return f"{place} has the unknown key {key}. A rule has {', '.join(SafetyRule.model_fields)}"
    if not key:
        return f"{place} is {problem['input']!r:.80}, but it must be a table"
    return f"in {place}, {key} is {problem['input']!r:.80}, but {cause}"


def _closest(name: str, same_key: list[str], fields: Mapping[str, FieldInfo]) -> list[str]:
    return difflib.get_close_matches(name, same_key or fields, n=1, cutoff=0.1 if same_key else 0.7)
