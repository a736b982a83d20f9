"""A workload's folder: `mera.toml`, and all that mera keeps under `.mera`."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from mera.core import progress
from mera.core.errors import BrokenStateError, InputError, MeraError, brief
from mera.core.private import keep_private
from mera.core.values import Json
from mera.gate.alpha_spending import Ledger
from mera.gate.lineage import Lineage
from mera.gate.pricing import Pricing
from mera.ingest.journal_import import absorb
from mera.ingest.pipeline import Ingested, ingest
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import Source, find_sources
from mera.lake.dataset import Dataset, commonest_teacher, load_dataset, slices_by_id
from mera.lake.manifest import Lake, Snapshot
from mera.lake.signature_index import has_unsigned, with_signatures
from mera.models.pinning import default_student
from mera.report.mistakes import Mistakes
from mera.runtime.exclusions import Exclusions
from mera.storage.store import DamagedError, Store
from mera.tiers.experiences.store import Disabled, Imported
from mera.tiers.hosted.kind import HostedKind
from mera.tiers.hosted.tier import Source as HostedSource
from mera.tiers.kinds import CascadeSettings
from mera.tiers.protocol import DECODER, HOSTED
from mera.verify.plugins import search_in
from mera.verify.verifiers import Verifiers
from mera.workload.locations import local_folder, open_store, remember_store, settings_for_last_store
from mera.workload.schedule import Timetable
from mera.workload.settings import Settings, load_settings

if TYPE_CHECKING:
    from mera.report.schema import Report
    from mera.runtime.loader import Loader
    from mera.runtime.scope import Scope
    from mera.runtime.state import State

SETTINGS_FILE = "mera.toml"
_LAKE_WAIT_SECONDS = 60
_TEMPLATE = """\
# Any setting can also be set in the environment, as MERA_SECTION__KEY. docs/reference/settings.md lists them all.

[workload]
name = "{name}"  # The registered model's name in MLflow.
format_version = 1

[privacy]  # Values are replaced before they are stored, so choose before the first ingest.
redact_secrets = true
redact_cards = true
redact_pii = false  # E-mail addresses and phone numbers.

[teacher]
# base_url = "https://api.openai.com/v1"  # Where `mera serve` sends the calls that the student doesn't take.

[hosted]  # A cheaper model at your provider, as a student. `mera inspect` names some.
# models = ["gpt-4o-mini"]
# max_dollars = 1.0  # What one cycle may spend on them. Unset, nothing is sent.

[student]
model = "{student}"  # Any Hugging Face causal model with a chat template, or a local folder.

[train]
max_minutes = {defaults.train.max_minutes}

[gate]
max_quality_drop = {defaults.gate.max_quality_drop}  # How far below always asking the teacher quality may fall.

