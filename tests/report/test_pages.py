"""The pages of profile and optimize, as a browser shows them."""

import json
import math
import random
import re
from html import unescape

import pytest
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.report import html
from warpsmith.report.html import tables
from warpsmith.report.optimize import (
    KernelRecord,
    LeftRecord,
    OptimizeReport,
    PlanRecord,
    RegionRecord,
)
from warpsmith.report.profile import (
    Bar,
    Ceilings,
    CoresRecord,
    Finding,
    Lane,
    Load,
    OperationRecord,
    ProfileReport,
    RankRecord,
    Stall,
    Sweep,
    SweepPoint,
    Timeline,
)

MARKUP = [
    "<script>document.title=1</script><u>",
    "\"'><u x=1></td></svg></title></style>",
    "{{ 7 * 7 }} &lt;u&gt; ]]><!--",
]
CEILINGS = Ceilings("gpu", 1e12, {"bfloat16": 1e14, "float32": 1e13}, 2.0)


def operation(name, time_us, flops, moved, **more):
    return OperationRecord(
        name, dtype="bfloat16", time_us=time_us, flops=flops, bytes=moved, **more
    )


def profiled(name="name"):
    """Every part of the page, with `name` wherever a record holds text."""
    lanes = [Lane(name, [Bar(name, 250, 500, "kernel", 2)])]
    rank = RankRecord(0, name, name, 1, span_us=1000, timeline=Timeline(1000, lanes))
    rank.loads, rank.stalls = [Load("memory", 750, 1)], [Stall("data", 250, 1)]
    texts = {"module": name, "source": name, "shapes": name, "kernels": [name]}
    return ProfileReport(
        name,
        name,
        [Finding("memory", name, name, name, 750, 0.75)],
        [rank],
        [operation(name, 750, 1e9, 1e8, bound="memory", **texts)],
        Ceilings(name, 1e12, {name: 1e14}, 2.0),
        CoresRecord(2, 64, 2, used=1.9, waiting_share=0.5),
        Sweep([SweepPoint(1, 9.0), SweepPoint(2, 5.0), SweepPoint(4, reason=name)], 2),
        notes=[name],
    )


def optimized(name="name"):
    kernels = [KernelRecord(name, emitter, name, name, name, name) for emitter in ("cuda", name)]
    regions = [RegionRecord(name, name, [name], 2, True, name, kernels)]
    plans = [
        PlanRecord("eager", "ok", ms=9.0, peak_bytes=2**30),
        PlanRecord(name, "ok", name, ms=2.0, peak_bytes=2**20, regions=regions),
        PlanRecord("torch.compile", "failed", name),
    ]
    plans[1].left = [LeftRecord(name, name, name)]
    return OptimizeReport(name, name, name, plans, notes=[name])


def both(name="name"):
    sides = {"Before": profiled(name), "After": profiled(name)}
    return html.of_profile(profiled(name)), html.of_optimize(optimized(name), sides)


def column(tab, table, number=1):
    return tab.locator(f"#{table} tbody tr:visible td:nth-child({number})").all_text_contents()


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_click_sorts_by_value_and_another_reverses(visit):
    draw = random.Random(0)  # from nanoseconds to seconds, so the shown text is in no order
    rows = [operation(f"op{n}", 10 ** draw.uniform(-2, 7), 1, 1) for n in range(30)]
    for row in rows[:25]:
        row.distance = draw.uniform(1, 2000)
    tab = visit(html.of_profile(ProfileReport("p", operations=rows)))

    def names(rows, key):
        return [row.name for row in sorted(rows, key=key)]

    def click(heading):
        tab.get_by_role("button", name=heading).click()
        return column(tab, "operations")

    assert column(tab, "operations") == names(rows, lambda row: -row.time_us)
    assert click("operation") == [row.name for row in rows]  # op2 before op10
    assert click("time") == names(rows, lambda row: -row.time_us)
    assert click("time") == names(rows, lambda row: row.time_us)
    assert tab.locator("th[aria-sort=ascending]").all_text_contents() == ["time"]
    assert click("distance")[:25] == names(rows[:25], lambda row: -row.distance)
    tab.keyboard.press("Enter")  # those without a distance stay last
    assert column(tab, "operations")[:25] == names(rows[:25], lambda row: row.distance)
    tab.get_by_role("searchbox").fill("OP1")
    assert set(column(tab, "operations")) == {"op1", *(f"op1{n}" for n in range(10))}


