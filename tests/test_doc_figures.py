"""Every generated figure in the pages is what the saved results give."""

import re
import runpy
import shutil

import pytest
from doc_samples import ROOT

FIGURES = re.compile(r"(<!-- figures: [^>]*-->\n).*?(?=<!-- end -->)", re.DOTALL)


@pytest.mark.parametrize(
    ("page", "scripts"),
    [
        ("README.md", ["headlines"]),
        ("docs/benchmarks.md", ["figures", "kernelbench_figures"]),
        ("docs/xgboost.md", ["host_figures"]),
        ("docs/profile.md", ["host_figures"]),
    ],
)
def test_an_emptied_page_is_filled_again(page, scripts, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    shutil.copy(ROOT / "docs" / "kernelbench.csv", tmp_path)
    published = (ROOT / page).read_text("utf-8")
    emptied, count = FIGURES.subn(r"\1", published)
    assert count
    (copy := tmp_path / "page.md").write_text(emptied, "utf-8")
    for script in scripts:
        runpy.run_path(str(ROOT / "scripts" / f"{script}.py"))["main"](["--page", str(copy)])
    assert copy.read_text("utf-8") == published
