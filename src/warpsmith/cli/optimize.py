"""`warpsmith optimize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from warpsmith.base import files
from warpsmith.cli import flags, output

# A first look should take under a minute, and on a CPU each float64 check takes many seconds.
_CPU_DEMO_BUDGET = 20.0


def optimize(
    program: Annotated[str | None, typer.Argument(help=flags.PROGRAM_HELP)] = None,
    budget: Annotated[float | None, typer.Option(help="Seconds for the search.")] = None,
    plans: Annotated[
        str | None,
        typer.Option(help="Some of eager,warpsmith,warpsmith+inductor,torch.compile."),
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Write the plan, for warpsmith.load.")] = None,
    training: Annotated[
        bool, typer.Option("--training", help="Verify gradients, and time forward plus backward.")
    ] = False,
    page: flags.Html = None,
    as_json: flags.Json = False,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    shape: flags.Shape = None,
    numbers: flags.Set = None,
    small: flags.Small = False,
    attention: flags.Attention = None,
) -> None:
    """Find the fastest verified way to run a program. Without one, causal attention."""
    progress = output.Progress()
    with output.errors():
        with output.stdout_kept_clean():
            from warpsmith import api
            from warpsmith.planner.search import NoPlanError
            from warpsmith.report import html

            if page:
                html.require(page)
            if save:
                files.require_writable(save)
            inputs = (device, dtype, batch, length, shape, numbers, small, attention)
            loaded = flags.load(program, *inputs, training=training)
            if budget is None:
                is_cpu_demo = program is None and loaded.name == "causal_f32"
                budget = _CPU_DEMO_BUDGET if is_cpu_demo else api.DEFAULT_BUDGET
            try:
                fast = api.optimize(
                    loaded.model,
                    loaded.inputs,
                    budget=budget,
                    progress=progress,
                    plans=None if plans is None else [name.strip() for name in plans.split(",")],
                    training=training,
                )
                report = fast.warpsmith_report
            except NoPlanError as error:
                report = error.report
        report.program = loaded.name
        output.result(report, as_json)
        if save and report.chosen:
            fast.warpsmith_save(save)
            progress(f"saved the plan to {save}")
        if page:
            with output.stdout_kept_clean():
                sides = _profiles(loaded, fast, report, progress) if report.chosen else {}
            html.write(html.of_optimize(report, sides), page)
            progress(f"wrote {page}")
        if report.chosen is None:
            raise typer.Exit(1)


def _profiles(loaded: Any, fast: Any, report: Any, progress: output.Progress) -> dict[str, Any]:
    """Before and after, by title. A side that fails becomes a note, and the page is not lost."""
    from warpsmith import api
    from warpsmith.programs.request import one_line

    models, found, steps = {"Before: eager": loaded.model}, {}, None
    if report.chosen != "eager":
        models[f"After: {report.chosen}"] = fast
    for title, model in models.items():
        progress(f"profiling for the page. {title}")
        try:
            found[title] = api.profile(model, loaded.inputs, training=report.training, steps=steps)
            steps = found[title].steps  # so that the timelines compare
        except Exception as error:
            report.notes.append(f"{title} could not be profiled: {one_line(error)}")
    return found
