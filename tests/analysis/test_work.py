"""Counted work, against sizes worked out by hand, real results and PyTorch's own counter."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from warpsmith.analysis import operands, operations, work
from warpsmith.analysis.advice import pytorch
from warpsmith.analysis.diagnose import diagnose_files
from warpsmith.measure.wide_forms import WIDE_FORMS

r = torch.randn
CPU = torch.profiler.ProfilerActivity.CPU


def count_dispatched(op, args, kwargs, result):
    if op.is_view:
        return work.Work(0, 0)
    rest = op._schema.arguments[len(args) :]
    given = operands.of_value([*args, *(kwargs.get(it.name, it.default_value) for it in rest)])
    old = {tensor.identity for tensor in operands.tensors(given)}
    new = [it for it in operands.tensors(operands.of_value(result)) if it.identity not in old]
    return work.count(op._schema.name, given, sum(tensor.bytes for tensor in new))


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.works = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten":
            self.works.append(count_dispatched(op, args, kwargs or {}, result))
        return result


def counted(function, *args):
    with Counting() as mode:
        function(*args)
    return sum(it.flops for it in mode.works), sum(it.bytes for it in mode.works)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


BY_HAND = {
    "views": (lambda x: x.T[1:].unsqueeze(0).expand(3, -1, -1), lambda: [r(8, 8)], 0),
    "a broadcast": (torch.add, lambda: [r(8, 16), r(16).expand(8, 16)], 4 * (128 + 16 + 128)),
    "an outer sum": (torch.add, lambda: [r(8, 1), r(16)], 4 * (8 + 16 + 128)),
    "one tensor twice": (lambda x: x * x, lambda: [r(100)], 800),
    "a slice": (lambda x: x[::4].exp(), lambda: [r(100)], 200),
    "windows": (lambda x: x.unfold(0, 10, 1).sum(1), lambda: [r(100)], 4 * (100 + 91)),
    "in place": (torch.Tensor.add_, lambda: [r(100), r(100)], 1200),
    "out=": (lambda x, y: torch.add(x, x, out=y), lambda: [r(100), r(100)], 800),
    "out= of one": (lambda x, y: torch.exp(x, out=y), lambda: [r(100), r(100)], 800),
    "a fill": (torch.Tensor.zero_, lambda: [r(100)], 400),
    "a copy": (torch.Tensor.copy_, lambda: [r(10, 10), r(10).half()], 400 + 20),
    "a lookup": (F.embedding, lambda: [ids(5), r(1000, 8)], 40 + 2 * 5 * 8 * 4),
    "a small table": (F.embedding, lambda: [ids(50), r(2, 8)], 400 + 64 + 50 * 8 * 4),
    "a gather": (lambda x, i: x.gather(1, i), lambda: [r(4, 1000), ids(4, 1)], 32 + 2 * 16),
    "indexing": (lambda x, i: x[i], lambda: [r(1000, 8), ids(5)], 40 + 2 * 160),
    "a scatter": (
        lambda x, i, y: x.index_add_(0, i, y),
        lambda: [r(1000, 8), ids(5), r(5, 8)],
        40 + 3 * 160,
    ),
    "a triangle": (torch.tril, lambda: [r(4, 6)], 4 * (10 + 24)),
    "the other": (lambda x: x.triu(1), lambda: [r(4, 6)], 4 * (14 + 24)),
    "beta=0": (lambda c, a: c.addmm(a, a.T, beta=0), lambda: [r(4, 4), r(4, 2)], 4 * (16 + 16)),
    "lists": (torch._foreach_add_, lambda: [[r(3), r(7)], [r(3), r(7)]], 120),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_bytes_by_hand_on_real_and_fake_tensors(name):
    function, make, expected = BY_HAND[name]
    assert counted(function, *make())[1] == pytest.approx(expected)
    with FakeTensorMode():
        assert counted(function, *make())[1] == pytest.approx(expected)


WHOLE = [
    (torch.add, r(3, 1, 5).half(), r(4, 1).bfloat16()),
    (torch.mul, ids(7), r(7).double()),
    (torch.div, ids(7), ids(7) + 1),
    (torch.lt, r(3, 4), r(4)),
    (torch.where, r(3, 4) > 0, r(4), r(3, 1)),
    (lambda x: x.to(torch.bfloat16), r(9)),
    (lambda x, y: torch.cat([x, y]), r(3, 2), r(5, 2).double()),
    (lambda x: x.sum((0, -1)), r(3, 4, 5)),
    (lambda x: x.sum(), r(3, 4) > 0),
    (lambda x: x.max(1), r(3, 4, 5)),
    (lambda x: x.argmax(0), r(3, 4, 5)),
    (lambda x: x.var(1), r(3, 4, 5)),
    (lambda x: torch.linalg.vector_norm(x, 2, 1), r(3, 4, 5)),
    (lambda x: x.softmax(1), r(3, 4, 5)),
    (F.mse_loss, r(3, 4), r(3, 4)),
    (lambda x, y: F.huber_loss(x, y, "none"), r(3, 4), r(3, 4)),
    (torch.bmm, r(2, 3, 4), r(2, 4, 5)),
    (torch.mv, r(3, 4), r(4)),
    (torch.addmm, r(5), r(3, 4), r(4, 5)),
    (lambda x, w, b: F.conv2d(x, w, b, 2, (1, 2), 2, 2), r(2, 4, 9, 11), r(6, 2, 3, 2), r(6)),
    (lambda x, w: F.conv_transpose1d(x, w, None, 3, 1, 2, 2), r(2, 4, 9), r(4, 3, 5)),
    (lambda x: F.max_pool2d(x, (3, 2), 2, 1, (2, 1), True, True), r(2, 3, 10, 5)),
    (lambda x: F.avg_pool3d(x, 2, (3, 2, 1), 1, ceil_mode=True), r(3, 5, 5, 6)),
    (lambda x: F.adaptive_max_pool2d(x, (3, 4), True), r(2, 3, 7, 6)),
    (lambda x: F.adaptive_avg_pool2d(x, (9, 4)), r(3, 7, 6)),
]


@pytest.mark.parametrize("case", WHOLE)
def test_results_are_as_large_as_the_real_ones(case):
    function, *args = case
    result = function(*args)
    results = result if isinstance(result, tuple) else [result]
    assert counted(function, *args)[1] == sum(it.nbytes for it in (*args, *results))


def step(function, *args):
    result = function(*args)
    torch.autograd.grad(result, args, torch.empty_like(result))


@pytest.mark.parametrize(
    "case",
    [
        (torch.matmul, r(2, 3, 4), r(2, 4, 5)),
        (lambda x, w: F.conv2d(x, w, None, 2, 1), r(2, 4, 9, 11), r(6, 4, 3, 2)),
        (lambda x, w: F.conv_transpose1d(x, w, None, 3), r(2, 4, 9), r(4, 3, 5)),
    ],
)
def test_operations_match_pytorchs_counter(case):
    function, *args = case
    args = [it.requires_grad_() for it in args]
    with FlopCounterMode(display=False) as theirs:
        step(function, *args)
    assert counted(step, function, *args)[0] == theirs.get_total_flops()


def test_depthwise_backward_is_twice_its_forward():
    args = r(2, 64, 32, requires_grad=True), r(64, 1, 5, requires_grad=True)
    flops, _ = counted(step, lambda x, w: F.conv1d(x, w, padding=2, groups=64), *args)
    assert flops == 3 * 2 * (2 * 64 * 32) * 5


def traced_flops(folder, word, function, *args):
    """Forward and backward, in the operations with this word, from a trace's recorded shapes."""
    with torch.profiler.profile(activities=[CPU], record_shapes=True) as profiler:
        function(*args)
    profiler.export_chrome_trace(str(folder / "trace.json"))
    # A wrapper in which the host happened to stall would pass for an operation of its own.
    with mock.patch.object(operations, "_OWN_WORK_US", math.inf):
        rows = [it for it in diagnose_files([folder]).operations if word in it.name]
    return [sum(it.flops for it in rows if ("backward" in it.name) == back) for back in (0, 1)]


