"""`warpsmith kernelbench solve`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.cli import flags, judge, output
from warpsmith.cli.kernelbench_generate import open_problems
from warpsmith.kernelbench import problems
from warpsmith.kernelbench.verdict import Rules
from warpsmith.report.record import to_data, to_json
from warpsmith.report.terminal import milliseconds, table, text

if TYPE_CHECKING:
    from warpsmith.kernelbench.solve import Solved

_JUDGE = "Keep the fastest plan that the judge accepts. By default, only on a GPU."


def solve(
    folder: Annotated[Path, typer.Argument(help="A run folder, to make or to resume.")],
    source: judge.Source = None,
    level: judge.Level = None,
    ids: judge.Ids = None,
    sample: Annotated[int, typer.Option(min=0, help="The sample id of the solutions.")] = 0,
    target: Annotated[str, typer.Option(help="The GPU to compile for, if none is here.")] = "h100",
    emitter: Annotated[str | None, typer.Option(help="Only this one, such as triton.")] = None,
    tune_seconds: Annotated[float, typer.Option(help="For one kernel. 0 tunes nothing.")] = 60.0,
    judged: Annotated[bool | None, typer.Option("--judge/--no-judge", help=_JUDGE)] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="How many to compile at once.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Discard earlier plans.")] = False,
    time_limit: judge.TimeLimit = None,
    protocol: judge.Protocol = "strict",
    device: flags.Device = None,
    precision: judge.Precision = "fp32",
    timeout: judge.Timeout = Rules.timeout,
    memory: judge.Memory = None,
    budget: judge.Budget = None,
    timed_calls: judge.Calls = Rules.timed_calls,
    torch_compile: judge.Compile = True,
    as_json: flags.Json = False,
) -> None:
    """Compile each problem into a stand-alone ModelNew, which needs only PyTorch and Triton."""
    from warpsmith.kernelbench.evaluate import deadline_in
    from warpsmith.kernelbench.judge import device_of
    from warpsmith.kernelbench.solve import Solver
    from warpsmith.kernelbench.solver import How

    with output.errors(), output.stdout_kept_clean():
        limits = timeout, memory, budget, timed_calls, torch_compile
        rules = Rules(protocol, device, precision, False, *limits)  # type: ignore[arg-type]
        gpu = device_of(rules) != "cpu"
        # Of the GPU emitters, only Triton has an interpreter that the judge can use.
        how = How(target, emitter or ("triton" if judged and not gpu else None), tune_seconds)
        deadline = deadline_in(time_limit)
        run, chosen = open_problems(folder.expanduser(), source, level, problems.parse_ids(ids))
        solver = Solver(run, rules, how, sample, jobs, output.Progress())
        judged = gpu if judged is None else judged
        listed = solver.solve(chosen, judged, again, deadline)
    if as_json:
        print(to_json({"level": run.level, "protocol": protocol, "problems": [*map(_row, listed)]}))
    else:
        _show(listed, protocol)
    good = ("correct",) if judged else ("correct", None)
    done = [solved for solved in listed if solved.chosen and solved.verdict in good]
    raise typer.Exit(int(len(done) < len(chosen)))


def _row(solved: "Solved") -> dict[str, object]:
    plans = [{k: v for k, v in to_data(plan).items() if k != "source"} for plan in solved.plans]
    chosen = solved.chosen.name if solved.chosen else None
    shown = {name: getattr(solved, name) for name in ("problem", "name", "failure", "verdict")}
    return {**shown, "chosen": chosen, "plans": plans}


def _show(listed: Sequence["Solved"], protocol: str) -> None:
    rows, notes = [], []
    for solved in listed:
        if plan := solved.chosen:
            ms = milliseconds(plan.ms) if plan.ms else ""
            kernels, left = str(sum(plan.kernels.values())), ", ".join(plan.left)
            rows.append([solved.name, plan.name, kernels, left, ms, solved.verdict or "not judged"])
        failures = [(plan.name, plan.failure) for plan in solved.plans] + [("", solved.failure)]
        for name, failure in failures:
            if failure:
                notes.append(f"{solved.name}, {name or 'no solution'}: {failure.splitlines()[-1]}")
    headings = ["problem", "plan", "kernels", "left to PyTorch", "ms", f"{protocol} protocol"]
    output.show(table(headings, rows, right=["kernels", "ms"]))
    if any(solved.device == "cpu" for solved in listed):
        notes.append("With no GPU, nothing was tuned or timed: the cost model chose.")
    output.show(text("\n".join(notes)))
