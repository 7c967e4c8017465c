"""What generated Triton kernels call. A kernel's file gets a copy of the functions that it uses."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Triton's integer division truncates.
    quotient = a // b
    return tl.where((a % b != 0) & ((a < 0) != (b < 0)), quotient - 1, quotient)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def float_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = libdevice.fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def float_floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # floor(a / b) is one too high where the quotient rounds up to a whole number.
    rest = libdevice.fmod(a, b)
    quotient = tl.div_rn(a - rest, b)
    quotient = tl.where((rest != 0) & ((rest < 0) != (b < 0)), quotient - 1, quotient)
    return tl.where(b == 0, tl.div_rn(a, b), libdevice.rint(quotient))


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    # Triton computes 0 - x, which loses the sign of a zero.
    return x * -1.0


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    # The hardware flushes subnormal results. Squaring reaches them in one instruction, where
    # `tl.exp` spends three on testing for them.
    root = tl.exp2(x * 0.7213475204444817)
    return root * root


@triton.jit
def over_positive(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Three instructions where a division takes seven: no root is small enough to need scaling.
    root = tl.rsqrt(b)
    return a * root * root


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    bits = tl.cast(x, tl.float32).to(tl.int32, bitcast=True)
    return tl.where(x == x, (bits + 4096 & -8192).to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def to_e5m2(x: tl.tensor) -> tl.tensor:
    # For values that the type holds. Triton's own conversion makes infinities finite.
    bits = tl.cast(x, tl.float16).to(tl.uint16, bitcast=True)
    return (bits >> 8).to(tl.uint8).to(tl.float8e5, bitcast=True)


@triton.jit
def fp8_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # FP8 instructions take 32 terms at least, and Hopper's sum them with about 14 bits: their
    # sums move to float32 after 128 terms at most.
    if a.shape[1] < 32:
        return tl.dot(a.to(tl.float16), b.to(tl.float16))
    else:
        return tl.dot(a, b, max_num_imprecise_acc=a.shape[1] if a.shape[1] < 128 else 128)


@triton.jit
def coarse_tanh(x: tl.tensor) -> tl.tensor:
    # One instruction, with a relative error of 2**-11: under bfloat16's own rounding.
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