[prices]  # Dollars per million tokens. Unset, each call costs its model's list price, and the student its seconds.
# teacher_input = 2.5
# teacher_cached_input = 1.25
# teacher_output = 10.0
"""


@dataclass(frozen=True)
class Workload:
    root: Path
    settings: Settings
    is_sound: bool = True
    """False where the settings could not be read, and are the defaults."""

    @classmethod
    def open(cls, folder: Path) -> "Workload":
        root = folder.resolve()
        if not (root / SETTINGS_FILE).is_file():
            raise InputError(f"{root} has no {SETTINGS_FILE}. Run `mera init DIR`, or name a workload with -C DIR.")
        workload = cls(root, load_settings(root / SETTINGS_FILE, os.environ))
        is_new = not workload.local.exists()
        keep_private(workload.local)
        if is_new:
            (workload.local / ".gitignore").write_text("*\n")
        remember_store(workload.local, workload.settings)
        search_in(root)
        return workload

    @classmethod
    def open_in_emergency(cls, folder: Path) -> "Workload":
        """A mistake in the settings may be the very reason for a rollback, and must not stand in its way."""
        try:
            return cls.open(folder)
        except (InputError, OSError):
            if not (workload := cls.without_settings(folder)).local.exists():
                raise
            return workload

    @classmethod
    def without_settings(cls, folder: Path) -> "Workload":
        """With the defaults, and the store that it last had."""
        return cls(root := folder.resolve(), settings_for_last_store(root), is_sound=False)

    def for_cycle(self, cycles: int | None = None, *, quick: bool = False) -> "Workload":
        """`cycles` stands in for `cycles.count`. A quick one trains no decoder, for the cascade or for a solo."""
        s = self.settings
        changes: Json = {"cycles": s.cycles.model_copy(update={"count": cycles or s.cycles.count})}
        if quick:
            if not (tiers := tuple(name for name in self.tiers if name != DECODER)):
                raise InputError("cascade.tiers has only the decoder, which --quick leaves out. Add another tier.")
            changes |= {"cascade": CascadeSettings(tiers=tiers), "chain": s.chain.model_copy(update={"enabled": False})}
        return replace(self, settings=s.model_copy(update=changes))

    @property
    def tiers(self) -> tuple[str, ...]:
        """The kinds that a cycle fits."""
        tiers = tuple(name for name in self.settings.cascade.tiers if name != HOSTED or self.settings.hosted.models)
        if not tiers:
            raise InputError(
                "cascade.tiers has only hosted, and hosted.models names none. See docs/how-to/use-a-hosted-model.md."
            )
        return tiers

    @property
    def trains_a_decoder(self) -> bool:
        return DECODER in self.settings.cascade.tiers or self.settings.chain.enabled

    @property
    def local(self) -> Path:
        """What is this machine's own."""
        return local_folder(self.root, self.settings.services.data_dir)

    @cached_property
    def store(self) -> Store:
        """What all the workload's machines share."""
        return open_store(self.local, self.settings)

    @property
    def lake(self) -> Lake:
        return Lake(self.store, self.settings.gate.share, self.settings.hosted.models)

    @property
    def former_lake(self) -> Path | None:
        """One that was left behind by a move to S3."""
        lake = Lake(Store(self.local))
        return lake.root if self.store.is_remote and lake.head_path.exists() else None

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.store)

    @property
    def journal(self) -> Path:
        return self.local / "journal"

    @property
    def log(self) -> Path:
        return self.local / "mera.log"

    @property
    def lineage(self) -> Lineage:
        return Lineage(self.store)

    @property
    def mistakes(self) -> Mistakes:
        return Mistakes(self.store)

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.store)

    @property
    def disabled(self) -> Disabled:
        return Disabled(self.store)

    def exclusions(self, disabled: Collection[str] | None = None) -> Exclusions:
        """`disabled` spares a caller that watches that list itself a read of the store."""
        ids = tuple(sorted(self.disabled.read() if disabled is None else disabled))
        return Exclusions(models=self.settings.gateway.student_models, disabled=ids, rules=self.settings.safety.rules)

    @property
    def unnamed_models(self) -> tuple[str, ...]:
        """Those that the user says are behind the recorded calls that name none."""
        named = self.settings.teacher.model
        return (named,) if named else self.settings.gateway.student_models

    @property
    def imported(self) -> Imported:
        return Imported(self.store)

    @property
    def replays(self) -> Path:
        return self.local / "replays"

    @property
    def states(self) -> Path:
        return self.store.root / "states"

    def state_folder(self, content_hash: str) -> Path:
        """On this machine. A damaged copy is fetched again; whoever opens it finds out if that cured it."""
        from mera.runtime.state import open_state

        folder = self.states / content_hash
        if self.store.is_remote:
            with suppress(DamagedError):
                try:
                    open_state(self.store.fetch(folder))
                except BrokenStateError:
                    self.store.refresh(folder)
        return folder

    def loader(self, disabled: Collection[str] | None = None) -> "Loader":
        """It holds a state to all that this workload has ruled out since the state was judged."""
        from mera.runtime.loader import Loader

        @cache  # One for the loader, or each state that it opens would get a new spending cap.
        def source() -> HostedSource:
            from mera.workload.hosted import replay_source

            return replay_source(self.settings, self.local, self.lake.head())

        return Loader(self.exclusions(disabled), {HOSTED: HostedKind(lambda _: source())}, self.missing_scopes)

    def missing_scopes(self, state: "State", content_hash: str) -> "dict[str, Scope]":
        """Release 0.1.0 stored none, so they are worked out from the state's slices."""
        from mera.runtime.scope import fit_scopes

        head, lineage = self.lake.head(), self.lineage
        gate = slices_by_id(head, lineage.judged_on(content_hash))
        learned = sorted(slices_by_id(head, dict.fromkeys(lineage.learned(content_hash), 1)), key=lambda s: s.tape_id)
        # The lineage does not tell the train split from the calibrate split, so the gate's requests set the limits.
        return fit_scopes(state.skillbook, learned, gate, gate, unnamed=self.unnamed_models)

    @cached_property
    def prices(self) -> Pricing:
        return self.priced(commonest_teacher(self.lake.head()))

    def priced(self, recorded_model: str | None, aliases: Mapping[str, str] | None = None) -> Pricing:
        teacher = self.settings.teacher
        return Pricing(self.settings.prices, recorded_model, teacher.model, teacher.base_url, aliases=aliases or {})

    def report_path(self, report_id: str) -> Path:
        return self.store.root / "reports" / f"{report_id}.json"

    def report(self, report_id: str) -> "Report":
        from mera.report.schema import Report

        return Report.load(self.store.fetch(self.report_path(report_id)))

    @property
    def mlflow_uri(self) -> str:
        return self.settings.services.mlflow_uri or f"sqlite:///{quote(str(self.local))}/mlflow.db"

    @property
    def has_registry(self) -> bool:
        """Or had, so that a lost database is named."""
        is_embedded = any((self.local / name).exists() for name in ("mlflow.db", "mirror.json", "artifacts"))
        return self.is_sound and (bool(self.settings.services.mlflow_uri) or is_embedded)

    def sources(self, paths: Sequence[str], settings: IngestSettings | None = None) -> list[Source]:
        """`mlflow://` names an experiment where the user's agent logs, which need not be where mera registers."""
        tracking_uri = os.environ.get("MLFLOW_TRACKING_URI") or self.mlflow_uri
        return find_sources(paths, tracking_uri, any_suffix=(settings or self.settings.ingest).format is not None)

    def ingest(self, paths: Sequence[str], settings: IngestSettings | None = None) -> Ingested:
        settings = settings or self.settings.ingest
        sources = self.sources(paths, settings)
        self.absorb(open_too=True)  # First, so that the agent's own log of a call is the duplicate.
        return ingest(self.lake, sources, settings, self.settings.privacy)

    def absorb(self, *, open_too: bool, arriving_too: bool = True, wait_seconds: float = -1) -> int:
        return absorb(
            self.lake,
            self.journal,
            lambda usage, model: self.prices.teacher_if_known(usage, model),
            open_too=open_too,
            arriving_too=arriving_too,
            wait_seconds=wait_seconds,
        )

    def snapshot(self, mine: Literal["always", "if needed", "never"] = "always") -> Snapshot:
        """The lake, with all that the gateway has recorded. Mining signatures takes a pass over every call.

        Whoever "never" mines is watching served calls, and leaves the traces that are still arriving.
        """
        try:
            self.absorb(open_too=True, arriving_too=mine != "never", wait_seconds=_LAKE_WAIT_SECONDS)
            head = self.lake.head()
            if head.manifest.unmined and (mine == "always" or (mine == "if needed" and has_unsigned(head))):
                with self.lake.writing(_LAKE_WAIT_SECONDS) as head:
                    self.lake.commit(head := with_signatures(head))
            return head
        except OSError as error:  # Such as a full disk, or a long ingest that holds the lake.
            if mine == "always":
                raise MeraError(f"The gateway's latest calls can't be stored: {brief(error)}. Try again.") from error
            progress.report("Reading the journal", 1, f"The gateway's latest calls are left out: {brief(error)}.")
            return self.lake.head()

    def dataset(self, snapshot: Snapshot) -> Dataset:
        s = self.settings
        return load_dataset(
            snapshot,
            {
                "train": s.train.max_slices,
                "calibrate": s.routing.max_slices,
                "gate": s.gate.max_slices,
                "report": s.gate.report_slices,
            },
            s.train.feedback,
            s.release.bad_score,
            s.gate.share,
        )

    def unpaid_verifiers(self) -> Verifiers:
        """Without the judge, since measuring it costs money."""
        return Verifiers.pin(self.settings.verify.model_copy(update={"judge_examples": None}), self.root)

    def lock(self, name: str, *, wait: bool | float = True) -> AbstractContextManager[None]:
        return self.store.lock(name, wait=wait)


def settings_text(folder: Path) -> str:
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name)[:100] or "workload"
    return _TEMPLATE.format(name=name, student=default_student(), defaults=Settings())


def create_workload(folder: Path, text: str) -> Path:
    path = folder / SETTINGS_FILE
    if path.exists():
        raise InputError(f"{path} already exists. Edit it, or choose another folder.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder for the workload.")
    # Not private: it is the user's own file, and Compose's services read it as another user.
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
