"""`warpsmith compile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warpsmith.base import files
from warpsmith.base.errors import InputError, WarpsmithError
from warpsmith.cli import flags, output
from warpsmith.report import record, terminal

if TYPE_CHECKING:
    from warpsmith.compiler.listing import Listing
    from warpsmith.measure.devices import Device
    from warpsmith.programs.request import Loaded


def compile(
    program: Annotated[str, typer.Argument(help=flags.PROGRAM_HELP)],
    target: Annotated[
        str | None, typer.Option(help="h100, a100, cpu and others. By default this machine.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder to write the kernels to.")
    ] = None,
    show: Annotated[
        list[str] | None,
        typer.Option(help="Print a stage: ir, fused, derivation, tiles, code or all. Repeat it."),
    ] = None,
    as_json: flags.Json = False,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    shape: flags.Shape = None,
    numbers: flags.Set = None,
    small: flags.Small = False,
    attention: flags.Attention = None,
) -> None:
    """Write a program's kernels as readable, stand-alone files. Needs no GPU."""
    with output.errors(), output.stdout_kept_clean():
        from warpsmith.compiler.listing import STAGES
        from warpsmith.measure import devices
        from warpsmith.programs.request import device_named

        device = devices.describe(device_named(None)) if target is None else devices.named(target)
        asked = [stage.strip() for item in show or () for stage in item.split(",")]
        if unknown := [stage for stage in asked if stage not in (*STAGES, "all")]:
            raise InputError(f"unknown stage {unknown[0]!r}: choose from {', '.join(STAGES)}, all")
        stages = [stage for stage in STAGES if stage in asked or "all" in asked]
        inputs = ("cpu", dtype, batch, length, shape, numbers, small, attention)
        loaded = flags.load(program, *inputs, for_gpu=device.is_gpu, shapes_only=True)
        output.Progress()(f"compiling {loaded.name} for {device.name}")
        listings = _listings(loaded, device)
        kernels = [
            {
                "name": kernel.name,
                "emitter": kernel.emitter,
                "file": file,
                "region": listing.name,
                "why": kernel.why,
                "schedule": kernel.schedule,
                "fallback": kernel.fallback,
            }
            for listing in listings
            for file in [_write(listing, folder) if folder else None]
            for kernel in listing.kernels
        ]
    shown = {it.name: {stage: it.stages[stage] for stage in stages} for it in listings if stages}
    if as_json:
        found = {"program": loaded.name, "target": device.name, "kernels": kernels, "stages": shown}
        typer.echo(record.to_json(found))
    else:
        _print(kernels, shown)


def _listings(loaded: "Loaded", device: "Device") -> list["Listing"]:
    from torch._dynamo.exc import BackendCompilerFailed

    from warpsmith.compiler import listing

    if loaded.kernel:
        assert isinstance(loaded.inputs, dict)
        return [listing.list_program(*loaded.kernel.program(**loaded.inputs), device)]
    try:
        found = listing.list_model(loaded.model, loaded.inputs, device)
    except (BackendCompilerFailed, WarpsmithError):
        raise
    except Exception:
        _check_runs(loaded)
        raise
    return list({each.name: each for each in found}.values())  # repeated layers share a name


def _check_runs(loaded: "Loaded") -> None:
    """Plain PyTorch tells a broken program from a failure of tracing, and says why in few words."""
    import torch

    from warpsmith.measure import trees
    from warpsmith.programs.request import one_line

    try:
        with torch.no_grad():
            trees.call(loaded.model, loaded.inputs)
    except Exception as error:
        raise InputError(
            f"{loaded.name} fails on the example inputs, in plain PyTorch: {one_line(error)}"
        ) from None


def _write(listing: "Listing", folder: Path) -> str:
    path = folder / f"{listing.name}.py"
    files.write_text(path, listing.module)
    return str(path)


def _print(kernels: list[dict[str, Any]], shown: dict[str, dict[str, str]]) -> None:
    for name, stages in shown.items():
        for stage, text in stages.items():
            typer.echo(f"# {name}: {stage}\n{text.rstrip()}\n")
    if not kernels:
        typer.echo("No kernels: warpsmith leaves all of this program to PyTorch.")
    elif not shown:
        keys = ("name", "emitter", "why", *(["file"] if kernels[0]["file"] else []))
        output.show(terminal.table(keys, ([kernel[key] for key in keys] for kernel in kernels)))
        for reason in dict.fromkeys(kernel["fallback"] for kernel in kernels if kernel["fallback"]):
            output.show(terminal.text(f"Fell back: {reason}"))
        if not kernels[0]["file"]:
            typer.echo("\nWrite them with -o FOLDER, or read them with --show code.")
