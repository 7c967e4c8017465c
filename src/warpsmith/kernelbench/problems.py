"""KernelBench's problems, from a folder that the user names or from its data set."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from warpsmith.base.errors import InputError

_FILE = re.compile(r"(\d+)_.*\.py")


@dataclass(frozen=True)
class Problem:
    level: int
    id: int
    name: str  # the file's, as in 19_ReLU.py
    code: str


def read_source(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise InputError(f"cannot read {path}: {cause}") from None


def from_file(path: Path) -> Problem:
    """The level and the id are 0 where the path does not give them."""
    level, name = re.fullmatch(r"level(\d+)", path.parent.name), _FILE.fullmatch(path.name)
    numbers = int(level[1]) if level else 0, int(name[1]) if name else 0
    return Problem(*numbers, path.name, read_source(path))


def load(source: str | Path, level: int, ids: Collection[int] = ()) -> list[Problem]:
    """A level's problems in order of id: all of them, or those in `ids`.

    `source` is `hf:NAME`, a checkout of KernelBench, a folder that holds `level<L>`, or that one.
    """
    named = str(source)
    found = _from_hub(named[3:], level) if named.startswith("hf:") else _from_folder(named, level)
    by_id: dict[int, Problem] = {}
    for problem in found:
        if (other := by_id.setdefault(problem.id, problem)) is not problem:
            raise InputError(f"{other.name} and {problem.name} in {source} have the same id")
    if missing := sorted(set(ids) - set(by_id)):
        raise InputError(f"level {level} of {source} has no problem {missing[0]}")
    return [by_id[number] for number in sorted(set(ids) or by_id)]


def parse_ids(text: str | None) -> list[int]:
    """`1,4-6` is 1, 4, 5 and 6."""
    ids: list[int] = []
    for part in text.split(",") if text else ():
        span = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise InputError(f"problems are chosen as in 1,4-6, not {part!r}")
        ids += range(int(span[1]), int(span[2] or span[1]) + 1)
    return ids


def _from_folder(source: str, level: int) -> list[Problem]:
    root, name = Path(source).expanduser().absolute(), f"level{level}"
    for folder in (root / name, root / "KernelBench" / name, root):
        if folder.name == name and folder.is_dir():
            paths = [path for path in sorted(folder.iterdir()) if _FILE.fullmatch(path.name)]
            if paths:
                return [from_file(path) for path in paths]
    raise InputError(f"{source} has no problems of level {level}, such as {name}/1_Name.py")


def _from_hub(name: str, level: int) -> list[Problem]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise InputError(
            f"hf:{name} needs the datasets package: pip install 'warpsmith[datasets]', "
            "or name a folder of problems"
        ) from None
    try:
        rows = load_dataset(name, split=f"level_{level}")
        return [
            Problem(level, int(row["problem_id"]), _file_name(row["name"]), row["code"])
            for row in rows
        ]
    except Exception as error:
        raise InputError(f"cannot load level {level} of hf:{name}: {error}") from None


def _file_name(name: str) -> str:
    file = name.removesuffix(".py") + ".py"
    if not _FILE.fullmatch(file) or Path(file).name != file:
        raise ValueError(f"{name!r} is not a problem's name, such as 1_Name")
    return file
