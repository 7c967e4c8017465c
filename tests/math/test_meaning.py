"""Each piece of the notation against PyTorch written by hand: the IR, the reference, the kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

from warpsmith.compiler.ir.evaluate import evaluate
from warpsmith.compiler.kernel import kernel
from warpsmith.compiler.listing import list_program
from warpsmith.compiler.options import Options
from warpsmith.measure.devices import named
from warpsmith.measure.memory import peak_bytes

ATTENTION = """
    S[b,h,i,j] = sum[d](Q[b,h,i,d] * K[b,h,j,d]) / sqrt(size(d))
    T[b,h,i,j] = where(j <= i, S[b,h,i,j], -inf)
    M[b,h,i]   = max[j](T[b,h,i,j])
    E[b,h,i,j] = exp(T[b,h,i,j] - M[b,h,i])
    Z[b,h,i]   = sum[j](E[b,h,i,j])
    O[b,h,i,e] = sum[j](E[b,h,i,j] / Z[b,h,i] * V[b,h,j,e])
"""


def arguments(dtype=torch.float32, device="cpu"):
    shapes = {"A": (5, 7), "B": (7, 6), "C": (5, 7), "X": (11,), "W": (3,), "P": (2, 3, 9)}
    shapes |= {"Q": (2, 4, 9, 8), "K": (2, 4, 9, 8), "V": (2, 4, 9, 5), "G": (2, 2, 9, 8)}
    shapes |= {"U": (4, 3, 2)}
    made = {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    made["T"] = torch.tensor([6, 0, 3, 3, 1], device=device)
    made["I"] = torch.tensor([6, -100, 3, -100, 1], dtype=torch.int32, device=device)
    made["M"] = torch.rand(5, 7, device=device) > 0.4
    return made | {"scale": 0.3, "window": 3, "shift": -2}


def band(A, window):
    return A.tril().triu(1 - window)


def picked(A, I):
    return -F.nll_loss(A, I.long(), reduction="none")


CASES = {
    ATTENTION: lambda Q, K, V: F.scaled_dot_product_attention(Q, K, V, is_causal=True),
    "Y[i,j] = sum[k](A[i,k] * B[k,j])": lambda A, B: A @ B,
    "Y[j,i] = A[i,j]": lambda A: A.T,
    "Y = sum[i,j](A[i,j])": lambda A: A.sum(),
    "Y = mean[i,j](A[i,j] * C[i,j])": lambda A, C: (A * C).mean(),
    "Y = max[i](min[j](A[i,j]))": lambda A: A.amin(1).amax(),
    "Y[i] = argmin[j](A[i,j])": lambda A: A.argmin(1),
    "Y[b] = argmax[i,c](P[b,c,i])": lambda P: P.transpose(1, 2).flatten(1).argmax(1),
    "L[i] = min[j](A[i,j]); H[i] = max[j](A[i,j])": lambda A: (A.amin(1), A.amax(1)),
    "Y[i] = mean[j]((A[i,j] - mean[k](A[i,k])) ** 2)": lambda A: A.var(1, correction=0),
    "Y[i] = log(sum[j](exp(A[i,j])))": lambda A: A.logsumexp(1),
    "Y[i] = sum[j](M[i,j])": lambda M: M.sum(1),
    "Y[i] = max[j](M[i,j])": lambda M: M.any(1),
    "Y[i] = sum[j](M[i,j] * A[i,j] / 2)": lambda M, A: (M * A / 2).sum(1),
    "Y[i] = sum[j](where(j <= i, X[j], 0)); size(i) = size(j)": lambda X: X.cumsum(0),
    "H[i,j] = sum[k](A[i,k] * B[k,j]); Y[i,j] = sum[k](H[i,k] * B[j,k])": lambda A, B: A @ B @ B.T,
    "Y[i,l] = sum[j,k](A[i,j] * B[j,k] * B[l,k])": lambda A, B: A @ B @ B.T,
    "Y[i] = sum[k](X[i + k] * W[k])": lambda X, W: F.conv1d(X[None], W[None, None])[0],
    "Y[b,o,i] = sum[c,k](P[b,c,2*i+k] * U[o,c,k])": lambda P, U: F.conv1d(P, U, stride=2),
    "size(i) = size(X, 0)\n"
    "Y[i] = sum[k](where(0 <= i+k-1 < size(i), X[i+k-1], 0) * W[k])": lambda X, W: F.conv1d(
        X[None], W[None, None], padding=1
    )[0],
    "size(k) = 3; Y[i] = max[k](X[2*i + k])": lambda X: F.max_pool1d(X[None], 3, 2)[0],
    "size(i) = size(X, -1) - 1; Y[i] = X[i+1] - X[i]": lambda X: X.diff(),
    "Y[i] = X[i] - where(i == 0, 0, X[i-1])": lambda X: X - F.pad(X[:-1], (1, 0)),
    "Y[i] = X[i] * X[size(i) - 1 - i]": lambda X: X * X.flip(0),
    "Y[i] = X[i] * X[(i + shift) % size(i)]": lambda X, shift: X * X.roll(-shift),
    "Y[b,h,i,d] = Q[b,h,i,d] + G[b, h // (size(h) // size(G, 1)), i, d]": lambda Q, G: (
        Q + G.repeat_interleave(2, 1)
    ),
    "Y[i] = sum[k](A[i,k] * B[k,0])": lambda A, B: A @ B[:, 0],
    "Y[i] = sum[b,h](Q[b,h,i,0] * sum[d](K[b,h,i,d] * K[b,h,i,d]))": lambda Q, K: (
        Q[..., 0] * K.square().sum(-1)
    ).sum((0, 1)),
    "Y[i,j] = where(0 <= i - j < window, A[i,j], 0)": band,
    "Y[i,j] = where(not (j > i or i - j >= window), A[i,j], 0)": band,
    "Y[i,j] = A[i,j] if (j <= i) & ~(i - j >= window) else 0": band,
    "Y[i,j] = where(M[i,j] | (A[i,j] > 0), A[i,j], -inf)": lambda M, A: A.where(
        M | (A > 0), -math.inf
    ),
    "N[i,j] = j <= i; Y[i,j] = where(N[i,j], A[i,j], 0)": lambda A: A.tril(),
    "Y[i] = A[i, T[i]]": lambda A, T: A.gather(1, T[:, None])[:, 0],
    "Y[i,j] = B[T[i], j]": lambda B, T: B[T],
    "Y[i] = where(I[i] >= 0, A[i, I[i]], 0)": picked,
    "J[i] = argmax[j](A[i,j]); Y[i] = C[i, J[i]]": lambda A, C: C.gather(1, A.argmax(1, True))[
        :, 0
    ],
    "s = scale / sqrt(size(j)); Y[i,j] = s * A[i,j]": lambda scale, A: scale / math.sqrt(7) * A,
    "L = sum[i](X[i] ** 2); Y[i] = X[i] * L ** -0.5": lambda X: X / X.norm(),
    "Y[i] = X[i] ** 3 + 2 ** X[i] + abs(X[i]) ** 1.5 + X[i] ** -2": lambda X: (
        X**3 + 2**X + X.abs() ** 1.5 + X**-2
    ),
    "Y[i] = clamp(X[i], -0.5, scale) + max(X[i], 0, -X[i])": lambda X, scale: (
        X.clamp(-0.5, scale) + X.abs()
    ),
    "Y[i] = (T[i] - 4) // 3 + (T[i] - 4) % 3 + T[i] ** 2": lambda T: (
        (T - 4) // 3 + (T - 4) % 3 + T**2
    ),
    "Y[i] = T[i] / 2": lambda T: T / 2,
    "Y[i,j] = (1 - M[i,j]) * A[i,j]": lambda M, A: ~M * A,
    "Y[i] = float32(bfloat16(X[i]))": lambda X: X.bfloat16().float(),
    "Y[i] = int32(3 * X[i])": lambda X: (3 * X).int(),
}


def check(got, expected, **tolerance):
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, expected)), strict=True):
        torch.testing.assert_close(a, b, **tolerance)


def prepare(text, dtype=torch.float32, device="cpu"):
    made, every = kernel(text), arguments(dtype, device)
    given = {name: every[name] for name in made.inputs}
    return made, given, CASES[text](**given)


@pytest.mark.parametrize("text", CASES)
def test_ir_means_what_pytorch_does(text):
    made, given, expected = prepare(text, torch.float64)
    program, values = made.program(**given)
    tensors, integers = values[: len(program.inputs)], values[len(program.inputs) :]
    rest = [name for name in program.sizes() if name.startswith("p")]
    results = evaluate(program, tensors, dict(zip(rest, integers, strict=True)))
    check(tuple(r.to(t.dtype) for r, t in zip(results, program.outputs, strict=True)), expected)


@pytest.mark.parametrize("text", CASES)
def test_reference_means_what_pytorch_does(text):
    made, given, expected = prepare(text, torch.float64)
    check(made.reference(**given), expected)


@pytest.mark.parametrize("text", CASES)
def test_kernel_means_what_pytorch_does(text, device):
    made, given, expected = prepare(text, device=device)
    check(made(**given), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("text", [text for text in CASES if "float16" not in text])
def test_gradients_match_finite_differences(text):
    made, given, _ = prepare(text, torch.float64)
    names = [name for name, x in given.items() if getattr(x, "dtype", None) == torch.float64]

    def finite(*tensors):
        results = made(**given | dict(zip(names, tensors, strict=True)))
        results = results if isinstance(results, tuple) else (results,)
        return tuple(y.clamp(min=-1e3) for y in results)

    if names:
        inputs = [given[name].requires_grad_() for name in names]
        assert torch.autograd.gradcheck(finite, inputs, fast_mode=True)


FUNCTIONS = {
    **{
        name: getattr(torch, name)
        for name in "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh atan erf erfc abs "  # noqa: SIM905
        "floor ceil trunc round sigmoid relu square sign isnan".split()
    },
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus", "logsigmoid")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    x = torch.tensor([-800, -2.5, -0.3, 0, 0.5, 1.7, 800, math.nan], dtype=torch.float64)
    made, expected = kernel(f"Y[i] = {name}(X[i])"), FUNCTIONS[name](x)
    check(evaluate(*made.program(X=x))[0], expected, equal_nan=True)
    check(made.reference(x), expected, equal_nan=True)


TYPES = [torch.bool, torch.uint8, torch.int32, torch.int64]
TYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("X[i] + Z[i]", lambda x, z: x + z),
        ("X[i] * Z[0]", lambda x, z: x * z[0]),
        ("X[i] / Z[i] * 2.5", lambda x, z: x / z * 2.5),
        ("X[i] * 2 + exp(Z[0])", lambda x, z: x * 2 + z[0].exp()),
        ("where(Z[i] > 0, X[i], 0.5) + i", lambda x, z: x.where(z > 0, 0.5) + torch.arange(3)),
        ("X[i] * sum[j](Z[j])", lambda x, z: x * z.sum()),
    ],
)
def test_dtypes_promote_as_in_pytorch(text, function):
    made = kernel(f"Y[i] = {text}")
    for first in TYPES:
        for second in TYPES:
            x, z = torch.ones(3, dtype=first), torch.ones(3, dtype=second)
            expected = function(x, z).dtype
            assert made.program(X=x, Z=z)[0].outputs[0].dtype == expected, (first, second)
            assert made.reference(X=x, Z=z).dtype == expected, (first, second)


def test_statistics_stay_wide_and_products_may_be_narrow():
    made, given, _ = prepare(ATTENTION, torch.bfloat16)
    program = made.program(**given)[0]
    dtypes = {d.tensor.name: d.tensor.dtype for d in program.definitions}
    assert dtypes["M"] == dtypes["Z"] == torch.float32
    assert dtypes["E"] == dtypes["O"] == torch.bfloat16
    assert program.definitions[-1].body.value == ("sum", torch.bfloat16)


def test_a_new_length_is_the_same_program():
    made = kernel("Y[i] = sum[k](X[i + k] * W[k]) * window")
    first = made.program(X=torch.ones(9), W=torch.ones(3), window=4)[0]
    assert made.program(X=torch.ones(40), W=torch.ones(5), window=7)[0] is first


def test_numbers_may_change_between_calls():
    made, x = kernel("Y[i] = scale * X[i] + offset"), torch.randn(9)
    for scale, offset in [(0.5, 2), (0.25, -3), (1.5, 0), (0.5, 1), (2, 1.0), (True, 5)]:
        check(made(X=x, scale=scale, offset=offset), scale * x + offset)


def test_empty_and_single_elements():
    made = kernel("Y[i,j] = sum[k](A[i,k] * B[k,j])")
    for n, k, m in [(0, 3, 2), (2, 0, 3), (1, 1, 1), (3, 1, 2)]:
        a, b = torch.randn(n, k), torch.randn(k, m)
        check(made(A=a, B=b), a @ b)


def test_gradients():
    made, given, _ = prepare(ATTENTION, torch.float64)
    tensors = [tensor.requires_grad_() for tensor in given.values()]
    weight = torch.randn(2, 4, 9, 5, dtype=torch.float64)
    expected = torch.autograd.grad(CASES[ATTENTION](**given), tensors, weight)
    check(torch.autograd.grad(made(**given), tensors, weight), expected)


@pytest.mark.parametrize("bad", [7, -1])
def test_a_gather_does_not_wrap_or_clamp(bad):
    made, given = kernel("Y[i] = X[T[i]]"), {"X": torch.ones(7), "T": torch.tensor([0, bad])}
    with pytest.raises(IndexError):
        made.reference(**given)
    with pytest.raises(IndexError):
        evaluate(*made.program(**given))


@pytest.mark.parametrize("text", [ATTENTION, "Y[i] = sum[k](X[i + k] * W[k])", "Y[i] = A[i, T[i]]"])
def test_dynamo_traces_a_kernel_whole(text):
    made, given, expected = prepare(text)
    traced = torch.compile(lambda given: made(**given), backend="eager", fullgraph=True)
    check(traced(given), expected)


def test_the_reference_stores_no_more_than_plain_pytorch():
    q = torch.randn(1, 1, 128, 64)
    peak = peak_bytes(lambda: kernel(ATTENTION).reference(q, q, q), q.device)
    assert peak < 8 * 128 * 128 * 4  # an unsummed product would be 64 such matrices


def test_attention_is_one_pass():
    q = torch.empty(4, 16, 4096, 128, dtype=torch.bfloat16, device="meta")
    listing = list_program(*kernel(ATTENTION).program(Q=q, K=q, V=q), named("h100"))
    assert "computes 3 reductions" in listing.stages["derivation"]


@pytest.mark.parametrize("emitter", ["torch", "triton"])
@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("where(i < size(i) * 0.6, X[i], 0)", lambda x, n: x * (torch.arange(n) < n * 0.6)),
        ("X[i] + floor(size(i) * 0.7)", lambda x, n: x + math.floor(n * 0.7)),
        ("X[i] + int(size(i) * 0.7)", lambda x, n: x + int(n * 0.7)),
        ("X[i] + size(i) % 0.1", lambda x, n: x + n % 0.1),
        ("where(size(i) * 0.6 > 15, X[i], 0)", lambda x, n: x * (n * 0.6 > 15)),
    ],
)
def test_arithmetic_on_sizes_is_pythons(text, function, emitter, device):
    made = kernel(f"Y[i] = {text}", Options(emitter=emitter, tune_seconds=0))
    for n in (25, 90):  # in float32, 25 * 0.6 is above 15 and 90 * 0.7 is not below 63
        x = torch.randn(n)
        check(made(X=x.to(device)).cpu(), function(x, n))


def test_arithmetic_on_sizes_keeps_float64_out_of_the_kernel():
    made = kernel("Y[i] = where(i < size(i) * share, X[i], 0) / sqrt(size(i))")
    program = made.program(X=torch.empty(2500, device="meta"), share=0.6)
    listing = list_program(*program, named("h100"))
    assert [each.emitter for each in listing.kernels] == ["triton"]
    assert "tl.float64" not in listing.module
