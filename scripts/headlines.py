"""Rewrite the README's figures, from the saved results that docs/benchmarks.md shows."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from figures import ROOT, latest, ratio, replaced, saved_runs
from kernelbench_figures import results_of, saved_rows

from warpsmith.base.errors import InputError
from warpsmith.bench.records import Row
from warpsmith.bench.suite import GROUPS
from warpsmith.kernelbench import score
from warpsmith.report.terminal import markdown_table

PEERS = {"inductor": "`torch.compile`", "flex": "FlexAttention", "cudnn": "cuDNN"}
PROGRAMS = {
    "t5_enc_b8_s2048": "T5 encoder, whole model",
    "gemma2_4l_b2_s4096": "Gemma 2, four layers",
    "softcap_gqa": "Attention with a soft cap and shared heads",
    "window_sinks": "Attention with a window and sinks",
    "causal": "Causal attention",
    "attention": "Unmasked attention",
    "bert_b1_s128": 'BERT at batch 1 ({graphed} of `mode="reduce-overhead"`)',
    "resnet18_b1": "ResNet-18 at batch 1 ({graphed} of that mode)",
    "nearest_centroid": "Nearest centroid",
    "depthwise_causal": "Causal depthwise convolution with SiLU",
    "convnext_t_b128_train": "Training: ConvNeXt, in {memory:.0%} of the memory",
    "gpt2_b16_s1024_train": "Training: GPT-2, in {memory:.0%} of the memory",
    "gemma2_4l_b2_s4096_train": "Training: Gemma 2, four layers, in {memory:.0%} of the memory",
    "softcap_gqa_train": "Training: attention with a soft cap and shared heads",
    "causal_train": "Training: causal attention",
    "linear_cross_entropy_train": "Training: a linear layer with its loss, in {memory:.0%} of the memory",  # noqa: E501
}
SUITES = {
    "held_out": "Ten public models that were fixed beforehand, three of them in training",
    "architectures": "Eight other architectures",
}


def times(row: Row, peer: str) -> str:
    return f"{found}x" if (found := ratio(row, peer)) else ""


def span(rows: Sequence[Row], compiled: bool) -> str:
    """Over eager, or over the fastest peer that `torch.compile` made."""
    found = [
        min(e.speedup for e in row.entries if e.speedup and (e.name != "eager") == compiled)
        for row in rows
    ]
    return f"{min(found):.2f}x to {max(found):.2f}x"


def programs(rows: Mapping[str, Row]) -> str:
    lines = [["Plain PyTorch program", *PEERS.values()]]
    for name, title in PROGRAMS.items():
        row = rows[name]
        facts = {"graphed": times(row, "reduce-overhead"), "memory": row.memory_ratio("inductor")}
        lines.append([title.format(**facts), *(times(row, peer) for peer in PEERS)])
    return markdown_table(lines)


def suites(rows: Mapping[str, Row]) -> str:
    lines = [["Suite", "`torch.compile`", "Eager"]]
    for group, title in SUITES.items():
        own = [rows[name] for name in GROUPS[group]]
        lines.append([title, span(own, compiled=True), span(own, compiled=False)])
    scores = score.score(results_of(saved_rows(ROOT / "docs" / "kernelbench.csv"))).scores
    whole = next(each for each in scores if score.title(each) == "all")
    title = f"KernelBench in float32, {whole.correct} of {whole.problems} correct: geometric mean"
    means = (whole.speed[peer].geometric_mean for peer in ("torch_compile", "eager"))
    lines.append([title, *(f"{mean:.2f}x" for mean in means)])
    title = "Small operations whose shapes keep changing, inside `warpsmith.resident()`"
    lines.append([title, "", times(rows["resident"], "eager")])
    trees = (
        f"XGBoost's trees predict {rows['xgboost_trees'].speedup:.0f} times faster than on that "
        "machine's cores, copies included."
    )
    return f"{markdown_table(lines)}\n\n{trees}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=ROOT / "README.md")
    path = parser.parse_args(arguments).page
    try:
        runs = [run for run in saved_runs() if not run.on_cpu]
        rows = {row.name: row for row, _ in latest(runs, lambda report: report.rows)}
        suited = (name for group in SUITES for name in GROUPS[group])
        for name in (*PROGRAMS, *suited, "resident", "xgboost_trees"):
            if name not in rows or not rows[name].passed:
                raise InputError(f"the saved results hold no passing run of {name}")
        page = replaced(path.read_text("utf-8"), "programs", programs(rows))
        path.write_text(replaced(page, "suites", suites(rows)), "utf-8")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Rewrote the figures in {path}")


if __name__ == "__main__":
    main()
