"""What a user is told about wrong math, and the spellings that are not wrong."""

import pytest
import torch

from warpsmith import InputError
from warpsmith.compiler.kernel import kernel


def test_a_mistake_has_its_line_caret_cause_and_fix():
    with pytest.raises(InputError) as caught:
        kernel("# rows\r\n\tA[i] = 2 × X[i]\r\n\tY[i] = (A[i] −\r\n\t\texpp(µ[i]))\r\n")
    assert str(caught.value) == (
        "line 4: there is no function expp\n    expp(µ[i]))\n    ^\nfix: did you mean exp?"
    )


def test_mismatched_shapes_name_the_index_and_both_sizes():
    with pytest.raises(InputError) as caught:
        kernel("C[i,j] = sum[k](A[i,k] * B[k,j])")(A=torch.ones(2, 3), B=torch.ones(4, 5))
    assert str(caught.value).splitlines()[:3] == [
        "line 1: index k has size 3 in A (dimension 1) but 4 in B (dimension 0)",
        "    C[i,j] = sum[k](A[i,k] * B[k,j])",
        "                               ^",
    ]


def complaint(action):
    """The message, and the text from the caret on."""
    with pytest.raises(InputError) as caught:
        action()
    _, line, caret, fix = str(caught.value).splitlines()
    assert fix.startswith("fix: ")
    return str(caught.value), line[caret.index("^") :]


