"""`warpsmith bench`."""

import contextlib
import math
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.base.errors import InputError
from warpsmith.cli import flags, output


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help="Built-in examples. By default, this device's suite.")
    ] = None,
    peers: Annotated[
        list[str] | None, typer.Option(help="Some of eager,inductor,cudnn,sdpa,flex.")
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
        int | None, typer.Option(min=0, help="Processes that compile the peers beforehand.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds after which a row fails.")] = 600,
    file: Annotated[
        Path | None, typer.Option("--output", "-o", help="A JSON file, rewritten after each row.")
    ] = None,
    as_json: flags.Json = False,
    device: flags.Device = None,
    small: flags.Small = False,
) -> None:
    """Time warpsmith beside its peers, in one interleaved run for each workload."""
    progress = output.Progress()
    with output.errors(), output.stdout_kept_clean() if as_json else contextlib.nullcontext():
        from warpsmith.bench import peers as known
        from warpsmith.bench import records, suite
        from warpsmith.programs import examples
        from warpsmith.programs.request import device_named

        if not (0 < seconds < math.inf and 0 <= tune_seconds < math.inf):
            raise InputError("--seconds has to be positive, and --tune-seconds zero or more")
        found = device_named(device)
        usual_plans = suite.PLANS if found.type == "cuda" else ("warpsmith",)
        settings = records.Settings(
            str(found),
            suite.choose("peer", peers or known.defaults(found), known.NAMES),
            suite.choose("plan", plans or usual_plans, suite.PLANS),
            small,
            verify,
            seconds,
            tune_seconds,
        )
        report = suite.run(
            suite.choose("workload", names or (), examples.NAMES),
            settings,
            say=progress,
            show=output.show,
            output=file,
            compile_time=compile_time,
            jobs=jobs,
            timeout=timeout,
        )
    if as_json:
        typer.echo(report.to_json())
    else:
        output.show(report)
    if not report.passed:
        raise typer.Exit(1)
