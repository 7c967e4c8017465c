"""`warpsmith kernelbench generate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warpsmith.base import settings
from warpsmith.base.errors import InputError
from warpsmith.cli import flags, judge, output
from warpsmith.kernelbench import problems
from warpsmith.kernelbench.runs import Run
from warpsmith.kernelbench.verdict import Rules

if TYPE_CHECKING:
    from warpsmith.kernelbench.endpoint import Endpoint

_KEY = "OPENAI_API_KEY"


def _option(words: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=words, rich_help_panel="The model", **more)


Url = Annotated[
    str | None,
    _option("An OpenAI-compatible server, as in http://localhost:8000/v1.", "--endpoint"),
]
Model = Annotated[str | None, _option("Its name there.")]
KeyVariable = Annotated[str, _option("The environment variable that holds the key.")]
Language = Annotated[str, _option("What to ask for: triton, cuda or pytorch.")]
Hint = Annotated[str, _option("Words to add to every prompt.")]
TokenBudget = Annotated[int | None, _option("Tokens for the whole run folder.", min=1)]
MaxTokens = Annotated[int, _option("Tokens for one reply.", min=1)]
Options = Annotated[
    list[str] | None, _option("A field of each request, as in temperature=0.7.", "--option")
]
Parallel = Annotated[int, _option("Requests at a time.", min=1, max=1000)]
Retries = Annotated[int, _option("After a rate limit or a server's error.", min=0)]
RequestTimeout = Annotated[int, _option("Seconds to wait for a reply.", min=1, max=10**6)]


def generate(
    folder: Annotated[Path, typer.Argument(help="A run folder, to make or to resume.")],
    source: judge.Source = None,
    level: judge.Level = None,
    ids: judge.Ids = None,
    samples: Annotated[int, typer.Option(min=1, max=10_000, help="For each problem.")] = 1,
    turns: Annotated[int, typer.Option(min=1, help="Replies for each sample.")] = 3,
    start: Annotated[
        Path | None, typer.Option(help="A solution to improve on, or a run folder of them.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(help="ask or judge, where another machine does the other half.")
    ] = None,
    profile: Annotated[bool, typer.Option(help="Tell the model what `profile` finds.")] = True,
    url: Url = None,
    model: Model = None,
    key_variable: KeyVariable = _KEY,
    language: Language = "triton",
    hint: Hint = "",
    token_budget: TokenBudget = None,
    max_tokens: MaxTokens = 8192,
    options: Options = None,
    parallel: Parallel = 4,
    retries: Retries = 6,
    request_timeout: RequestTimeout = 600,
    protocol: judge.Protocol = "strict",
    device: flags.Device = None,
    precision: judge.Precision = "fp32",
    gradients: judge.Gradients = False,
    timeout: judge.Timeout = Rules.timeout,
    memory: judge.Memory = None,
    budget: judge.Budget = None,
    timed_calls: judge.Calls = Rules.timed_calls,
    torch_compile: judge.Compile = True,
    min_own_share: judge.Share = 0.0,
    as_json: flags.Json = False,
) -> None:
    """Have a language model write solutions and refine them. Its code runs in no sandbox."""
    from warpsmith.kernelbench import generate as loop
    from warpsmith.kernelbench.prompts import Task

    with output.errors():
        if only not in (None, "ask", "judge"):
            raise InputError(f"--only takes ask or judge, not {only!r}")
        limits = timeout, memory, budget, timed_calls, torch_compile, min_own_share
        rules = Rules(protocol, device, precision, gradients, *limits)  # type: ignore[arg-type]
        plan = loop.Plan(rules, Task(language, hint), samples, turns, token_budget, parallel)
        asking = max_tokens, retries, request_timeout, _fields(options or [])
        endpoint = None if only == "judge" else _endpoint(url, model, key_variable, *asking)
        with output.stdout_kept_clean():
            run, chosen = open_problems(folder.expanduser(), source, level, problems.parse_ids(ids))
            given = loop.starts(start.expanduser(), run.level, chosen, samples) if start else None
            judging = None if only == "ask" else loop.Judging.here(rules, profile)
            report = loop.generate(run, chosen, plan, endpoint, judging, given, output.Progress())
        output.result(report, as_json)
        if report.stopped:
            raise report.stopped
    raise typer.Exit(int(any(it.status == "refused" for it in report.samples)))


def _endpoint(url: str | None, model: str | None, variable: str, *more: Any) -> "Endpoint":
    from warpsmith.kernelbench.endpoint import Endpoint

    if not (url := url or settings.model_endpoint()) or not model:
        raise InputError("give --endpoint (or set OPENAI_BASE_URL) and --model, or --only judge")
    key = settings.model_key(variable)
    if key is None and variable != _KEY:  # it is not repeated, since it may be the key itself
        raise InputError("--key-variable takes the name of an environment variable that is set")
    return Endpoint(url, model, key, *more)


def open_problems(
    folder: Path, source: str | None, level: int | None, ids: list[int]
) -> tuple[Run, list[problems.Problem]]:
    if level is None and not any(folder.glob("*")):
        raise InputError(f"{folder} is a new run: give --problems and --level")
    run = Run.open(folder, level)
    if source:
        return run, problems.load(source, run.level, ids)
    kept = {problem.id: problem for problem in run.problems()}
    if not kept or not set(ids) <= set(kept):
        raise InputError(f"{folder} lacks these problems: give their source with --problems")
    return run, [problem for number, problem in kept.items() if not ids or number in ids]


def _fields(options: list[str]) -> dict[str, Any]:
    """A value that is not JSON is text."""
    fields = {}
    for option in options:
        name, equals, value = option.partition("=")
        if not (equals and name.strip()):
            raise InputError(f"--option takes NAME=VALUE, as in temperature=0.7, not {option!r}")
        try:
            fields[name.strip()] = json.loads(value, parse_constant=str)
        except ValueError:
            fields[name.strip()] = value
    return fields