@pytest.mark.parametrize(
    ("text", "words", "at"),
    [
        ("Y[i] = A[i,j]", "index j is neither on the left side nor reduced", "j]"),
        ("Z[j] = X[j]; Y[i] = Z[i] * j", "index j is neither", "j"),
        ("Y[i] = exp(X[i]", "this '(' is never closed", "(X"),
        ("Y[i] = X[i)", "this ')' closes a '['", ")"),
        ("Y[i] = 2 X[i]", "missing operator", "X[i]"),
        ("Y[i] X[i]", "this line has no '='", "Y"),
        ("Y[i] += X[i]", "there is no '+='", "="),
        ("Y[i+1] = X[i]", "only the name of an index", "i+1"),
        ("Y[i] = sum[i](X[i])", "index i is already in use", "i](X"),
        ("Y[i] = X[i]\nY[i] = X[i]", "Y is already defined on line 1", "Y"),
        ("Y[i] = Y[i] + 1", "Y is read before line 1 has defined it", "Y[i] +"),
        ("Y[i] = X[i] + X[i,i]", "X has 2 subscripts here, but 1 on line 1", "X[i,i]"),
        ("Y = sum(X)", "sum needs the index to reduce over", "sum"),
        ("Y = prod[i](X[i])", "prod is not a reduction", "prod"),
        ("Y[i] = where(X[i] > 0, 1)", "where takes 3 arguments, not 2", "where"),
        ("Y[i] = X[i] ^ 2", "write ** for a power", "X[i]"),
        ("Y[i] = X[i] * 0,5", "write decimals with a point", "X[i]"),
        ("Y[i] = lambda * X[i]", "line 1", ""),
        ("Y[i] = where(i < 3 & i > 1, X[i], 0)", "bind tighter than a comparison", "3 & i"),
        ("Y[i] = torch.exp(X[i])", "there are no methods or modules", "torch"),
        ("Y[i] = X[i][0]", "write X[i,j], not X[i][j]", "X[i][0]"),
        ("Y[i] = X[i] / size(n)", "there is no index n", "n)"),
        ("Y[i,j] = X[i]", "nothing says how far index j runs", "j]"),
        ("Y[i] = __import__('os')", "there is no function __import__", "__import__"),
        ("Y[i] = " + "(" * 33 + "X[i]" + ")" * 33, "the limit of 32", "(X"),
        ("Y[i] = X[i]" + " + 1" * 200, "the limit of 100", ""),
        ("Y[i] = " + "-" * 30_000 + "X[i]", "the limit of 100", ""),
        ("a0 = x\n" + "".join(f"a{n + 1} = a{n} * a{n}\n" for n in range(40)), "of 4,096", "a11"),
        ("".join(f"Y{n}[i] = X[i]\n" for n in range(300)), "the limit of 256 lines", "Y256"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_in_the_text(text, words, at):
    message, rest = complaint(lambda: kernel(text))
    assert words in message
    assert rest.startswith(at)


@pytest.mark.parametrize(
    ("text", "words", "at"),
    [
        ("Y[i] = X[i+1] - X[i]", "reaches 5, outside dimension 0 of X, whose size is 5", "i+1"),
        ("Y[i] = X[i] * X[-1]", "reaches -1", "-1"),
        ("Y[i] = X[i] + where(i > 0, X[i-2], 0)", "reaches -1", "i-2"),
        ("Y[i] = X[i] + where(X[i] > 0, X[i-1], 0)", "reaches -1", "i-1"),
        ("Y[i] = X[i % 3]", "nothing says how far index i runs", "i]"),
        ("Y[i] = X[i + 9]", "index i would have size -4", "i]"),
        ("Y[i] = X[i] * X[i / 2]", "this subscript is float32, not an integer", "i / 2"),
        ("Y[i] = X[i] * X[i // (size(i) - 5)]", "this divisor is 0", "size"),
        ("Y[i] = where(X[i], 1, 0)", "the condition is float32, not bool", "X[i]"),
        ("Y[i] = X[i] & 1", "need booleans or integers", "X[i]"),
        ("size(i) = X[0]; Y[i] = X[i]", "a size has to be an integer", "X[0]"),
        ("Y[i] = X[i] * eps", "eps is not defined, and was not passed", "eps"),
        ("Y[i,j] = X[i,j]", "X has shape (5,), but is read as 2-dimensional", "X[i,j]"),
        ("size(k) = 0; Y = max[k](X[k])", "max over no elements", "max"),
    ],
)
def test_mistakes_that_show_with_the_arguments(text, words, at):
    message, rest = complaint(lambda: kernel(text)(X=torch.ones(5)))
    assert words in message
    assert rest.startswith(at)


def test_bounds_are_checked_for_each_shape_and_in_the_reference():
    made = kernel("Y[i] = W[i] * X[2 * i]")
    for run in (made, made.reference, torch.compile(made.reference, backend="eager")):
        assert run(W=torch.ones(3), X=torch.arange(5.0)).tolist() == [0, 2, 4]
        with pytest.raises(InputError, match="reaches 6"):
            run(W=torch.ones(4), X=torch.arange(5.0))


def test_a_guard_is_proved_without_visiting_every_element():
    big = torch.empty(2**20, device="meta")
    text = "Y[i] = sum[j](where(j <= i, B[i - j], 0) * X[j] * X[i])"
    assert kernel(text).program(B=big, X=big)[0].outputs[0].name == "Y"
    with pytest.raises(InputError, match="may fall outside"):
        kernel(text.replace("j <= i", "j <= i + 1")).program(B=big, X=big)


def test_wrong_calls():
    made, x = kernel("Y[i] = X[i] + Z[i]"), torch.ones(2)
    for call, words in [
        (lambda: made(x, x), r"by name: \(X=..., Z=...\)"),
        (lambda: made(X=x, Z=x, W=x), "unexpected argument W: this kernel takes X, Z"),
        (lambda: made(X=x, Z=[1, 2]), "Z is of type list"),
        (lambda: made(X=x, Z=x.to("meta")), "X is on cpu but Z is on meta"),
        (lambda: made(X=x, Z=x.cfloat()), "complex64"),
        (lambda: kernel("# nothing\n"), "is empty"),
        (lambda: kernel("#" * 70_000), "limit of 65,536 characters"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


CLEAN = "D[i] = X[i] - 1\nY[i] = where(D[i] <= 2, D[i] * 3, -inf)\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        *(CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("*", "×").encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t").replace("Y", "\t  Y"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("\n", "  # it's (a [comment = 1\n\n"),
        CLEAN.replace("-", "−").replace("*", "×").replace("<=", "≤").replace("inf", "∞"),
        CLEAN.replace(", ", ",  # why\n      "),
        CLEAN.replace(" - ", " \\\n - "),
        CLEAN.replace(" - ", " -\n"),
        CLEAN.replace(" - ", "\n    - "),
        CLEAN.replace("\n", ";"),
    ],
)
def test_untidy_text_reads_as_the_clean_one(text):
    assert kernel(text).reference(X=torch.tensor([0.0, 3, 4])).tolist() == [-3, 6, -torch.inf]
