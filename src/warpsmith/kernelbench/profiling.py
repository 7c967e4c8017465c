"""`profile` on a solution, in the solution's own process, put into words for a prompt."""

from collections.abc import Callable, Sequence
from typing import Any

from warpsmith.analysis import live
from warpsmith.report.terminal import duration, short

_MOST_OPERATIONS = 5


def observe(model: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Any]:
    """The fields of a `transcript.Profile`."""
    report = live.profile(model, tuple(inputs))
    # A remedy that names a feature of warpsmith is of no use to a stand-alone solution.
    findings = [
        " ".join([it.summary, it.evidence, *[it.remedy] * (it.feature is None)])
        for it in report.findings
        if it.cause != "cores"  # which is about the machine
    ]
    if longest := sorted(report.operations, key=lambda it: -it.time_us)[:_MOST_OPERATIONS]:
        rows = (f"{short(it.name)} ({duration(it.time_us)}, {it.bound})" for it in longest)
        findings.append(f"The longest operations, each with what bounds it: {'; '.join(rows)}.")
    return {"findings": findings, "step_ms": report.step_us and report.step_us / 1e3}
