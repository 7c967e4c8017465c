"""`warpsmith bench`."""

import contextlib
import math
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.base.errors import InputError
from warpsmith.cli import flags, output

_STUDY = "Throughput against length"
_SERVING = "Time to first token against cores"
_RANK_FLAGS = "--seconds, --tune-seconds, --timeout, --no-verify, --small, --device, --json and -o"


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Built-in examples, NAME_train for forward plus backward, groups such as forward, "
            "training and architectures, studies such as lengths and ladders, or, under torchrun, "
            "collectives. An unknown name lists them all. "
            "By default, this device's suite."
        ),
    ] = None,
    peers: Annotated[
        list[str] | None,
        typer.Option(
            help="Some of eager,inductor,reduce-overhead,graph,cudnn,sdpa,flash,flash3,flash4,flex."
        ),
    ] = None,
    plans: Annotated[
        list[str] | None, typer.Option(help="For whole models: warpsmith+inductor,warpsmith.")
    ] = None,
    verify: Annotated[bool, typer.Option(help="Check warpsmith and every peer.")] = True,
    compile_time: Annotated[
        bool, typer.Option(help="Time one first call in fresh processes, cold and cached.")
    ] = True,
    seconds: Annotated[float, typer.Option(help="Least seconds of timing a row.")] = 1.0,
    tune_seconds: Annotated[float, typer.Option(help="warpsmith's tuning budget.")] = 10.0,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes that compile rows side by side.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds after which a step fails.")] = 600,
    file: Annotated[
        Path | None, typer.Option("--output", "-o", help="A JSON file, rewritten after each row.")
    ] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", help="Measure nothing: show or draw this JSON file.")
    ] = None,
    heads: Annotated[
        list[str] | None, typer.Option(help="Head sizes, as in 64,128.", rich_help_panel=_STUDY)
    ] = None,
    lengths: Annotated[
        list[str] | None, typer.Option(help="As in 512,8192.", rich_help_panel=_STUDY)
    ] = None,
    picture: Annotated[
        Path | None,
        typer.Option("--plot", help="Draw it in an .svg or .png file.", rich_help_panel=_STUDY),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="A Hugging Face name or folder; GPT-2 by default.", rich_help_panel=_SERVING
        ),
    ] = None,
    cores: Annotated[
        list[str] | None, typer.Option(help="Budgets, as in 2,4,8.", rich_help_panel=_SERVING)
    ] = None,
    as_json: flags.Json = False,
    device: flags.Device = None,
    small: flags.Small = False,
) -> None:
    """Time warpsmith beside its peers, in one interleaved run for each workload."""
    from warpsmith.bench import plot, records, tables
    from warpsmith.bench.collectives.records import NAMES as ON_RANKS
    from warpsmith.bench.studies import Asked

    progress = output.Progress()
    on_ranks = next((name for name in ON_RANKS if names == [name]), None)
    quiet = output.stdout_kept_clean() if as_json or on_ranks else contextlib.nullcontext()
    with output.errors(), quiet:
        if picture:
            plot.require(picture)
        if saved:
            if any((names, peers, plans, heads, lengths, model, cores, file, device, small)):
                raise InputError("--from measures nothing, and goes only with --plot and --json")
            report = records.BenchReport.read(saved)
        else:
            from warpsmith.bench import peers as known
            from warpsmith.bench import suite
            from warpsmith.programs.request import device_named

            if not (0 < seconds < math.inf and 0 <= tune_seconds < math.inf):
                raise InputError("--seconds has to be positive, and --tune-seconds zero or more")
            found = device_named(device)
            usual_plans = suite.PLANS if found.type == "cuda" else ("warpsmith",)
            settings = records.Settings(
                str(found),
                suite.choose("peer", peers or (), known.NAMES),
                suite.choose("plan", plans or usual_plans, suite.PLANS),
                small,
                verify,
                seconds,
                tune_seconds,
            )
            narrowed = flags.integers("--heads", heads), flags.integers("--lengths", lengths)
            asked = Asked(device is not None, bool(plans), model, flags.integers("--cores", cores))
            if on_ranks:
                from warpsmith.bench.collectives import study

                if any((peers, plans, jobs, picture, *narrowed, model, cores)):
                    raise InputError(f"{on_ranks} takes only {_RANK_FLAGS}")
                if not (own := study.run(on_ranks, settings, progress, file, timeout)):
                    return  # rank 0 gives the exit code, or torchrun could stop it mid-report
                report = own
            else:
                report = suite.run(
                    suite.select(names or (), settings, *narrowed, picture is not None, asked),
                    settings,
                    say=progress,
                    show=lambda row: output.show(tables.of_row(row)),
                    output=file,
                    compile_time=compile_time,
                    workers=jobs,
                    timeout=timeout,
                )
    if as_json:
        typer.echo(report.to_json())
    else:
        output.show(tables.of_report(report))
    if picture:
        with output.errors():
            plot.draw(report, picture)
    if not report.passed:
        raise typer.Exit(1)
