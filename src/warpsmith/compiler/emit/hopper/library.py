"""What generated Hopper kernels call. A kernel's file gets a copy of the parts that it uses.

A ring is a pair of barrier arrays, `(full, free)`, with one barrier of each for every slot of a
buffer. Each side keeps a turn that counts to twice the number of slots: its first half names the
slots in one phase, and its second half in the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# How a warpgroup holds a tile, which is how the tensor cores leave it; and a row or column of one.
TILE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
ROW = gl.constexpr(gl.SliceLayout(1, TILE))
COLUMN = gl.constexpr(gl.SliceLayout(0, TILE))
THREAD_BITS = gl.constexpr(6)  # of a column's number, those that say which thread holds it
# A vector that belongs to no tile: every warp of a group holds all of it.
APART = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))

LT = gl.constexpr("setp.lt.s32 $0, $1, $2;")
LE = gl.constexpr("setp.le.s32 $0, $1, $2;")
EQ = gl.constexpr("setp.eq.s32 $0, $1, $2;")
NE = gl.constexpr("setp.ne.s32 $0, $1, $2;")

# The words of a launch's `control` array. Flags for each item follow the counts for each block.
NEXT_ITEM = gl.constexpr(0)  # one word for the first launch, and one for the second
REDO_SOME = gl.constexpr(2)
REDO_ALL = gl.constexpr(3)
FINISHED = gl.constexpr(4)


@gluon.jit
def new_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(free.index(slot), count=READERS)
    return full, free


@gluon.jit
def new_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, HEIGHT, WIDTH], layout)


@gluon.jit
def new_vectors(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([WIDTH], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, WIDTH], layout)


@gluon.jit
def slot_of(ring: gl.tuple, turn: gl.tensor) -> gl.tuple:
    slots: gl.constexpr = ring[0].shape[0]
    phase = (turn >= slots).to(gl.int32)
    return turn - phase * slots, phase


@gluon.jit
def advance(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    return gl.where(turn == 2 * ring[0].shape[0] - 1, 0, turn + 1)


@gluon.jit
def reserve(ring: gl.tuple, turn: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    # Waits for a free slot. Its barrier opens once that many bytes have been copied in.
    slot, phase = slot_of(ring, turn)
    mbarrier.wait(ring[1].index(slot), phase ^ 1)
    mbarrier.expect(ring[0].index(slot), BYTES)
    return slot, ring[0].index(slot), advance(ring, turn)


@gluon.jit
def offer_again(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    # The slot holds the right tile already.
    slot, phase = slot_of(ring, turn)
    mbarrier.wait(ring[1].index(slot), phase ^ 1)
    mbarrier.arrive(ring[0].index(slot))
    return advance(ring, turn)


@gluon.jit
def acquire(ring: gl.tuple, turn: gl.tensor) -> gl.tuple:
    slot, phase = slot_of(ring, turn)
    mbarrier.wait(ring[0].index(slot), phase)
    return slot, advance(ring, turn)


@gluon.jit
def release(ring: gl.tuple, slot: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(slot))


@gluon.jit
def page_at(index: gl.tensor, pages: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    # Past the last page the copy engine reads zeros, as padding must be. -1 marks a bad index.
    return gl.where(wanted, gl.where((index >= 0) & (index < pages), index, -1), pages).to(gl.int32)


@gluon.jit
def copy_page(
    source: gl.tensor,
    at: gl.tuple,
    page: gl.tensor,
    left: gl.tensor,
    full: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    part: gl.tensor,
) -> None:
    # A tile is stored as strips of columns, so a page's lines go to one place in each strip.
    height: gl.constexpr = source.block_shape[len(at) - 1]
    width: gl.constexpr = source.block_shape[len(at)]
    parts: gl.constexpr = tile.shape[0] // height
    strips: gl.constexpr = tile.shape[1] // width
    pieces = tile._reinterpret(tile.dtype, [strips * parts, height, width], tile.layout)
    if page >= 0:
        mbarrier.expect(full, strips * source.block_type.nbytes)
        for strip in gl.static_range(strips):
            piece = pieces.index(strip * parts + part)
            tma.async_copy_global_to_shared(source, at + (left + strip * width,), full, piece)
    else:
        # A kernel cannot raise, so an index that is out of range reads NaN.
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0])
        poison = gl.full([height, width], float("nan"), gl.float32, layout).to(tile.dtype)
        for strip in gl.static_range(strips):
            pieces.index(strip * parts + part).store(poison)
        hopper.fence_async_shared()
        mbarrier.arrive(full)


@gluon.jit
def new_mail(SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [SLOTS, 32], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def post(
    mail: gl.shared_memory_descriptor, ring: gl.tuple, turn: gl.tensor, words: gl.tuple
) -> gl.tensor:
    lanes = gl.arange(0, 32, WARP)
    letter = lanes
    for n in gl.static_range(len(words)):
        letter = gl.where(lanes == n, words[n], letter)
    slot, phase = slot_of(ring, turn)
    mbarrier.wait(ring[1].index(slot), phase ^ 1)
    mail.index(slot).store(letter)
    mbarrier.arrive(ring[0].index(slot))
    return advance(ring, turn)


@gluon.jit
def collect(mail: gl.shared_memory_descriptor, ring: gl.tuple, turn: gl.tensor) -> gl.tuple:
    slot, turn = acquire(ring, turn)
    letter = mail.index(slot).load(APART)
    release(ring, slot)
    return letter, turn


@gluon.jit
def word(letter: gl.tensor, N: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 32, APART) == N, letter, 0), 0)


@gluon.jit
def rotation(
    start: gl.tensor,
    first: gl.tensor,
    sure_first: gl.tensor,
    sure_last: gl.tensor,
    last: gl.tensor,
    stop: gl.tensor,
) -> gl.tuple:
    # Going round `first .. last` from `sure_last` puts the tiles that need their masks first.
    # At least one is taken to need them, since that tile fills the pipeline.
    none_sure = sure_first == sure_last
    first = gl.maximum(gl.minimum(first, stop - 1), start)
    last = gl.maximum(last, first + 1)
    sure = gl.minimum(sure_last - sure_first, last - first - 1)
    return gl.where(none_sure, first, sure_first + sure), last, last - first - sure, last - first


@gluon.jit
def rotated(origin: gl.tensor, last: gl.tensor, count: gl.tensor, step: gl.tensor) -> gl.tensor:
    return gl.where(origin + step < last, origin + step, origin + step - count)


@gluon.jit
def compare(a: gl.tensor, TEST: gl.constexpr, b: gl.tensor) -> gl.tensor:
    # LLVM would gather a tile's comparisons into a vector of bits, at several instructions each.
    return gl.inline_asm_elementwise(TEST, "=b,r,r", [a, b], gl.int1, True, 1)


@gluon.jit
def as_row(vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, ROW, assert_trivial=True)


@gluon.jit
def just_above(x: gl.tensor) -> gl.tensor:
    # The next float; but NaN for infinity, and minus infinity for NaN.
    bits = (x + 0.0).to(gl.int32, bitcast=True)
    above = (bits + gl.where(bits < 0, -1, 1)).to(gl.float32, bitcast=True)
    return gl.where(x != x, float("-inf"), above)


@gluon.jit
def as_total(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    shape: gl.constexpr = [16, tile.shape[1], 256 // DTYPE.primitive_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], shape)
    return gl.convert_layout(tile, layout, assert_trivial=True)


@gluon.jit
def as_operand(tile: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    # The left operand, in registers, of a product with that many columns.
    bits: gl.constexpr = tile.dtype.primitive_bitwidth
    parent: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 256 // bits])
    return gl.convert_layout(tile, gl.DotOperandLayout(0, parent, 32 // bits))


@gluon.jit
def paired(halves: gl.tensor) -> gl.tensor:
    # Carries halves round a loop two to a register. Otherwise they are split and joined again.
    text: gl.constexpr = "mov.b32 $0, $2; mov.b32 $1, $2;"
    return gl.inline_asm_elementwise(text, "=f,=f,r", [halves], gl.float32, True, 2)


@gluon.jit
def unpaired(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if gl.float16 == DTYPE:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,f,f", [pairs], gl.float16, True, 2)
    else:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,f,f", [pairs], gl.bfloat16, True, 2)


@gluon.jit
def widened(halves: gl.tensor) -> gl.tensor:
    # From bfloat16, in two instructions for a pair where the compiler takes three.
    text: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return gl.inline_asm_elementwise(text, "=r,=r,r", [halves], gl.float32, True, 2)


@gluon.jit
def as_tile(total: gl.tensor) -> gl.tensor:
    return gl.convert_layout(total, TILE, assert_trivial=True)


@gluon.jit
def start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    blank = as_total(gl.full([64, right.shape[1]], 0, gl.float32, TILE), right.dtype)
    return hopper.warpgroup_mma(left, right, blank, use_acc=False, is_async=True)


@gluon.jit
def start_adding(
    left: gl.tensor, right: gl.shared_memory_descriptor, total: gl.tensor
) -> gl.tensor:
    return hopper.warpgroup_mma(left, right, as_total(total, right.dtype), is_async=True)


@gluon.jit
def new_ones(DEPTH: gl.constexpr) -> gl.shared_memory_descriptor:
    ones = new_tiles(gl.bfloat16, 1, 8, DEPTH).index(0)
    ones.store(
        gl.full([8, DEPTH], 1, gl.bfloat16, gl.BlockedLayout([1, 8], [8, 4], [1, 4], [1, 0]))
    )
    return ones


@gluon.jit
def start_summing(halves: gl.tensor, ones: gl.shared_memory_descriptor) -> gl.tensor:
    # Each column of the product is the rows' sums: one instruction where adding takes eight.
    blank = gl.full([64, 8], 0, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))
    left, right = as_operand(halves, 8), ones.permute((1, 0))
    return hopper.warpgroup_mma(left, right, blank, use_acc=False, is_async=True)


@gluon.jit
def any_column(tile: gl.tensor) -> gl.tensor:
    return as_row(gl.reduce(tile, 1, either))


@gluon.jit
def either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a


@gluon.jit
def nap() -> None:
    gl.inline_asm_elementwise("nanosleep.u32 $1;", "=r,r", [400], gl.int32, False, 1)


@gluon.jit
def keep_order(never_negative: gl.tensor) -> None:
    # ptxas lifts a wait above the arithmetic that should hide it, but not above a branch.
    while never_negative < 0:
        nap()


@gluon.jit
def unhoisted(slot: gl.tensor, step: gl.tensor, zero_or_one: gl.tensor) -> gl.tensor:
    # The slot. If ptxas saw that, it would spill to keep the address of each strip at hand.
    return slot + (step & (zero_or_one >> 1))


@gluon.jit
def take_turn(GROUP: gl.constexpr) -> None:
    # Named barriers pass the tensor cores from group to group. Triton's own are numbered below 8.
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", [8 + GROUP, 256], gl.int32, False, 1)


@gluon.jit
def give_turn(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r", [8 + GROUP, 256], gl.int32, False, 1)


@gluon.jit
def halves(tile: gl.tensor) -> gl.tuple:
    left, right = gl.split(tile.reshape([64, 2, tile.shape[1] // 2]).permute((0, 2, 1)))
    return as_tile(left), as_tile(right)


@gluon.jit
def park(buffer: gl.shared_memory_descriptor, tile: gl.tensor) -> None:
    # Puts a tile where the tensor cores and the copy engine can read it.
    gl.thread_barrier()
    buffer.store(tile)
    hopper.fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def stage(buffer: gl.shared_memory_descriptor, tile: gl.tensor) -> None:
    tma.store_wait(0)  # for the last copy to leave the buffer
    park(buffer, tile)


@gluon.jit
def is_wanted(control: gl.tensor, item: gl.tensor, redo: gl.tensor) -> gl.tensor:
    flag = control + FINISHED + gl.num_programs(0) + item
    wanted = redo == 0
    if redo != 0:
        wanted = (gl.load(control + REDO_ALL) | gl.load(flag)) != 0
    return wanted


@gluon.jit
def next_item(control: gl.tensor, redo: gl.tensor) -> gl.tensor:
    return gl.num_programs(0) + gl.atomic_add(control + NEXT_ITEM + redo, 1, sem="relaxed")


@gluon.jit
def ask_redo(control: gl.tensor, at: gl.tensor, failed: gl.tensor) -> None:
    nowhere = failed.to(gl.int32) * 0
    gl.store(control + REDO_SOME + nowhere, 1, mask=failed)
    gl.store(control + at + nowhere, 1, mask=failed)


@gluon.jit
def finish(control: gl.tensor) -> None:
    gl.atomic_add(control + FINISHED + gl.program_id(0), 1, sem="relaxed", scope="cta")


@gluon.jit
def watchdog(control: gl.tensor, patience: gl.tensor, PARTS: gl.constexpr) -> None:
    # A barrier that never opens ends as a CUDA error, not as a GPU that hangs.
    while gl.load(control + FINISHED + gl.program_id(0), volatile=True) < PARTS:
        nap()
        patience -= 1
        if patience < 0:
            gl.inline_asm_elementwise("trap;", "=r,r", [0], gl.int32, False, 1)
