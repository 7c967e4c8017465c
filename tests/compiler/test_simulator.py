"""The Gluon simulator computes what PyTorch does, and catches each kind of fault on every seed."""

import re
import sys
import textwrap
import threading

import pytest
import torch

from warpsmith.compiler.emit.loading import execute
from warpsmith.compiler.emit.simulator import Descriptor, SimulationError, simulate
from warpsmith.compiler.emit.triton_ops import helpers_for

IMPORTS = """
import typing

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.language.extra import libdevice
"""

# Two warpgroups of 64 rows take turns at a ring. B's [32, 128] tiles arrive as [16, 64] pages.
MATMUL = """
STAGES = gl.constexpr(2)
Shared = gl.shared_memory_descriptor
view_as = getattr(Shared, "reinterpret", None) or Shared._reinterpret
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Ring(typing.NamedTuple):
    a: Shared
    b: Shared
    full: Shared
    free: Shared


@gluon.jit
def meet(ASM: gl.constexpr, number):
    gl.inline_asm_elementwise(ASM, "=r,r,r", [number, 256], gl.int32, False, 1)


@gluon.jit
def producer(A, B, ring, k):
    for step in range(gl.cdiv(k, 32)):
        slot = step % STAGES
        full = ring.full.index(slot)
        mbarrier.wait(ring.free.index(slot), (step // STAGES & 1) ^ 1)
        mbarrier.expect(full, A.block_type.nbytes + 4 * B.block_type.nbytes)
        at = [0, gl.program_id(0) * 128, step * 32]
        box = view_as(ring.a.index(slot), A.dtype, A.block_shape, A.layout)
        copy_in(A, at, full, box)
        pages = view_as(ring.b.index(slot), B.dtype, [4, 16, 64], B.layout)
        for i in gl.static_range(4):
            corner = [step * 32 + i % 2 * 16, i // 2 * 64]
            copy_in(B, corner, full, pages.index(i))


@gluon.jit
def consumer(C, sums, ring, out, m, k, GROUP: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    acc = gl.zeros([64, 128], gl.float32, MMA)
    for step in range(gl.cdiv(k, 32)):
        slot = step % STAGES
        a, b = ring.a.index(slot).slice(GROUP * 64, 64), ring.b.index(slot)
        mbarrier.wait(ring.full.index(slot), step // STAGES & 1)
        token = hopper.warpgroup_mma(a, b, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[token])
        mbarrier.arrive(ring.free.index(slot))
    if GROUP == 1:
        meet("bar.sync $1, $2;", 8)
    first = gl.program_id(0) * 128 + GROUP * 64
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    gl.store(sums + rows, gl.sum(acc, 1), mask=rows < m)
    out.store(acc.to(C.dtype))
    fence_async_shared()
    copy_out(C, [first, 0], out)
    tma.store_wait(0)
    if GROUP == 0:
        meet("bar.arrive $1, $2;", 8)


@gluon.jit(do_not_specialize=["m", "k"])
def kernel(A, B, C, sums, m, k):
    LEFT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([128, 32], A.dtype)
    ring = Ring(
        gl.allocate_shared_memory(A.dtype, [STAGES, 128, 32], LEFT),
        gl.allocate_shared_memory(B.dtype, [STAGES, 32, 128], B.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    out = gl.allocate_shared_memory(C.dtype, [64, 128], C.layout)
    for i in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(i), count=1)
        mbarrier.init(ring.free.index(i), count=2)
    gl.warp_specialize(
        [
            (consumer, (C, sums, ring, out, m, k, gl.constexpr(0))),
            (consumer, (C, sums, ring, out, m, k, gl.constexpr(1))),
            (producer, (A, B, ring, k)),
        ],
        [4, 1],
        [232, 40],
    )
"""
BLOCKS = {"A": [1, 128, 32], "B": [16, 64], "C": [64, 128]}


def multiply(text, seed, dtype=torch.bfloat16):
    m, n, k = 200, 104, 168
    a, b = torch.randn(1, m, k).to(dtype), torch.randn(k, 2 * n).to(dtype)[:, n:]
    padded, sums = torch.zeros(m + 1, n + 8, dtype=dtype), torch.empty(m)
    c = padded[:m, :n]
    tiles = [Descriptor(x, x.shape, x.stride(), box) for x, box in zip((a, b, c), BLOCKS.values())]
    simulate(IMPORTS + text, "kernel", 2, [*tiles, sums, m, k], seed)
    want = a[0].double() @ b.double()
    torch.testing.assert_close(c, want.to(dtype), atol=1e-3, rtol=1e-2)
    torch.testing.assert_close(sums, want.sum(1).float(), atol=1e-3, rtol=1e-4)
    assert not padded[m:].any() and not padded[:, n:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_ring_fed_product_is_right_under_many_schedules(dtype):
    for seed in range(8):
        multiply(MATMUL, seed, dtype)


def test_the_real_gluon_compiles_the_same_text():
    pytest.importorskip("triton")
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon._runtime import GluonASTSource

    signature = {
        name: f"tensordesc<bf16{box},{gl.NVMMASharedLayout.get_default_for(box, gl.bfloat16)!r}>"
        for name, box in BLOCKS.items()
    } | {"sums": "*fp32", "m": "i32", "k": "i32"}
    source = GluonASTSource(execute(IMPORTS + MATMUL).kernel, signature)
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 4}).asm["ptx"]
    for instruction in "sm_90a", "wgmma.mma_async", "cp.async.bulk.tensor.3d", "bar.arrive":
        assert instruction in ptx


