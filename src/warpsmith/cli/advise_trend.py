"""`warpsmith advise --trend`."""

from collections.abc import Sequence
from pathlib import Path

from warpsmith.cli import output


def run(
    table: Path | None = None,
    *,
    year: float | None = None,
    training: bool = False,
    dtype: str | None = None,
    degree: int | None = None,
    catalogues: Sequence[Path] = (),
    devices: Sequence[str] = (),
    plot: Path | None = None,
    as_json: bool = False,
) -> None:
    """Project memory needs up to `year` from `table`, or from public models, and print them."""
    with output.errors():
        with output.stdout_kept_clean():
            from warpsmith.analysis.advice import catalogue, trend
            from warpsmith.report import pictures

            if plot:
                pictures.require(plot := plot.expanduser())
            shown = catalogue.select(catalogue.load(catalogues), devices)
            report = trend.project(
                table, shown, year=year, training=training, dtype=dtype, degree=degree
            )
            if plot:
                report.draw(plot)
                output.Progress()(f"wrote {plot}")
        output.result(report, as_json)
