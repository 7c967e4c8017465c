"""`warpsmith profile`."""

from pathlib import Path
from typing import Annotated

import typer

from warpsmith.base.errors import InputError
from warpsmith.cli import flags, output

_HELP = (
    "PyTorch profiler traces (.json or .json.gz, one a rank) or folders of them. "
    f"Or one program to run: {flags.PROGRAM_HELP[0].lower()}{flags.PROGRAM_HELP[1:]}"
)


def profile(
    sources: Annotated[list[str], typer.Argument(metavar="TRACE... | PROGRAM", help=_HELP)],
    training: Annotated[
        bool, typer.Option("--training", help="Run a program's backward pass too.")
    ] = False,
    cores: Annotated[
        list[str] | None,
        typer.Option(help="Rerun a program on so many cores, as in 2,4,8,16, and recommend one."),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="Keep a program's trace and counts in this .json or .json.gz file."),
    ] = None,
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
    """Say why a program or a recorded trace is slow, and what to do about it."""
    progress = output.Progress()
    inputs = (device, dtype, batch, length, shape, numbers, small, attention)
    with output.errors():
        with output.stdout_kept_clean():
            from warpsmith.analysis.diagnose import diagnose_files
            from warpsmith.report import html

            if page:
                html.require(page)
            budgets = flags.integers("--cores", cores)
            if programs := [source for source in sources if _is_program(source)]:
                if len(sources) > 1:
                    raise InputError(f"{programs[0]} is no trace: give traces, or one program")
                from warpsmith import api
                from warpsmith.analysis import core_sweep, counted

                if save:
                    counted.require(save.expanduser())
                # The sweep goes first, while this process holds none of the device's memory.
                request = flags.request(*inputs, training=training)
                swept = (
                    core_sweep.sweep(programs[0], request, budgets, progress) if budgets else None
                )
                loaded = flags.load(programs[0], *inputs, training=training)
                report = api.profile(loaded.model, loaded.inputs, training=training, save=save)
                report.program = loaded.name
                if swept:
                    core_sweep.attach(swept, report)
            else:
                if any(inputs) or training or budgets or save:
                    raise InputError(
                        "a trace is only read: options that shape a run need a PROGRAM"
                    )
                report = diagnose_files([Path(it).expanduser() for it in sources], progress)
        output.result(report, as_json)
        if page:
            html.write(html.of_profile(report), page)
            progress(f"wrote {page}")


def _is_program(source: str) -> bool:
    """What is not plainly a program goes to the trace reader, which says what it is instead."""
    from warpsmith.analysis.trace.files import candidates, is_named_as_trace

    path = Path(source).expanduser()
    if source.startswith(("hf:", "timm:")) or path.suffix.lower() in (".py", ".ws", ".pt2"):
        return True
    try:
        if path.is_dir():  # a model's folder, unless a run left its traces there
            traced = any("trace" in it.name or "rank" in it.name for it in candidates(path))
            return (path / "config.json").is_file() and not traced
        if path.exists():
            return path.name == "config.json"
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror or error}") from None
    return not is_named_as_trace(path) and source.isidentifier()  # an example's name