FULL = "mbarrier.wait(ring.full.index(slot), step // STAGES & 1)"
WAIT = "acc = hopper.warpgroup_mma_wait(0, deps=[token])"
FREE = "mbarrier.arrive(ring.free.index(slot))"
FAULTS = {
    "no wait for a full slot": (FULL, "pass", "race: .*wgmma"),
    "early release": (f"{WAIT}\n        {FREE}", f"{FREE}; {WAIT}", "race: this TMA load .* wgmma"),
    "no fence": ("fence_async_shared()", "pass", "no fence_async_shared"),
    "wrong phase": (FULL, FULL.replace("& 1", "& 1 ^ 1"), "race|deadlock"),
    "no release": (FREE, "pass", r"deadlock(?s:.*)producer.* lacks 2 of 2 arrivals"),
    "too many bytes": ("+ 4 * B", "+ 5 * B", r"deadlock(?s:.*) 2048 bytes"),
    "too few bytes": ("+ 4 * B", "+ 3 * B", "race|deadlock|over-arrival"),
    "too few arrivals": ("count=2", "count=1", "race|deadlock"),
    "over-arrival": (FREE, FREE[:-1] + ", count=3)", "over-arrival"),
    "store out of bounds": ("rows < m", "rows <= m", "out of bounds: element 200"),
    "slot out of bounds": ("slot = step % STAGES", "slot = step", "index 2 is out of bounds"),
    "unfinished product": ("mma_wait(0", "mma_wait(1", "still outstanding"),
    "token as a value": (WAIT, "acc = token * 1.0", "UnfinishedProduct"),
    "no wait for a store": ("tma.store_wait(0)", "pass", "race: this store .* TMA store"),
    "ends in flight": ("store_wait(0)", "store_wait(GROUP)", "ends with the TMA store"),
    "no turn taken": ('"bar.sync', '"bar.arrive', "race"),
    "half-arrived": ('meet("bar.arrive', 'meet("bar.arrive $1, $2;", 9); meet("bar.arrive', "half"),
    "Triton's barrier": (", 8)", ", 2)", "Triton itself uses named barrier 2"),
    "no barrier": ("mbarrier.init(ring.full.index(i), count=1)", "pass", "not initialised"),
    "misaligned box": ("i // 2 * 64", "i // 2 * 60", "16-byte"),
    "wrong swizzle": ("A.block_shape, A.layout", "[64, 64], B.layout", "not stored like a block"),
    "unknown name": ("gl.sum", "gl.total", "does not know `total`"),
    "unknown assembly": ("bar.sync", "bar.red", "does not know the assembly"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_on_every_seed(fault):
    right, wrong, message = FAULTS[fault]
    assert right in MATMUL
    for seed in range(4):
        with pytest.raises(SimulationError, match=message):
            multiply(MATMUL.replace(right, wrong), seed)


def test_an_error_names_its_partition_and_line_and_leaves_no_thread():
    text, before = MATMUL.replace("i // 2 * 64", "i // 2 * 60"), set(threading.enumerate())
    with pytest.raises(SimulationError) as caught:
        multiply(text, 0)
    line = re.match(r"program 0, partition 2 \(producer\), line (\d+):", str(caught.value))[1]
    assert "(B, corner" in (IMPORTS + text).splitlines()[int(line) - 1]
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def run(body, programs=1, **args):
    kernel = f"@gluon.jit\ndef kernel({', '.join(args)}):\n"
    kernel += textwrap.indent(textwrap.dedent(body), "    ")
    text = "\n".join([IMPORTS, *helpers_for(body), kernel])
    simulate(text, "kernel", programs, list(args.values()))


INTEGERS = torch.tensor([-7, 7, -1, 0, 2**31 - 1, -(2**31) + 1, 12, -12], dtype=torch.int32)
FLOATS = torch.tensor([1.00390625, -2.7, 1e-3, 0.0, 500.0, -1e5, 3.3, torch.nan])
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("expression", "x", "reference"),
    [
        ("x // 3", INTEGERS, lambda x: x.div(3, rounding_mode="trunc")),
        ("x % -3", INTEGERS, lambda x: x.fmod(-3)),
        ("floor_divide(x, 3) + remainder(x, -5)", INTEGERS, lambda x: x // 3 + x % -5),
        ("x * 3 + 1", INTEGERS, lambda x: x * 3 + 1),
        ("x.to(gl.int64) * 3 >> 1", INTEGERS, lambda x: x.long() * 3 >> 1),
        ("(x.to(gl.uint32) >> 4).to(gl.int32)", INTEGERS, lambda x: x >> 4 & 2**28 - 1),
        ("x / 2", INTEGERS, lambda x: x / 2),
        ("~(x < 0) & (x != 7)", INTEGERS, lambda x: (x >= 0) & (x != 7)),
        ("gl.max(x[:, None] ^ x[None, :], 1)", INTEGERS, lambda x: (x[:, None] ^ x).amax(1)),
        ("x.to(gl.bfloat16) * 3.0", FLOATS, lambda x: x.bfloat16() * 3),
        ("x.to(gl.float16) / 3", FLOATS, lambda x: x.half().float() / 3),
        (
            "x.to(gl.float8e4nv).to(gl.float32)",
            FLOATS,
            lambda x: x.clamp(-448, 448).to(FP8).float(),
        ),
        ("x.to(gl.int32, bitcast=True)", FLOATS, lambda x: x.view(torch.int32)),
        ("gl.cast(x, gl.int32)", FLOATS, lambda x: x.nan_to_num().int()),
        ("maximum(x, 1.0)", FLOATS, lambda x: x.clamp(min=1)),
        ("gl.maximum(x, 1.0)", FLOATS, lambda x: x.nan_to_num().clamp(min=1)),
        ("gl.reduce(x.reshape(4, 2), 0, minimum)", FLOATS, lambda x: x.view(4, 2).amin(0)),
        ("gl.where(x > 0, coarse_tanh(x), 2)", FLOATS, lambda x: x.tanh().where(x > 0, 2)),
        ("libdevice.rint(gl.exp2(x))", FLOATS, lambda x: x.exp2().round()),
        ("gl.fma(x, x, -(x * x))", FLOATS, lambda x: (x.double() ** 2 - x * x).float()),
        # The exact sum lies just under a tie, and float64 would round it onto the tie.
        (
            "gl.fma(x * 0 + (1 + 2**-23), 2**-24 - 2**-47, x)",
            torch.full((8,), 1 + 2**-23),
            torch.clone,
        ),
    ],
)
def test_arithmetic_follows_triton(expression, x, reference):
    want = reference(x)
    got = torch.empty_like(want)
    body = f"""
        x = gl.load(source + gl.arange(0, 8))
        y = {expression}
        gl.static_assert(y.dtype == out.dtype.element_ty)
        gl.store(out + gl.arange(0, {len(want)}), y)
    """
    run(body, source=x, out=got)
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)


def test_variables_and_counters_truncate_but_constants_do_not():
    body = """
        variable = -1
        CONSTANT: gl.constexpr = -1
        gl.store(out, variable % 4)
        gl.store(out + 1, CONSTANT % 4)
        for i in range(1):
            gl.store(out + 2, (i - 1) // 4)
        gl.store(out + 3, big * 2)
    """
    run(body, out=(out := torch.empty(4, dtype=torch.int64)), big=2**31)
    assert out.tolist() == [-1, 3, 0, 2**32]


def test_atomics_and_cast_pointers_reach_a_view():
    body = """
        ticket = gl.atomic_add(words.to(gl.pointer_type(gl.int32)) + 1, 2, sem="relaxed")
        gl.store(tickets + gl.program_id(0), ticket)
        gl.atomic_or(words + gl.zeros([2], gl.int32) + 1, 1 << gl.arange(0, 2) + gl.program_id(0))
    """
    words, tickets = torch.zeros(3, dtype=torch.int64), torch.empty(3, dtype=torch.int32)
    run(body, 3, words=words[1:], tickets=tickets)
    assert (words.tolist(), tickets.tolist()) == ([0, 6 << 32, 15], [0, 2, 4])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float32])