@pytest.mark.parametrize("name", MARKUP)
def test_names_stay_text_even_without_the_pages_policy(visit, name):
    shape = """() => [...document.querySelectorAll("*:not(pre *)")].map(
        (it) => [it.tagName, ...it.getAttributeNames().filter((it) => it !== "data-tip")])"""
    for page, plain in zip(both(name), both()):
        tab = visit(page, bypass_csp=True)
        assert tab.evaluate(shape) == visit(plain).evaluate(shape)
        assert tab.title().startswith(name) and tab.locator("h1").text_content() == name
        assert tab.locator("td.code").first.text_content() == name
        tab.locator("circle").first.hover()
        tab.mouse.down()
        assert tab.locator("#tip").text_content().startswith(name)
        assert tab.locator("u").count() == 0
    assert tab.locator("pre").all_text_contents() == [f"{name}\n"] * 2


def test_a_trace_file_becomes_a_page(visit, tmp_path):
    names = [*MARKUP, "bell\a \u202eflip \ud800 half"]
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 99 * n, "dur": 90 - n}
        for n, name in enumerate(names)
    ]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    page = tmp_path / "page.html"
    result = CliRunner().invoke(app, ["profile", str(trace), "--json", "--html", str(page)])
    assert result.exit_code == 0, result.output
    tab = visit(page)
    assert column(tab, "operations") == [*MARKUP, r"bell\x07 \u202eflip \ud800 half"]
    assert tab.locator("h2").first.text_content() == "Findings"
    summaries = [finding["summary"] for finding in json.loads(result.stdout)["findings"]]
    assert tab.locator(".findings h3").all_text_contents() == summaries != []


def test_an_operation_at_its_bound_lies_on_the_roof(visit):
    rows = [
        operation("streams", 4000, 4e9, 4e9, bound="memory"),
        operation("multiplies", 3000, 3e11, 3e8, bound="compute"),
        operation("copies", 2000, 0, 2e9, bound="memory"),
        operation("tenth", 1000, 1e10, 1e7, bound="compute"),
        operation("uncounted", 500, None, 1e6),
    ]
    tab = visit(html.of_profile(ProfileReport("p", operations=rows, ceilings=CEILINGS)))
    dots = [centre(dot) for dot in tab.locator("circle").all()]
    slope = tab.locator(".slope").bounding_box()
    assert len(dots) == 4
    for x, y in (dots[0], dots[2]):
        height = (x - slope["x"]) / slope["width"] * slope["height"]
        assert y == pytest.approx(slope["y"] + slope["height"] - height, abs=2)
    assert dots[1][1] == pytest.approx(centre(tab.locator(".roof"))[1], abs=1)
    # 1,000 operations a byte at 10,000 GFLOP/s, read off the axes as a user would.
    x, y = (tab.locator("#roofline svg").get_by_text(it, exact=True) for it in ("1,000", "10,000"))
    assert dots[3] == pytest.approx((centre(x.last)[0], centre(y.first)[1]), abs=2)


def test_the_timeline_is_to_scale_and_zooms(visit):
    tab = visit(html.of_profile(profiled()))
    view, bar = (tab.locator(f".timeline {part}") for part in (".scroll", "rect"))
    whole, box = view.bounding_box(), bar.bounding_box()
    assert box["x"] - whole["x"] == pytest.approx(whole["width"] / 4, abs=1)
    assert box["width"] == pytest.approx(whole["width"] / 2, abs=1)
    tab.get_by_role("slider").fill("4")
    assert bar.bounding_box()["width"] == pytest.approx(2 * whole["width"], abs=4)
    assert centre(bar)[0] == pytest.approx(centre(view)[0], abs=2)


