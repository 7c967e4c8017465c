"""A record as one page, which needs no other file and no network."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer, PythonLexer

from warpsmith.base import files
from warpsmith.base.errors import InputError
from warpsmith.report import terminal
from warpsmith.report.html import charts, tables
from warpsmith.report.optimize import KernelRecord, OptimizeReport
from warpsmith.report.profile import ProfileReport

__all__ = ["of_optimize", "of_profile", "require", "write"]

_FOLDER = Path(__file__).parent


def of_profile(report: ProfileReport) -> str:
    return _render("profile.html", report=report)


def of_optimize(report: OptimizeReport, profiles: Mapping[str, ProfileReport] | None = None) -> str:
    """`profiles` are shown side by side under their titles, on common scales."""
    return _render("optimize.html", report=report, profiles=profiles or {})


def require(path: Path) -> None:
    """Raise now whatever would lose the page after a long run."""
    if path.suffix.lower() not in (".html", ".htm"):  # so that a slip overwrites no trace
        raise InputError(f"cannot write the page to {path}: its name has to end in .html")
    files.require_writable(path)


def write(page: str, path: Path) -> None:
    files.write_text(path, page)


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals.update(charts=charts, tables=tables)
    environment.filters.update(
        duration=terminal.duration,
        ms=terminal.milliseconds,
        size=terminal.size,
        short=terminal.short,
        percent=lambda share: f"{100 * share:.5g}%",
        highlighted=_highlighted,
    )
    style, script = ((_FOLDER / name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The page's policy lets this one script run, and nothing be loaded.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(
        style=Markup(style), script=Markup(script), digest=digest, **values
    )


def _printable(value: object) -> object:
    return terminal.text(value).plain if type(value) is str else value


def _highlighted(kernel: KernelRecord) -> Markup:
    lexer = CudaLexer() if kernel.emitter == "cuda" else PythonLexer()
    return Markup(pygments.highlight(kernel.source, lexer, HtmlFormatter(nowrap=True)))
