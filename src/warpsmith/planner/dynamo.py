"""Calling a function through Dynamo. The planner touches Dynamo's private parts only here.

Dynamo keeps compiled code on the code object of the frame that it traced, so each `Compiled` enters
through a code object of its own. Where one graph covers that frame, Dynamo's guards and rewritten
bytecode are called directly. That skips the frame hook and its wrappers, but no check: the guards
know every global, attribute and hook that the trace read, and the bytecode replays side effects.
"""

import builtins
import contextlib
import importlib
import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _len_torch_dispatch_stack
from torch._dynamo import config, eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from warpsmith.compiler.frontend.fx_tools import restore_checkpoints
from warpsmith.planner.guards import QuickGuards

GraphCompiler = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

# By default Dynamo misses a hook added later, `model.half()`, and a function's changed defaults.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "record_runtime_overhead": False,
    "suppress_errors": False,  # or a plan that failed to compile would pass for eager
}
# `generate` alone needs several: a prompt and a step, each at a fixed size and then at any size.
_RECOMPILES = 32
_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters
_DRAWS = re.compile(r"(bernoulli|normal|uniform|rand|randn|randint)(_|_like)?")
_serial = itertools.count()


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """What `torch.compile` does with a graph by default."""
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)  # type: ignore[arg-type]


