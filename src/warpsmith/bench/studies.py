"""Studies that run by name, after a run's rows. A further one is one entry in STUDIES."""

import importlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from rich.console import RenderableType

from warpsmith.bench import counter_records as counters
from warpsmith.bench import sections
from warpsmith.bench.advice import records as advice
from warpsmith.bench.collectives import records as collectives
from warpsmith.bench.collectives import tables as collective_tables
from warpsmith.bench.ladders import records as ladders
from warpsmith.bench.ladders import tables as ladder_tables
from warpsmith.bench.networks import records as networks
from warpsmith.bench.networks import tables as network_tables
from warpsmith.bench.serving import records as serving
from warpsmith.bench.serving import tables as serving_tables


@dataclass(frozen=True)
class Asked:
    """What the command line says beyond the settings."""

    device: bool = False  # whether it was given, and is not just the usual one
    plans: bool = False
    model: str | None = None
    budgets: Sequence[int] = ()
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Running:
    """What the run gives a study."""

    say: Callable[[str], None]
    save: Callable[[], None]  # writes the record as it stands
    timeout: float
    workers: int = 1


@dataclass(frozen=True)
class Study:
    """Its record and its tables need no PyTorch.

    Its module has `plan(settings, asked)`, which raises whatever would stop the study and gives a
    record to fill, and `run(record, settings, running)`, which fills it. One that needs torchrun
    has no module here: the command starts it on every rank.
    """

    record: type  # a dataclass, with `passed`
    render: Callable[[Any], RenderableType]
    markdown: Callable[[Any], str] | None  # if docs/benchmarks.md has its tables
    module: str | None
    names: Collection[str] = ()  # further ones, for its parts

    def runner(self) -> ModuleType:
        return importlib.import_module(f"{__package__}.{self.module}")


def _shown(of: Callable[[Any], Iterable[sections.Section]]) -> tuple[Any, Any]:
    return lambda study: sections.render(of(study)), lambda study: sections.markdown(of(study))


STUDIES = {
    ladders.NAME: Study(
        ladders.Study, *_shown(ladder_tables.sections), "ladders.study", ladders.PARTS
    ),
    counters.NAME: Study(counters.Counters, *_shown(counters.sections), "counters"),
    serving.NAME: Study(serving.Serving, *_shown(serving_tables.sections), "serving.study"),
    networks.NAME: Study(networks.Networks, *_shown(network_tables.sections), "networks.study"),
    advice.NAME: Study(advice.Advice, advice.of_study, advice.markdown, "advice.study"),
    collectives.NAME: Study(
        collectives.Collectives, collective_tables.of_study, None, None, collectives.NAMES
    ),
}
# What the command takes, and the study that each name belongs to.
NAMES = {each: name for name, study in STUDIES.items() for each in (name, *study.names)}
