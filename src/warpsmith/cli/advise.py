"""`warpsmith advise`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from warpsmith.base.errors import InputError
from warpsmith.cli import advise_trend, advise_xgboost, flags, output

_HELP = f"{flags.PROGRAM_HELP} Or xgboost, with --shape X=ROWS,COLUMNS. With --trend, your CSV."
_DEVICES, _TREND = "The devices", "With --trend"


def advise(
    program: Annotated[str | None, typer.Argument(help=_HELP)] = None,
    training: Annotated[
        bool, typer.Option("--training", help="Count backward and the optimiser's update too.")
    ] = False,
    optimizer: Annotated[
        str | None,
        typer.Option(
            help="adamw (the default), fused_adamw, adam, sgd, momentum, rmsprop, adagrad, "
            "adafactor or none."
        ),
    ] = None,
    autocast: Annotated[
        str | None, typer.Option(help="Run under autocast to bfloat16 or float16.")
    ] = None,
    fused: Annotated[
        bool, typer.Option("--fused", help="Judge the devices by the fused program.")
    ] = False,
    fusion: Annotated[
        str | None,
        typer.Option(help="compiler or estimate. By default the compiler, for short programs."),
    ] = None,
    as_json: flags.Json = False,
    by: Annotated[
        str | None,
        typer.Option(help="Rank by time (the default), energy or cost.", rich_help_panel=_DEVICES),
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(
            "--device", help="Only these, as in h100,l4 or tpu.", rich_help_panel=_DEVICES
        ),
    ] = None,
    catalogue: Annotated[
        list[Path] | None,
        typer.Option(help="A CSV of your own devices or prices.", rich_help_panel=_DEVICES),
    ] = None,
    trend: Annotated[
        bool,
        typer.Option("--trend", help="Project models' memory needs.", rich_help_panel=_TREND),
    ] = False,
    year: Annotated[
        float | None, typer.Option(help="Project up to this year.", rich_help_panel=_TREND)
    ] = None,
    degree: Annotated[
        int | None,
        typer.Option(help="The polynomial's. By default cross-validated.", rich_help_panel=_TREND),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw it in this .svg or .png.", rich_help_panel=_TREND)
    ] = None,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    shape: flags.Shape = None,
    numbers: flags.Set = None,
    small: flags.Small = False,
    attention: flags.Attention = None,
) -> None:
    """Project whether a program fits each device, and how fast it would run. Needs no GPU."""
    files = [path.expanduser() for path in catalogue or ()]
    of_trend = {"year": year, "degree": degree, "plot": plot}
    of_math = {"shape": shape, "set": numbers}
    of_models = {"optimizer": optimizer, "autocast": autocast, "fused": fused, "fusion": fusion}
    of_models |= {"batch": batch, "length": length, "small": small}  # type: ignore[dict-item]
    of_models |= {"by": by, "attention": attention}
    with output.errors():
        if trend:
            _refuse("--trend", **of_models, **of_math)
            return advise_trend.run(
                None if program is None else Path(program).expanduser(),
                training=training,
                dtype=dtype,
                catalogues=files,
                devices=devices or (),
                as_json=as_json,
                **of_trend,  # type: ignore[arg-type]
            )
        if program is None:
            raise InputError("give a PROGRAM, as in `warpsmith advise resnet18_b1`, or --trend")
        _refuse("a program without --trend", **of_trend)
        if program.lower() == "xgboost":
            _refuse("xgboost", **of_models, dtype=dtype)
            return advise_xgboost.run(shape, numbers, devices, files, as_json)
        if not training:
            _refuse("inference: add --training", optimizer=optimizer)
        with output.stdout_kept_clean():
            from warpsmith.analysis.advice import pytorch, rank

            chosen = rank.choose(by := (by or "time").lower(), devices or (), files)
            if autocast and dtype is None and _has_no_dtype(program):
                dtype = "float32"  # what autocast is for: 16-bit weights would leave it idle
            inputs = (None, dtype, batch, length, shape, numbers, small, attention)
            loaded = flags.load(
                program, *inputs, for_gpu=True, shapes_only=True, training=training, hollow=True
            )
            workload = pytorch.workload(
                loaded.kernel or loaded.model,
                loaded.inputs,
                training,
                optimizer or "adamw",
                autocast,
                fusion or "auto",
                loaded.name,
            )
            report = rank.advise(workload, by=by, devices=chosen, fused=fused)
    output.result(report, as_json)


def _has_no_dtype(program: str) -> bool:
    """Files bring their own, but for math."""
    return Path(program).suffix.lower() not in (".py", ".pt2")


def _refuse(subject: str, **given: Any) -> None:
    for flag, value in given.items():
        if value is not None and value is not False and value != []:
            raise InputError(f"--{flag} does not apply to {subject}")
