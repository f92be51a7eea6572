"""A run or a group as one HTML page."""

import dataclasses

from jobctl.api.locating import Reference, find_group, locate
from jobctl.core.errors import refuse
from jobctl.core.reconcile.observe import observe


@dataclasses.dataclass(frozen=True)
class HtmlReport:
    id: str  # of the run, sweep or pipeline
    html: str


def html_report(run: Reference | None = None, *, cluster: str | None = None) -> HtmlReport:
    """One self-contained HTML page about a run, a sweep or a pipeline."""
    from jobctl.login.report import html_page  # matplotlib takes most of a second

    group = find_group(run, cluster)
    run_states = observe(group.runs() if group else [locate(run, cluster)])
    if not run_states:
        raise refuse(f"{run} has no runs left", "`jobctl status --all` lists the runs")
    if group:
        return HtmlReport(group.id, html_page.render(run_states, group.identity))
    return HtmlReport(run_states[0].facts.run.id, html_page.render(run_states, None))
