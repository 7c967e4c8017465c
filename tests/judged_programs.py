"""Small problems in KernelBench's form, and a way to write solutions to them in a few lines."""

import textwrap

from warpsmith.kernelbench.problems import Problem

_HEAD = "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"


def _module(name, forward, init, top):
    def body(text):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), " " * 8)

    return (
        f"{_HEAD}{textwrap.dedent(top)}\n\nclass {name}(nn.Module):\n"
        f"    def __init__(self, width):\n        super().__init__()\n{body(init)}\n\n"
        f"    def forward(self, x):\n{body(forward)}\n"
    )


def problem(forward, init="", inputs="torch.rand(batch, width)", batch=24, width=40, id=1):
    code = _module("Model", forward, init, "") + (
        f"\nbatch = {batch}\nwidth = {width}\n\ndef get_inputs():\n    return [{inputs}]\n\n"
        "def get_init_inputs():\n    return [width]\n"
    )
    return Problem(1, id, f"{id}_Small.py", code)


def solution(forward, init="", top=""):
    return _module("ModelNew", forward, init, top)


LAYER = "self.fc = nn.Linear(width, width)"
LAYERS = "self.a = nn.Linear(width, width)\nself.b = nn.Linear(width, width)"
NORM = "self.norm = nn.BatchNorm1d(width)"
RELU = problem("return torch.relu(x)")
TANH = problem("return torch.tanh(x)")
LINEAR = problem("return self.fc(x)", LAYER)
MLP = problem("return self.b(torch.relu(self.a(x)))", LAYERS)
BATCH_NORM = problem("return self.norm(x)", NORM)
TINY = problem("return torch.softmax(x, 1) / 1000")

TRITON_RELU = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 256})], key=["n"])
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.maximum(tl.load(x + at, at < n), 0.0), at < n)

def relu(x, n):
    assert x.is_cuda
    y = torch.empty(x.shape, device="cuda")
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
    return y
"""

CUDA_RELU = '''
from torch.utils.cpp_extension import load_inline

extension = load_inline(
    "relu",
    "torch::Tensor relu(torch::Tensor x);",
    """
    __global__ void kernel(const float* x, float* y, long n) {
        long at = blockIdx.x * 256L + threadIdx.x;
        if (at < n) y[at] = fmaxf(x[at], 0.0f);
    }
    torch::Tensor relu(torch::Tensor x) {
        auto y = torch::empty_like(x);
        long n = x.numel();
        kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
        return y;
    }
    """,
    functions=["relu"],
)
'''
