"""What a model is told, and how its solution is read from the reply.

Each prompt stands alone: the task, a line for each earlier turn, the best solution and the last
one. Its length therefore hardly grows with the number of turns.
"""

import re
import textwrap
from dataclasses import dataclass

from warpsmith.base.errors import InputError
from warpsmith.kernelbench.endpoint import Messages
from warpsmith.kernelbench.problems import Problem
from warpsmith.kernelbench.transcript import Transcript, Turn
from warpsmith.kernelbench.verdict import PRECISIONS, Rules, Verdict
from warpsmith.report.terminal import milliseconds

_LONGEST_DETAIL = 4000  # characters
_FENCED = re.compile(r"(`{3,})[^`\n]*\n(.*?)(?:^[ \t]*\1`*[ \t]*$|\1\s*\Z|\Z)", re.S | re.M)
_SOLUTION = re.compile(r"^(class +ModelNew\b|ModelNew *=)", re.M)

EXAMPLE_PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x, y):
        return (x - y) ** 2


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(8, 300), torch.randn(8, 300)]
"""

_TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def squared_gap(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gap = tl.load(x + at, mask=inside) - tl.load(y + at, mask=inside)
    tl.store(out + at, gap * gap, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        x, y = x.contiguous(), y.contiguous()
        out = torch.empty_like(x)
        squared_gap[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)
        return out
"""

_CUDA = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <c10/cuda/CUDAStream.h>

__global__ void kernel(const float* x, const float* y, float* out, int64_t count) {
  int64_t at = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at < count) out[at] = (x[at] - y[at]) * (x[at] - y[at]);
}

torch::Tensor squared_gap(torch::Tensor x, torch::Tensor y) {
  auto out = torch::empty_like(x);
  kernel<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}
"""
DECLARED = "torch::Tensor squared_gap(torch::Tensor x, torch::Tensor y);"
extension = load_inline("squared_gap", DECLARED, SOURCE, functions=["squared_gap"])


class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        return extension.squared_gap(x.contiguous(), y.contiguous())
'''

_PYTORCH = """\
import torch


class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        return (x - y).square_()
"""

LANGUAGES = {
    "triton": ("Triton kernels", _TRITON),
    "cuda": ("CUDA C++ kernels, built by torch.utils.cpp_extension.load_inline", _CUDA),
    "pytorch": ("plain PyTorch operations", _PYTORCH),
}

_SYSTEM = (
    "You make PyTorch modules faster without changing what they compute. Answer with one complete "
    "Python file, in one fenced code block, that defines `class ModelNew(torch.nn.Module)`."
)
_CHECKS = {
    "strict": (
        "Keep the names and shapes of its parameters and buffers. The judge changes their values, "
        "draws signed inputs at several scales, and compares your error against float64 with "
        "PyTorch's own, so keep the precision. Leave inputs and weights unchanged, return new "
        "tensors, and keep no results between calls."
    ),
    "compatible": (
        "Create its parameters in the same order and in the same way, since the two modules' "
        "weights match only through the random seed. Outputs are compared by torch.allclose."
    ),
}


@dataclass(frozen=True)
class Task:
    language: str = "triton"
    hint: str = ""  # the user's own words, such as the GPU's name

    def __post_init__(self) -> None:
        if self.language not in LANGUAGES:
            raise InputError(
                f"the language is one of {', '.join(LANGUAGES)}, not {self.language!r}"
            )


def prompt(problem: Problem, transcript: Transcript, task: Task, rules: Rules) -> Messages:
    means, example = LANGUAGES[task.language]
    parts = [
        f"An example. This module:\n{_fenced(EXAMPLE_PROBLEM)}\nbecomes:\n{_fenced(example)}",
        f"Your module:\n{_fenced(problem.code)}",
        f"Write `ModelNew` with {means}. Its constructor and `forward` take the same arguments as "
        f"`Model`'s. Floats are {PRECISIONS[rules.precision]}. {_CHECKS[rules.protocol]}",
        "Gradients are checked too, so it needs a backward pass." * rules.gradients,
        f"At least {rules.min_own_share:.0%} of its GPU time must be in your own kernels."
        * (rules.min_own_share > 0),
        task.hint,
        *_history(transcript),
    ]
    user = "\n\n".join(filter(None, parts))
    return [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": user}]


def _history(transcript: Transcript) -> list[str]:
    if not transcript.turns:
        return []
    *earlier, last = transcript.turns
    best, parts = transcript.best(), []
    if earlier:
        lines = (f"{at}. {summary(turn)}" for at, turn in enumerate(earlier, 1))
        parts.append("Earlier attempts:\n" + "\n".join(lines))
    if best and best.correct and not best.holds(last.code):
        parts += [f"The best correct solution so far:\n{_fenced(best.code)}", _feedback(best)]
    if last.code:
        which = "Your last attempt" if last.reply else "A solution to start from"
        parts += [f"{which}:\n{_fenced(last.code)}", _feedback(last)]
    else:
        parts.append("Your last reply held no code block.")
    if last.reply and last.reply.cut_off:
        parts.append("That reply was cut off at the limit on its tokens: write less.")
    goal = "Keep it correct and make it faster." if last.correct else "Fix it."
    return [*parts, f"{goal} Answer with the whole file."]


def summary(turn: Turn) -> str:
    """One line."""
    verdict = turn.verdict
    if verdict is None:
        return "not judged yet"
    if verdict.runtime:
        return f"correct, {milliseconds(verdict.runtime.mean)} ms{_ratios(verdict)}"
    if verdict.correct and turn.profile and turn.profile.step_ms:
        return f"correct, {milliseconds(turn.profile.step_ms)} ms on a CPU, with no GPU timing"
    return "correct, with no GPU timing" if verdict.correct else verdict.reason


def _ratios(verdict: Verdict) -> str:
    peers = (("eager", verdict.eager), ("torch.compile", verdict.torch_compile))
    return "".join(
        f", {stats.mean / verdict.runtime.mean:.2f}x the speed of {name}"
        for name, stats in peers
        if stats and verdict.runtime
    )


def _feedback(turn: Turn) -> str:
    assert turn.verdict is not None
    lines = [f"The judge's verdict ({turn.verdict.device}): {summary(turn)}."]
    if turn.verdict.detail:
        lines.append(_fenced(_clipped(turn.verdict.detail), "text"))
    if turn.verdict.own_share is not None:
        lines.append(f"{turn.verdict.own_share:.0%} of its GPU time is in its own kernels.")
    if turn.profile and turn.profile.findings:
        lines += ["The profiler found:", *(f"- {_clipped(it)}" for it in turn.profile.findings)]
    return "\n".join(lines)


def _clipped(text: str) -> str:
    """A compiler puts the cause first and Python puts it last, so both ends stay."""
    half = _LONGEST_DETAIL // 2
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:half]}\n[...]\n{text[-half:]}"


def _fenced(text: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def extract(reply: str) -> str:
    """The last block that defines ModelNew, or else the longest. Empty if there is no code."""
    text = re.sub(r"\r\n?", "\n", reply).rpartition("</think>")[2]
    blocks = [textwrap.dedent(found[2]) for found in _FENCED.finditer(text)]
    defining = [block for block in blocks or [text] if _SOLUTION.search(block)]
    code = (defining[-1] if defining else max(blocks, key=len, default="")).strip()
    return code and f"{code}\n"
