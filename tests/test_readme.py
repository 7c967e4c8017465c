"""The README's example runs as printed."""

import re
from pathlib import Path

import torch


def test_the_example_runs():
    text = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    q, k, v = (names[name] for name in "qkv")
    torch.testing.assert_close(names["fast"](q, k, v), names["attend"](q, k, v))
    assert torch.equal(names["labels"], torch.cdist(q[0, 0].double(), k[0, 0].double()).argmin(-1))
