"""`warpsmith judge` and `warpsmith kernelbench eval`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from warpsmith.base.errors import InputError
from warpsmith.cli import flags, output
from warpsmith.kernelbench import problems
from warpsmith.kernelbench.runs import RESULTS, Run
from warpsmith.kernelbench.verdict import Rules, Verdict
from warpsmith.report.record import to_data, to_json
from warpsmith.report.terminal import milliseconds, table, text


def _option(words: str, *names: str) -> Any:
    return typer.Option(*names, help=words, rich_help_panel="How to judge")


Source = Annotated[
    str | None,
    typer.Option(
        "--problems", help="A folder of problems or hf:NAME, unless the run folder has them."
    ),
]
Level = Annotated[int | None, typer.Option(min=0, help="By default, the folder's.")]
Ids = Annotated[str | None, typer.Option(help="Only these problems, as in 1,4-6.")]
TimeLimit = Annotated[
    float | None, typer.Option(help="Stop after this many seconds, to resume later.")
]
Protocol = Annotated[str, _option("strict, or compatible for KernelBench's own verdicts.")]
Precision = Annotated[str, _option("fp32, fp16 or bf16.")]
Gradients = Annotated[bool, _option("Check the backward pass too.", "--gradients")]
Timeout = Annotated[float, _option("Seconds for a solution, its compiling included.")]
Memory = Annotated[float | None, _option("GiB of host memory for a solution. By default, half.")]
Budget = Annotated[float | None, _option("Shrink the problem until judging fits in this many GiB.")]
Calls = Annotated[int, _option("How many calls to time.")]
Compile = Annotated[bool, _option("On a GPU, time torch.compile of the reference too.")]
Share = Annotated[float, _option("Reject a solution with less of its GPU time in its own kernels.")]


def judge(
    problem: Annotated[Path, typer.Argument(help="A .py file with Model and get_inputs.")],
    solution: Annotated[Path, typer.Argument(help="A .py file with ModelNew.")],
    protocol: Protocol = "strict",
    device: flags.Device = None,
    precision: Precision = "fp32",
    gradients: Gradients = False,
    timeout: Timeout = Rules.timeout,
    memory: Memory = None,
    budget: Budget = None,
    timed_calls: Calls = Rules.timed_calls,
    torch_compile: Compile = True,
    min_own_share: Share = 0.0,
    json: flags.Json = False,
) -> None:
    """Say whether a KernelBench solution is right, and how fast. This is no security sandbox."""
    from warpsmith.kernelbench.judge import judge as run

    with output.errors():
        limits = timeout, memory, budget, timed_calls, torch_compile, min_own_share
        rules = Rules(protocol, device, precision, gradients, *limits)  # type: ignore[arg-type]
        verdict = run(problems.from_file(problem), problems.read_source(solution), rules)
        if json:
            print(to_json(verdict))
        elif verdict.reason != "bad_problem":
            output.show(text("\n".join(_lines(verdict))))
        if verdict.reason == "bad_problem":
            raise InputError(f"{problem}: {verdict.detail}")
    raise typer.Exit(0 if verdict else 1)


def evaluate(
    folder: Annotated[Path, typer.Argument(help="A run folder, with solutions in it.")],
    source: Source = None,
    level: Level = None,
    ids: Ids = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="How many to have in hand at once.")
    ] = None,
    ray: Annotated[str | None, typer.Option(help="A Ray cluster's address, or auto.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Discard earlier verdicts.")] = False,
    time_limit: TimeLimit = None,
    protocol: Protocol = "strict",
    device: flags.Device = None,
    precision: Precision = "fp32",
    gradients: Gradients = False,
    timeout: Timeout = Rules.timeout,
    memory: Memory = None,
    budget: Budget = None,
    timed_calls: Calls = Rules.timed_calls,
    torch_compile: Compile = True,
    min_own_share: Share = 0.0,
    json: flags.Json = False,
) -> None:
    """Judge each solution in a run folder that has no verdict yet. This is no security sandbox."""
    from warpsmith.kernelbench.evaluate import evaluate as run_all

    with output.errors(), output.stdout_kept_clean():
        limits = timeout, memory, budget, timed_calls, torch_compile, min_own_share
        rules = Rules(protocol, device, precision, gradients, *limits)  # type: ignore[arg-type]
        run, chosen = Run.open(folder, level), problems.parse_ids(ids)
        if source:
            run.add_problems(problems.load(source, run.level, chosen))
        verdicts = run_all(run, rules, chosen, jobs, ray, again, output.Progress(), time_limit)
    if json:
        rows = [{"problem": p, "sample": s, **to_data(v)} for (p, s), v in verdicts.items()]
        print(to_json({"protocol": protocol, "level": run.level, "verdicts": rows}))
        return
    counts = Counter(verdict.reason for verdict in verdicts.values())
    output.show(
        table([f"{protocol} protocol", "solutions"], counts.most_common(), right=["solutions"])
    )
    defects = {p: verdict.defects for (p, _), verdict in verdicts.items() if verdict.defects}
    lines = [f"problem {p} is defective: {'; '.join(found)}" for p, found in defects.items()]
    if any(verdict.device == "cpu" for verdict in verdicts.values()):
        lines.append("Judged on a CPU: there is no GPU timing.")
    if left := sum(not chosen or p in chosen for p, _ in run.solutions()) - len(verdicts):
        lines.append(f"Solutions with no verdict yet: {left}.")
    output.show(text("\n".join([*lines, f"Wrote {folder / RESULTS}"])))


def _lines(verdict: Verdict) -> list[str]:
    word = (
        "correct"
        if verdict
        else f"{'rejected' if verdict.judged else 'not judged'}: {verdict.reason}"
    )
    lines = [f"{word} ({verdict.protocol} protocol, {verdict.device})", verdict.detail]
    if ours := verdict.runtime:
        lines.append(f"time: {milliseconds(ours.mean)} ms, the mean of {ours.num_trials} calls")
        for name, peer in (("eager", verdict.eager), ("torch.compile", verdict.torch_compile)):
            if peer:
                ratio = f"a speedup of {peer.mean / ours.mean:.2f}"
                lines.append(f"{name}: {milliseconds(peer.mean)} ms, {ratio}")
    if verdict.own_share is not None:
        lines.append(f"in its own kernels: {verdict.own_share:.0%} of its GPU time")
    if verdict.sizes:
        lines.append("shrunk to " + ", ".join(f"{k} = {v}" for k, v in verdict.sizes.items()))
    lines += [f"the problem is defective: {defect}" for defect in verdict.defects]
    return [line for line in (*lines, *(f"note: {note}" for note in verdict.notes)) if line]
