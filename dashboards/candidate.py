"""One version's evidence. The same page is served, written as a file, and kept in MLflow."""

import re
from contextlib import suppress
from typing import Any

from markupsafe import Markup

from mera.core.errors import BrokenStateError, MeraError
from mera.dashboards.rendering import STATIC, render, stylesheet
from mera.release.registry import Registry, Version
from mera.release.shadow_proof import as_it_stands
from mera.release.versions import fetch_state
from mera.release.ways_forward import edited_from
from mera.report.mistakes import Mistake
from mera.report.schema import Report
from mera.runtime.state import open_state
from mera.signatures.names import prompt_names
from mera.workload.folder import Workload
from mera.workload.settings import without_login


def report_page(workload: Workload, registry: Registry, version: Version, *, quotes_calls: bool) -> str:
    """As one file, which needs no server and loads nothing."""
    values = candidate_values(workload, registry, version, quotes_calls=quotes_calls)
    return render("candidate", workload, style=_style(), prices=values["report"].prices, **values)


def run_pages(workload: Workload, registry: Registry, version: Version) -> dict[str, str]:
    """For MLflow, by file name: the page and its charts. `mera forget` can't reach them, so they quote no call."""
    pages = {"report.html": report_page(workload, registry, version, quotes_calls=False)}
    report = as_it_stands(workload, version.report_id)
    for chart, title, has_figures in (
        ("savings", "Saving against margin", bool(report.gate.decision.curve)),
        ("comparison", "Quality against cost", bool(report.analysis)),
    ):
        if has_figures:
            page = render("chart_file", workload, style=_style(), chart=chart, title=title, report=report)
            pages[f"charts/{title.lower().replace(' ', '-')}.html"] = page
    return pages


def _style() -> Markup:
    return stylesheet() + Markup((STATIC / "versions.css").read_text(encoding="utf-8"))


def candidate_values(workload: Workload, registry: Registry, version: Version, *, quotes_calls: bool) -> dict[str, Any]:
    report = stored_report(workload, registry, version)
    return {
        "version": version,
        "report": report,
        **_prompts(workload, version),
        "mistakes": _mistakes(workload, registry, report) if quotes_calls else None,
        "edited_from": edited_from(report),
        "links": _links(workload, registry, version),
        "even": report.analysis.break_even if report.analysis else None,
    }


def stored_report(workload: Workload, registry: Registry, version: Version) -> Report:
    fetch_state(workload, registry, version)
    return as_it_stands(workload, version.report_id)


def _mistakes(workload: Workload, registry: Registry, report: Report) -> tuple[Mistake, ...]:
    """A version made by an edit's proof has the figures of an earlier one, and so its mistakes."""
    with suppress(MeraError):
        while origin := edited_from(report):
            report = workload.report(registry.version(str(origin)).report_id)
    return workload.mistakes.of(report.content_hash)


def _prompts(workload: Workload, version: Version) -> dict[str, Any]:
    """Their names by signature, and those that are edits. The evidence of a damaged state can still be read."""
    skills = []
    with suppress(BrokenStateError):
        skills = list(open_state(workload.state_folder(version.content_hash)).skillbook.skills.values())
    return {
        "prompts": prompt_names(one for skill in skills for one in (skill.signature, *skill.edits)),
        "edits": [edit.id for skill in skills for edit in skill.edits],
    }


def _links(workload: Workload, registry: Registry, version: Version) -> dict[str, tuple[str, str]]:
    """Each run's id and address. An embedded service has no pages, so those are where its own command puts them."""
    ui, services = workload.settings.ui, workload.settings.services
    mlflow = _web(ui.mlflow_url or services.mlflow_uri) or "http://127.0.0.1:5000"
    prefect = _web(ui.prefect_url or services.prefect_api_url).removesuffix("/api") or "http://127.0.0.1:4200"
    links = {
        "MLflow": (version.run_id, f"{mlflow}/#/experiments/{registry.experiment_of(version)}/runs/{version.run_id}"),
        "Prefect": (version.prefect_run, f"{prefect}/runs/flow-run/{version.prefect_run}"),
    }
    return {name: link for name, link in links.items() if link[0]}


def _web(address: str | None) -> str:
    return without_login(address).rstrip("/") if address and re.match("https?://", address) else ""
