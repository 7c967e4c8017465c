"""What a Keras model asks of a device, from its traced step. The model is not run."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from warpsmith.analysis.advice.demand import Demand, Kind, Memory, Step, Workload, merged
from warpsmith.base.errors import InputError
from warpsmith.frameworks.tensorflow import fusion, work
from warpsmith.frameworks.tensorflow.census import Census, Node, moved
from warpsmith.frameworks.tensorflow.example import Example, bytes_of, require_model
from warpsmith.frameworks.tensorflow.fusion import Kernel
from warpsmith.frameworks.tensorflow.optimized import original

_PROBE = (128, 128)  # the variable on which an optimiser's update is traced
_MOMENTUM = 0.9


def workload(model: Any, inputs: Any, training: bool = False, optimizer: Any = "adamw") -> Workload:
    """`tf.TensorSpec` may stand for a tensor. With no inputs, the model's own are taken."""
    require_model(model := original(model))
    if inputs is None or (isinstance(inputs, tuple | list | dict) and not inputs):
        inputs = _declared(model)
    example = Example(model, inputs, training, shapes_only=True)
    specs = [_with_batch(spec, 1) if spec.shape[:1] == [None] else spec for spec in example.tensors]
    if open_ones := [spec for spec in specs if not spec.shape.is_fully_defined()]:
        raise InputError(f"an input has the shape {open_ones[0].shape}: give one with every size")
    updates = training and str(optimizer).strip().lower() != "none"
    update = _Update(optimizer) if updates else None
    batch = next((spec.shape[0] for spec in specs if spec.shape.rank), None) or None

    def at_batch(size: int) -> tuple[Demand, Demand] | None:
        resized = [_with_batch(it, size) if it.shape[:1] == [batch] else it for it in specs]
        try:
            return _count(example, resized, update)[1]
        except InputError:
            return None

    census, (plain, fused) = _count(example, specs, update)
    notes = ["The fused figures are estimated, by XLA's rule for fusing elementwise operations."]
    if uncounted := {node.type for node in census.nodes if node.flops is None and node.launches}:
        notes.append(f"Only bytes were counted for {', '.join(sorted(uncounted))}.")
    if census.guessed:
        notes.append(
            f"The data decides the sizes or the course of {', '.join(sorted(census.guessed))}: "
            "an open size or a loop counts as 1, and of branches the longest is taken."
        )
    return Workload(example.name, training, batch, plain, fused, at_batch, notes)


def _declared(model: Any) -> tuple[Any]:
    try:
        declared = model.input if not isinstance(model, keras.Sequential) else model.inputs[0]
    except (AttributeError, ValueError):
        raise InputError(f"{model.name} declares no inputs: pass an example, as (x,)") from None
    return (keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), declared),)


def _with_batch(spec: Any, size: int) -> Any:
    return tf.TensorSpec([size, *spec.shape[1:]], spec.dtype)


def _count(
    example: Example, specs: list[Any], update: "_Update | None"
) -> tuple[Census, tuple[Demand, Demand]]:
    with example.preserved():  # tracing may build the model, from random numbers
        traced = example.trace(example.function(), specs)
    census, model = Census(traced), example.model
    results = census.results
    gradients = {value.buffer for value in results[len(traced.structured_outputs[0]) :]}
    trained = [math.prod(variable.shape) for variable in model.trainable_variables]

    def demand(form: Callable[[Census], list[Kernel]]) -> Demand:
        kernels = form(census)
        steps, (activations, held) = _steps(kernels), fusion.peak(kernels, results, gradients)
        memory = Memory(bytes_of(model.variables), bytes_of(specs), activations, held)
        if update and trained:
            steps += update.steps(form, trained)
            ending = update.scratch(form, max(trained)), sum(it.size for it in gradients)
            activations, held = max((activations, held), ending, key=sum)
            state = round(update.slots * bytes_of(model.trainable_variables))
            memory = Memory(memory.weights, memory.inputs, activations, held, state)
        return Demand(merged(steps), memory)

    return census, (demand(fusion.plain), demand(fusion.fused))


def _steps(kernels: list[Kernel]) -> list[Step]:
    return [_step(kernel) for kernel in kernels if kernel.root.launches]


def _step(kernel: Kernel) -> Step:
    root, alone = kernel.root, len(kernel.nodes) == 1
    kind: Kind = "convolution" if root.family in work.MATRIX else "other"
    kind = "product" if root.family == "product" else kind
    dtype = root.dtype
    if kind != "other" and dtype == "float32":
        dtype = "tf32" if tf.config.experimental.tensor_float_32_execution_enabled() else dtype
    return Step(
        re.sub(r"V\d$", "", root.type).lower() if alone else "fused",
        kind,
        dtype,
        sum(node.flops or 0 for node in kernel.nodes),
        moved(kernel.nodes, root.outputs),
        count=root.times,
        style=_style(root) if alone else "fused",
        elements=max(node.elements for node in kernel.nodes),
    )


def _style(node: Node) -> str:
    """Its row among the costs that `advise` knows."""
    if node.family in ("convolution", "depthwise"):
        part = re.search("Backprop(Input|Filter)", node.type)
        gradient = {"Input": "_to_input", "Filter": "_to_weight"}[part[1]] if part else ""
        return f"{node.family}{gradient}_channels_last"
    return "" if node.family == "product" else node.family


class _Update:
    """An optimiser's step, traced on one small variable and scaled to each of the model's."""

    def __init__(self, optimizer: Any) -> None:
        probe, fresh = keras.Variable(tf.zeros(_PROBE)), _optimizer(optimizer)
        fresh.build([probe])
        apply = tf.function(lambda gradient: fresh.apply([gradient], [probe]), autograph=False)
        self.census = Census(apply.get_concrete_function(tf.TensorSpec(_PROBE)))
        self.slots = round(bytes_of(fresh.variables) / bytes_of([probe]), 1)

    def steps(self, form: Callable[[Census], list[Kernel]], sizes: list[int]) -> list[Step]:
        found = []
        for step in _steps(form(self.census)):
            for size in sizes:
                share = size / math.prod(_PROBE) if step.elements == math.prod(_PROBE) else 1
                scaled = {
                    name: getattr(step, name) * share
                    for name in ("operations", "bytes", "elements")
                }
                found.append(dataclasses.replace(step, **scaled))
        return found

    def scratch(self, form: Callable[[Census], list[Kernel]], size: int) -> int:
        return fusion.peak(form(self.census), (), ())[0] * size // math.prod(_PROBE)


def _optimizer(given: Any) -> Any:
    """A new one, since building the user's would allocate its state."""
    if isinstance(given, keras.optimizers.Optimizer):
        return type(given).from_config(given.get_config())
    name = given.strip().lower() if isinstance(given, str) else ""
    if name == "momentum":
        return keras.optimizers.SGD(momentum=_MOMENTUM)
    try:
        return keras.optimizers.get(name)
    except (ValueError, TypeError):
        raise InputError(
            f"unknown optimizer {given!r:.80}: pass one of keras.optimizers, or its name, as 'adam'"
        ) from None