def test_both_pages_fit_a_phone_and_follow_the_colour_scheme(visit):
    for page in both("a_long_name_" * 20):
        tab, backgrounds = visit(page, viewport={"width": 340, "height": 700}), []
        assert tab.evaluate("document.documentElement.scrollWidth") <= 340
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            colour = tab.evaluate("getComputedStyle(document.body).backgroundColor")
            backgrounds.append(sum(map(int, colour[4:-1].split(","))) / 3)
        assert backgrounds[0] > 220 and backgrounds[1] < 40


def test_optimize_shows_before_and_after(visit):
    tab = visit(html.of_optimize(optimized("ours")))
    assert "4.50×" in tab.locator(".verdict").text_content()
    assert tab.locator("dd").all_text_contents() == ["9.00 → 2.00 ms", "1.0 GiB → 1.0 MiB"]
    before, after = (bar.bounding_box()["width"] for bar in tab.locator(".bar rect").all())
    assert before / after == pytest.approx(4.5, rel=0.01)
    tab.get_by_role("button", name="vs eager").click()
    assert column(tab, "plans") == ["ours", "eager", "torch.compile"]


def test_records_with_little_in_them_still_give_a_page():
    assert "Nothing that was recorded" in html.of_profile(ProfileReport("p"))
    empty = RankRecord(0, timeline=Timeline(0, [Lane("idle", [])]))
    rows = [operation("instant", 0, 0, 0, distance=math.inf)]
    assert "instant" in html.of_profile(ProfileReport("p", None, [], [empty], rows, CEILINGS))
    report = optimized()
    for chosen, words in ((None, "No plan was verified"), ("eager", "which is kept")):
        report.chosen = chosen
        assert words in html.of_optimize(report, {"Before": ProfileReport("p")})


def test_a_huge_table_keeps_its_longest_rows_and_says_so():
    rows = [operation(f"op{n}_", n + 1, 1, 1) for n in range(tables.MOST_ROWS + 5)]
    page = html.of_profile(ProfileReport("p", operations=rows, ceilings=CEILINGS))
    assert "And 5 more" in page and "op5_" in page and "op4_" not in page


@pytest.mark.parametrize("command", ["profile", "optimize"])
@pytest.mark.parametrize(
    ("name", "message"),
    [("trace.json", "has to end in .html"), ("no/page.html", "there is no folder")],
)
def test_a_page_that_cannot_be_written_is_refused_first(tmp_path, command, name, message):
    result = CliRunner().invoke(app, [command, "absent.py", "--html", str(tmp_path / name)])
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--training"]])
def test_both_commands_draw_a_program(request, tmp_path, device, mode):
    """Machines with a GPU seldom have a browser, so the markup itself is read."""

    def run(*command):
        page = tmp_path / f"{command[0]}.html"
        given = ["causal", "--small", "--device", device, "--json", "--html", str(page), *mode]
        result = CliRunner().invoke(app, [*command, *given])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout), page.read_text("utf-8")

    def texts(markup, pattern):
        return [unescape(re.sub("<.*?>", "", x)) for x in re.findall(pattern, markup, re.DOTALL)]

    def section(markup, name):
        return re.search(f'id="{name}".*?</section>', markup, re.DOTALL)[0]

    found, page = run("profile")
    shown = texts(section(page, "operations"), r"<tr[^>]*>\s*<td[^>]*>(.*?)</td>")
    assert sorted(shown) == sorted(row["name"] for row in found["operations"])
    assert section(page, "roofline").count("<circle") > 3
    found, page = run("optimize", "--plans", "warpsmith")
    plan = next(plan for plan in found["plans"] if plan["name"] == "warpsmith")
    names = [kernel["name"] for it in plan["regions"] for kernel in it["kernels"]]
    sources = zip(names, texts(page, "<pre.*?</pre>"), strict=True)
    assert names and all(f"def {name}(" in source for name, source in sources)
    sides = section(page, "roofline").split("<h3")[1:]
    assert len(sides) == 2 and all("<circle" in side for side in sides)
    assert texts(section(page, "timeline"), "<h3.*?</h3>") == ["Before: eager", "After: warpsmith"]
    if device == "cpu":
        for name in ("profile", "optimize"):
            tab = request.getfixturevalue("visit")(tmp_path / f"{name}.html")
            assert tab.locator("#roofline circle:visible").count() > 3
