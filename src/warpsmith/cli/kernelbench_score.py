"""`warpsmith kernelbench score`."""

from pathlib import Path
from typing import Annotated

import typer

from warpsmith.base.errors import InputError
from warpsmith.cli import flags, output


def score(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...",
            help="Run folders, or KernelBench's eval_results.json: shards or levels, to merge.",
        ),
    ],
    protocol: Annotated[
        str | None, typer.Option(help="strict or compatible. By default strict, if it was run.")
    ] = None,
    level: Annotated[
        int | None, typer.Option(min=0, help="For results that do not say their level.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--problems", help="Score as a share of this suite: a folder or hf:NAME."),
    ] = None,
    eager: Annotated[
        Path | None, typer.Option(help="Take eager's times from this KernelBench baseline file.")
    ] = None,
    torch_compile: Annotated[
        Path | None, typer.Option(help="Take torch.compile's times from this baseline file.")
    ] = None,
    thresholds: Annotated[
        list[str] | None, typer.Option("--p", help="The values of p, as in 1,1.5,2.")
    ] = None,
    draws: Annotated[
        list[str] | None, typer.Option("--k", help="The values of k, as in 1,5.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw fast_p against p in this .svg or .png file.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Score judged runs: fast_p against eager and torch.compile, pass@k, geometric means."""
    with output.errors():
        from warpsmith.kernelbench import curve, results
        from warpsmith.kernelbench import score as scoring

        if plot:
            from warpsmith.report.pictures import require

            require(plot)
        ps, ks = _numbers(thresholds) or scoring.THRESHOLDS, flags.integers("--k", draws)
        files = {"eager": eager, "torch_compile": torch_compile}
        found = results.read(
            [run.expanduser() for run in runs],
            protocol=protocol,
            level=level,
            source=source,
            baselines={peer: file.expanduser() for peer, file in files.items() if file},
        )
        report = scoring.score(found, ps, ks)
        output.result(report, as_json)
        if plot:
            curve.draw(report, plot)


def _numbers(given: list[str] | None) -> list[float]:
    try:
        return [float(part) for value in given or () for part in value.split(",")]
    except ValueError:
        raise InputError(f"--p takes numbers joined by commas, not {given}") from None