# Each beside a mean over the same windows, none of which has padding.
POOLS = {
    "max_pool1d": ("avg_pool1d", (2, 11), (3, 2)),
    "max_pool2d": ("avg_pool2d", (1, 2, 7, 6), ((3, 2), (2, 1))),
    "max_pool3d": ("avg_pool3d", (2, 5, 4, 4), ([2],)),
    "adaptive_max_pool2d": ("adaptive_avg_pool2d", (1, 2, 7, 6), ((3, 4),)),
    "adaptive_max_pool3d": ("adaptive_avg_pool3d", (1, 1, 2, 6, 5), ((3, 4, 2),)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.slow] * ("3d" in it)) for it in POOLS]
)
def test_pooling_takes_an_operation_for_each_entry_of_its_jacobian(tmp_path, name):
    twin, shape, sizes = POOLS[name]
    x = r(shape, requires_grad=True)
    largest, mean = (lambda x, it=it: getattr(F, it)(x, *sizes) for it in (name, twin))
    chosen, taps = (
        int(torch.autograd.functional.jacobian(it, x).count_nonzero()) for it in (largest, mean)
    )
    assert traced_flops(tmp_path, "pool", step, mean, x) == [taps, taps]
    assert traced_flops(tmp_path, "pool", step, largest, x) == [taps, chosen]


def test_padded_pooling_has_the_taps_of_the_convolution_over_its_windows():
    x = r(2, 3, 9, 11)
    with FlopCounterMode(display=False) as theirs:
        F.conv2d(x, r(3, 1, 3, 2), None, 2, 1, 2, 3)
    assert 2 * counted(F.max_pool2d, x, (3, 2), 2, 1, 2)[0] == theirs.get_total_flops()