def unchanged(graph: torch.fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
    restore_checkpoints(graph)
    graph.recompile()
    return graph.forward


def eager_random_numbers(graph: torch.fx.GraphModule) -> contextlib.AbstractContextManager[Any]:
    """Have Inductor draw what eager would, so that the plan can be compared value by value.

    That costs little for draws such as stochastic depth's, but dropout is worth fusing.
    """
    calls = [
        (getattr(node.target, "__name__", str(node.target)), node)
        for node in graph.graph.nodes
        if node.op in ("call_function", "call_method")
    ]
    drops = any(_is_active(node) for name, node in calls if "dropout" in name)
    if drops or not any(_DRAWS.fullmatch(name) for name, _ in calls):
        return contextlib.nullcontext()
    return importlib.import_module("torch._inductor.config").patch(fallback_random=True)


def _is_active(dropout: torch.fx.Node) -> bool:
    given = dict(zip(("p", "training"), dropout.args[1:])) | dict(dropout.kwargs)
    return bool(given.get("p", True) and given.get("training", True))


def _enter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _scope_for(functions: Iterable[Callable[..., Any]]) -> dict[str, Any]:
    """Globals for the entry frame.

    Dynamo reaches any other function's globals by importing its module, which fails for a file
    that was loaded by path. The entry frame then poses as part of that file.
    """
    for function in functions:
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        module = sys.modules.get(scope.get("__name__", ""))
        if "__name__" in scope and getattr(module, "__dict__", None) is not scope:
            return scope
    return {"__name__": __name__, "__builtins__": builtins}


class _Direct:
    """One entry of Dynamo's cache, to be called without the frame hook."""

    def __init__(self, entry: Any, graph: str, scope: dict[str, Any]) -> None:
        code, self.name = entry.code, f"warpsmith_graph_{next(_serial)}"
        # The graph's wrapper only switches off the frame hook, which a direct call never sets.
        if getattr(wrapper := scope[graph], "_torchdynamo_disable", False):
            scope[self.name] = getattr(wrapper, "__wrapped__", wrapper)
            names = (self.name if name == graph else name for name in code.co_names)
            code = code.replace(co_names=tuple(names))
        self.call = types.FunctionType(code, scope)
        self.guards = entry.guard_manager
        self.holds = QuickGuards(self.guards.root).check


def _sole_graph(code: types.CodeType) -> str | None:
    """The name of the graph that covers a rewritten frame, if one does."""
    graphs = [name for name in code.co_names if name.startswith("__compiled_fn")]
    resumes = any(name.startswith("__resume_at") for name in code.co_names)
    return graphs[0] if len(graphs) == 1 and not resumes else None


class Compiled:
    """`torch.compile` with a cache of its own, called as `compiled(function, args, kwargs)`.

    `functions` are those of the user's that are known to be traced, the outermost first.
    """

    # Before PyTorch could isolate them, the frames below a graph break share one limit among all
    # their compilers. Each `Compiled` that reaches such frames therefore widens it for all.
    _sharers = 0

    def __init__(self, compiler: GraphCompiler, functions: Iterable[Callable[..., Any]]) -> None:
        self.graphs = 0
        self._compiler: GraphCompiler | None = compiler
        self._called = self._shares = False
        self.direct = False  # whether calls like the first skip Dynamo
        self._pinned: tuple[_Direct, ...] = ()  # the one used last comes first
        self._last: Any = None  # the guards of the entry that Dynamo used last
        self._limit = 0
        self._configure: Callable[[], Callable[[], None]]
        # Dynamo also remembers by this name which sizes have varied.
        name = f"warpsmith_entry_{next(_serial)}"
        code = _enter.__code__.replace(co_name=name, co_qualname=name)
        self._entry = types.FunctionType(code, _scope_for(functions))
        options: dict[str, Any] = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
        self._traced = torch.compile(self._entry, backend=self._compile, **options)

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # Whoever watches every module or every operation must see them all. No guard covers the
        # hooks, and a frame that Dynamo first meets under a dispatch mode is never compiled.
        if _global_forward_hooks or _global_forward_pre_hooks or _len_torch_dispatch_stack():
            return function(*args, **kwargs)
        for each in (pinned := self._pinned) if eval_frame._stance.stance == "default" else ():
            if self._still_cached(each.guards) and each.holds(function, args, kwargs):
                if each is not pinned[0]:
                    self._pinned = each, *(other for other in pinned if other is not each)
                return each.call(function, args, kwargs)
        restore = self._apply_settings()
        first, self._called = not self._called, True
        try:
            result = self._traced(function, args, kwargs)
        finally:
            restore()
        self._pin(first)
        return result

    def _still_cached(self, guards: Any) -> bool:
        """Dynamo drops an entry on a reset, or when a guarded object dies."""
        if hasattr(guards, "cache_entry"):  # quicker, but later PyTorch keeps no such link
            return guards.cache_entry is not None
        entries = eval_frame._debug_get_cache_entry_list(self._entry.__code__)
        return any(entry.guard_manager is guards for entry in entries)

    def _pin(self, first: bool) -> None:
        """Let calls skip Dynamo that are like the first, or like two in a row, as in decoding."""
        # Dynamo moves the entry that it used to the front. Were it another, its guards would tell.
        for entry in eval_frame._debug_get_cache_entry_list(self._entry.__code__)[:1]:
            guards, before = entry.guard_manager, self._last
            self._last = guards
            due = self.graphs == 1 if first else guards is before
            is_new = all(each.guards is not guards for each in self._pinned)
            if due and is_new and entry.code and (graph := _sole_graph(entry.code)):
                self._unpin(lambda each: not self._still_cached(each.guards))
                self._pinned = _Direct(entry, graph, self._entry.__globals__), *self._pinned
                self.direct |= first

    def _unpin(self, is_spent: Callable[[_Direct], bool]) -> None:
        spent = [*filter(is_spent, self._pinned)]
        self._pinned = tuple(each for each in self._pinned if each not in spent)
        for each in spent:
            self._entry.__globals__.pop(each.name, None)

    def close(self) -> None:
        """Drop what was compiled. Dynamo holds on to every back end that it has seen."""
        self._unpin(lambda _: True)
        self._last = self._compiler = None
        eval_frame.reset_code(self._entry.__code__)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        assert self._compiler is not None, "called after close()"
        below_break = InstructionTranslator.current_tx().f_code is not self._entry.__code__
        if below_break and not (self._shares or _CAN_ISOLATE):
            self._shares = True
            Compiled._sharers += 1
        compiled = self._compiler(graph, inputs)
        self.graphs += 1
        return compiled

    def _apply_settings(self) -> Callable[[], None]:
        limit = max(config.recompile_limit, _RECOMPILES * (1 + Compiled._sharers))
        if limit != self._limit:
            known = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
            self._configure = config._make_closure_patcher(recompile_limit=limit, **known)  # type: ignore[attr-defined]
            self._limit = limit
        return self._configure()
