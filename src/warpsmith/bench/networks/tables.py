"""The study of networks as tables."""

from collections.abc import Iterator

from warpsmith.bench.networks.records import DEVICES, PYTORCH, Cell, Networks
from warpsmith.bench.sections import Section
from warpsmith.report.terminal import milliseconds, size

_PLACES = {"cpu": "CPU", "cuda": "GPU"}
_MISSING = "not measured"


def sections(study: Networks) -> Iterator[Section]:
    """A device or a contender with no figure at all is left to the remarks."""
    sizes, versions = study.sizes, "".join(f"; {k} {v}" for k, v in study.versions.items())
    for device in DEVICES:
        timed = {cell.contender for cell in study.cells if cell.device == device and cell.ms}
        cells = [cell for cell in study.cells if cell.device == device and cell.contender in timed]
        if not cells:
            continue
        title = (
            f"One step on {study.machines.get(device, device)}{versions}. Batches of {sizes.batch} "
            f"images of 32 by 32; for CycleGAN, one of {sizes.side} by {sizes.side}."
        )
        headings = ["network", "step", "", "ms", "spread", "vs PyTorch", "memory"]
        headings += ["joules", "watts", "vs CPU"] * (device == "cuda")
        rows = (_row(study, cell)[: len(headings)] for cell in cells)
        yield Section(title, [headings, *rows], headings[3:])
    yield Section(remarks=list(_remarks(study)))


def _row(study: Networks, cell: Cell) -> list[str]:
    def over(device: str, contender: str) -> str:
        other = study.cell(cell.network, cell.training, device, contender)
        return f"{other.ms / cell.ms:.2f}x" if other and other.ms and cell.ms else "-"

    return [
        cell.network,
        "training" if cell.training else "inference",
        cell.contender,
        milliseconds(cell.ms) if cell.ms else _MISSING,
        "-" if cell.spread is None else f"{cell.spread:.0%}",
        over(cell.device, PYTORCH),
        size(cell.peak_bytes),
        _MISSING if cell.joules is None else milliseconds(cell.joules),
        "-" if cell.watts is None else f"{cell.watts:.0f}",
        over("cpu", cell.contender),
    ]


def _remarks(study: Networks) -> Iterator[str]:
    """Cells that lack the same figure for the same reason share a line."""
    groups: dict[tuple[str, str, bool], list[Cell]] = {}
    for cell in study.cells:
        if cell.reason:
            groups.setdefault((cell.device, cell.reason, bool(cell.ms)), []).append(cell)
    for (device, reason, timed), cells in groups.items():
        names = list(dict.fromkeys(cell.contender for cell in cells))
        whole = sum(cell.device == device and cell.contender in names for cell in study.cells)
        some = dict.fromkeys(cell.network + " training" * cell.training for cell in cells)
        which = f" ({', '.join(some)})" * (len(cells) < whole)
        subject = "Energy not measured" if timed else "Not measured"
        yield f"{subject} on the {_PLACES[device]} for {', '.join(names)}{which}: {reason}"
