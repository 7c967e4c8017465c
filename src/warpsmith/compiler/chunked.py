"""Runs a program that is cut into chunks of rows (`derivative/chunks.py`)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpsmith.compiler import dry_run
from warpsmith.compiler.compiled import Compiled, Signature, shared
from warpsmith.compiler.derivative import chunks as cutting
from warpsmith.compiler.derivative.chunks import Chunks, Total
from warpsmith.compiler.ir.build import host_value
from warpsmith.compiler.ir.nodes import Tensor, compute_dtype
from warpsmith.compiler.ir.program import Program
from warpsmith.compiler.options import Options

Values = dict[Tensor, torch.Tensor]


class Chunked(Signature):
    """It is called as the whole program would be."""

    def __init__(self, chunks: Chunks, options: Options, device: torch.device) -> None:
        super().__init__(chunks.whole)
        self.chunks, self.device = chunks, device
        self.orders = dict(zip(chunks.whole.outputs, chunks.whole.orders, strict=False))
        parts = (chunks.before, chunks.each, chunks.after)
        self.parts = {id(part): shared(part, options, device) for part in parts if part.outputs}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        chunks, sizes = self.chunks, self.sizes(args)
        values = dict(zip(chunks.whole.inputs, args, strict=False))
        length, row_bytes, chunk_bytes = (
            host_value(e, sizes) for e in (chunks.length, chunks.row_bytes, chunks.chunk_bytes)
        )
        step = cutting.rows_of_chunk(length, row_bytes, chunk_bytes)
        with torch.no_grad(), torch._C._DisableAutocast():
            self._run(chunks.before, values, sizes)
            for share in chunks.gathered.values():
                values[share.whole] = self._empty(share.whole, share.whole.dtype, sizes)
            for total in chunks.totals:
                dtype = compute_dtype(total.tensor.dtype)
                values[total.tensor] = self._empty(total.tensor, dtype, sizes)
            for start in range(0, max(length, 1), step):
                self._chunk(values, sizes, start, min(step, length - start))
            for total in chunks.totals:
                values[total.tensor] = values[total.tensor].to(total.tensor.dtype)
            self._run(chunks.after, values, sizes)
        return tuple(values[tensor] for tensor in chunks.whole.outputs)

    def _empty(self, tensor: Tensor, dtype: torch.dtype, sizes: Mapping[str, int]) -> torch.Tensor:
        shape = [host_value(extent, sizes) for extent in tensor.shape]
        order = self.orders.get(tensor) or range(len(shape))
        return torch.empty_permuted(shape, list(order), dtype=dtype, device=self.device)

    def _run(self, program: Program, values: Values, sizes: Mapping[str, int]) -> None:
        if program.outputs:
            results = self.parts[id(program)].run([values[t] for t in program.inputs], sizes)
            values.update(zip(program.outputs, results, strict=True))

    def _chunk(self, values: Values, sizes: Mapping[str, int], start: int, rows: int) -> None:
        chunks = self.chunks
        own = {
            part: values[whole] if dim is None else values[whole].narrow(dim, start, rows)
            for part, (whole, dim) in chunks.slices.items()
        }
        self._run(chunks.each, own, {**sizes, cutting.ROWS.value: rows})
        for part, (whole, dim) in chunks.gathered.items():
            values[whole].narrow(dim or 0, start, rows).copy_(own[part])
        for total in chunks.totals:
            _add(values[total.tensor], total, [own[part] for part in total.parts], start == 0)

    def programs(self) -> list[Compiled]:
        return list(self.parts.values())


def _add(into: torch.Tensor, total: Total, parts: Sequence[torch.Tensor], first: bool) -> None:
    if len(parts) == 1:
        (into.copy_ if first else into.add_)(parts[0])
        return
    a, b = (x.T if turned else x for x, turned in zip(parts, total.turned, strict=True))
    beta = 0 if first else 1
    if a.dtype == into.dtype:
        into.addmm_(a, b, beta=beta)
    elif into.is_cuda and (a.dtype.itemsize, into.dtype) == (2, torch.float32):
        torch.addmm(into, a, b, beta=beta, out_dtype=into.dtype, out=into)
    elif stand_in := dry_run.stand_in(into.device):
        stand_in.add_product(into, a, b, beta)
    else:
        into.addmm_(a.to(into.dtype), b.to(into.dtype), beta=beta)