def test_a_copy_fills_with_zeros_and_unwritten_memory_is_poison(dtype):
    body = """
        tiles = gl.allocate_shared_memory(X.dtype, [2, 8, 64], X.layout)
        bar = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(bar, count=1)
        mbarrier.expect(bar, X.block_type.nbytes)
        tma.async_copy_global_to_shared(X, [-2, -16], bar, tiles.index(0))
        mbarrier.wait(bar, 0)
        mbarrier.invalidate(bar)
        for i in gl.static_range(2):
            tile = tiles.index(i).permute((1, 0)).load(None)
            gl.store(out + i * 512 + gl.arange(0, 512).reshape(64, 8), tile)
    """
    x, out = torch.randn(5, 32).to(dtype), torch.zeros(2, 64, 8)
    run(body, X=Descriptor(x, x.shape, x.stride(), [8, 64]), out=out)
    assert torch.equal(out[0].T, torch.nn.functional.pad(x.float(), (16, 16, 2, 1)))
    assert out[1].isnan().all()


def test_it_runs_without_triton(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("triton")] + ["triton"]:
        monkeypatch.setitem(sys.modules, name, None)
    text = IMPORTS + "def kernel(p, N: gl.constexpr): gl.store(p, N % 4)"
    simulate(text, "kernel", 1, [out := torch.zeros(1), -1])
    assert out.item() == 3
