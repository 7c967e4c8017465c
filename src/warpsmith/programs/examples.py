"""The built-in programs, by name."""

from importlib import resources

from warpsmith.compiler.kernel import Kernel
from warpsmith.programs.models import MODELS
from warpsmith.programs.request import Loaded, Request, moved
from warpsmith.programs.workloads import WORKLOADS

MATH = "causal_math"
NAMES = (*WORKLOADS, MATH, *MODELS)


def default(request: Request) -> str:
    """Causal attention, at a size that suits the hardware."""
    return "causal" if request.is_gpu else "causal_f32"


def load(name: str, request: Request) -> Loaded:
    if name in MODELS:
        request.allow(f"the example {name}", "dtype", "batch", "length", "small")
        return Loaded(name, *MODELS[name](request))
    request.allow(f"the example {name}", "dtype", "small")
    function, make = WORKLOADS[default(request) if name == MATH else name]
    inputs = moved(tuple(make(request.device, request.small)), request)
    if name != MATH:
        return Loaded(name, function, inputs)
    text = resources.files("warpsmith.programs").joinpath("causal.ws").read_bytes()
    kernel = Kernel(text, file="causal.ws")
    return Loaded(name, kernel.reference, dict(zip(kernel.inputs, inputs, strict=True)), kernel)
