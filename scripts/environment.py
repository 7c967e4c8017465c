"""Prepare a virtual environment that runs this checkout. Needs only the standard library.

The environment sees the packages of the Python that runs this script, so an installed PyTorch is
reused, and pip goes to the network only for what is missing.
"""

import argparse
import importlib.metadata
import json
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def requirements(project: dict, extras: list[str]) -> list[str]:
    """The project's dependencies and those of some extras, which may include one another."""
    found = set(project["dependencies"])
    for extra in extras:
        for line in project["optional-dependencies"][extra]:
            own = re.fullmatch(rf"{project['name']}\[(.*)\]", line)
            found.update(requirements(project, own[1].split(",")) if own else [line])
    return sorted(found)


def borrowed_folders() -> list[str]:
    """The package folders of the calling Python, which may itself be a virtual environment."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [folder for folder in sys.path if folder in known]


def installed_torch() -> list[str]:
    """A pin that keeps pip from replacing the caller's PyTorch, if that one is new enough."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return []
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    return [f"torch=={version}"] if release >= (2, 11) else []


def succeeds(*command: object) -> bool:
    return subprocess.run([str(part) for part in command], capture_output=True).returncode == 0


def pip(python: Path, *arguments: str) -> None:
    if not succeeds(python, "-c", "import pip") and not succeeds(python, "-m", "ensurepip"):
        sys.exit(f"{sys.executable} has neither pip nor ensurepip: install one of them")
    command = [str(python), "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    if subprocess.run(command).returncode:
        sys.exit(f"set-up failed at: pip {' '.join(arguments)}")


def link_checkout(project: dict, python: Path, packages: Path) -> None:
    """Make an editable install by hand: pip's needs a build backend, and so maybe the network."""
    name, version = project["name"], project["version"]
    # Path files are read in order of name: this checkout comes before any borrowed copy.
    (packages / f"0-{name}.pth").write_text(f"{ROOT / 'src'}\n")
    info = packages / f"{name}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, entries in {
        "console_scripts": project["scripts"],
        **project["entry-points"],
    }.items():
        lines += [f"[{group}]", *(f"{key} = {target}" for key, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")
    for command, target in project["scripts"].items():
        module, function = target.split(":")
        code = f"import sys, {module}; sys.argv[0] = '{command}'; sys.exit({module}.{function}())"
        script = python.with_name(command)
        script.write_text(f'#!/bin/sh\nexec "{python}" -P -c "{code}" "$@"\n')
        script.chmod(0o755)


def drop_broken_torchvision(python: Path, packages: Path) -> None:
    """A torchvision built for another kind of PyTorch fails to import, and breaks transformers."""
    if (packages / "torchvision").exists() and not succeeds(python, "-c", "import torchvision"):
        print("No torchvision matches this build of PyTorch: going on without it and timm.")
        pip(python, "uninstall", "--yes", "torchvision", "timm")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("warpsmith needs Python 3.11 or newer: try `make PYTHON=python3.11`")
    import tomllib

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--extra", action="append", default=[])
    parser.add_argument("--newest", action="store_true", help="borrow nothing; upgrade everything")
    options = parser.parse_args()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    folder = options.folder.absolute()
    python = folder / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    record = folder / "warpsmith-setup.json"
    activated = Path(sys.prefix).resolve() == folder.resolve()

    if not activated and not (packages.exists() and python.exists()):
        for stale in python.parent.glob("python*"):  # links to another version of Python
            stale.unlink()
        venv.create(folder, symlinks=True)
        record.unlink(missing_ok=True)
    link_checkout(project, python, packages)

    done = json.loads(record.read_text()) if record.exists() else {"met": []}
    pin = [] if options.newest else installed_torch()
    if not activated:
        borrowed = [] if options.newest else borrowed_folders()
        lines = [f"import site; site.addsitedir({path!r})\n" for path in borrowed]
        (packages / "borrowed.pth").write_text("".join(lines))
        if done.get("borrowed") != borrowed + pin:
            done = {"borrowed": borrowed + pin, "met": []}

    wanted = requirements(project, options.extra)
    if options.newest or not set(wanted) <= set(done["met"]):
        print(f"Setting up {options.folder}: fetching PyTorch can take some minutes.", flush=True)
        pip(python, "install", *(["--upgrade"] if options.newest else []), *wanted, *pin)
        drop_broken_torchvision(python, packages)
        record.write_text(json.dumps({**done, "met": sorted({*done["met"], *wanted})}))


if __name__ == "__main__":
    main()