def test_fractional_pooling_has_whole_windows():
    x, samples = r(1, 2, 9, 9), torch.rand(1, 2, 2)
    pool = functools.partial(F.fractional_max_pool2d, x, (2, 3), (4, 5), _random_samples=samples)
    assert counted(pool) == (2 * 4 * 5 * 6, x.nbytes + samples.nbytes + 2 * 4 * 5 * (4 + 8))


def recurrent_step(layer, x, trains=True):
    """From a first state that wants its gradient, since the libraries always make that."""
    states = layer.num_layers * (1 + layer.bidirectional), x.shape[not layer.batch_first]
    widths = layer.proj_size or layer.hidden_size, layer.hidden_size
    h, c = (x.new_zeros(*states, width).requires_grad_() for width in widths)
    result = layer(x.requires_grad_(), (h, c) if layer.mode == "LSTM" else h)[0]
    if trains:
        result.backward(torch.ones_like(result))


def unrolled_flops(layer, x):
    """By PyTorch's counter. In float64 a CPU runs the products one by one."""
    totals = []
    for trains in (False, True):
        with FlopCounterMode(display=False) as theirs:
            recurrent_step(layer.double(), x.detach().double(), trains)
        totals.append(theirs.get_total_flops())
    return [totals[0], totals[1] - totals[0]]


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 6, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(5, 6, 3, proj_size=4, bidirectional=True),
    "gru": lambda: nn.GRU(5, 6, 2, bias=False),
    "tanh": lambda: nn.RNN(5, 6, bidirectional=True),
    "frozen": lambda: nn.GRU(5, 6).requires_grad_(False),
}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_cpus_lstm_has_the_products_of_its_steps(tmp_path):
    layer, x = RECURRENT["lstm"](), r(3, 4, 5)
    assert traced_flops(tmp_path, "rnn", recurrent_step, layer, x) == unrolled_flops(layer, x)


@pytest.mark.parametrize("name", RECURRENT)
def test_cudnns_layers_have_the_products_of_their_steps(name):
    layer, x = RECURRENT[name](), r(3, 4, 5, requires_grad=True)
    steps = pytorch.workload(layer, (x,), True, "none", fusion="estimate").plain.steps
    found = [it.operations for it in steps if it.name.startswith("_cudnn_rnn")]
    assert found == unrolled_flops(layer, x)


@pytest.mark.parametrize(("name", "mode"), [("lstm", 2), ("gru", 3)])
def test_miopens_layers_have_the_products_of_their_steps(name, mode):
    """Only an AMD card runs them, so the arguments are put in order by PyTorch's schemas."""
    layer, x = RECURRENT[name](), r(3, 4, 5, requires_grad=True)
    y, state = layer(x)
    hx, cx = state if name == "lstm" else (state, None)
    known = vars(layer) | {"input": x, "hx": hx, "cx": cx, "output": y, "grad_output": y}
    known |= {"mode": mode, "output_mask": [True] * 4}
    found = []
    for op in (torch.ops.aten.miopen_rnn.default, torch.ops.aten.miopen_rnn_backward.default):
        args = [known.get(it.name) for it in op._schema.arguments]
        found.append(count_dispatched(op, args, {}, ()).flops)
    assert found == unrolled_flops(layer, x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_gpus_trace_gives_the_products_of_a_recurrent_layer(tmp_path, name):
    layer, x = RECURRENT[name]().cuda(), r(3, 4, 5)
    found = traced_flops(tmp_path, "cudnn_rnn", recurrent_step, layer, x.cuda())
    assert found == unrolled_flops(layer.cpu(), x)


def test_causal_attention_counts_the_visible_pairs():
    q, k = r(2, 3, 6, 8), r(2, 3, 6, 8)
    flops, _ = counted(lambda: F.scaled_dot_product_attention(q, k, k, is_causal=True))
    assert flops == 2 * 3 * int(torch.ones(6, 6).tril().sum()) * 2 * (8 + 8)


@pytest.mark.parametrize(
    "dims, types",
    [
        ("text", ["float"]),
        ([[2, "x"], [3]], ["float", "float"]),
        ([[-2, 3], [3, 4]], ["float", "float"]),
        ([[2, 3]], [["float"]]),
        ([[], []], ["float", "float"]),
    ],
)
def test_garbled_shapes_are_not_counted(dims, types):
    assert work.count("aten::mm", operands.of_recorded(dims, types, 5, None)) is None


@pytest.mark.parametrize("dims", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_a_grouped_product_is_the_products_of_its_groups(dims):
    ends = None if dims == (3, 3) else torch.tensor([4, 12, 16], dtype=torch.int32)
    a, b = (r([3, 16, 16][-n:]) for n in dims)
    with FlopCounterMode(display=False) as spelled:
        result = WIDE_FORMS["_grouped_mm"](a, b, ends)
    moved = a.nbytes + b.nbytes + result.nbytes + (0 if ends is None else ends.nbytes)
    assert counted(lambda: F.grouped_mm(a, b, offs=ends)) == (spelled.get_total_flops(), moved)
