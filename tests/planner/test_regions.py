"""A wrong region is rejected inside a whole model, even where the model's output hides it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith
from warpsmith.compiler.backend import Region
from warpsmith.planner.search import _Search

hf = pytest.importorskip("transformers")
aten = torch.ops.aten
LENGTH = 40
SCALE = 0.125


def t5():
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    config._attn_implementation = "eager"
    model = hf.T5EncoderModel(config)
    attention = model.encoder.block[0].layer[0].SelfAttention
    attention.o.weight.data *= 0.01  # as in a deep model, one layer adds little to the stream
    return model


def gemma2():
    config = hf.Gemma2Config(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        query_pre_attn_scalar=int(SCALE**-2),
        use_cache=False,
    )
    config._attn_implementation = "eager"
    model = hf.Gemma2Model(config)
    model.embed_tokens.weight.data *= 1000
    return model


class Dropping(TorchDispatchMode):
    """Skips one step between the scores of attention and their softmax."""

    def __init__(self, step):
        super().__init__()
        self.step, self.dropped = step, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        packet = operation.overloadpacket
        scores = args and getattr(args[0], "shape", ())[1:] == (2, LENGTH, LENGTH)
        matches = {
            "cap": packet is aten.tanh,
            "scale": packet is aten.mul and isinstance(args[1], float) and args[1] == SCALE,
            "bias": packet in (aten.add, aten.add_),
            "mask": packet in (aten.add, aten.add_),
        }
        if scores and matches[self.step]:
            self.dropped += 1
            return args[0]
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("build", "step", "budget"),
    [
        (t5, "bias", 20),
        (gemma2, "cap", 20),
        (gemma2, "mask", 20),
        (gemma2, "scale", 20),
        (gemma2, "cap", 1e-6),  # too short for more than one draw
    ],
)
def test_a_region_that_drops_a_step_is_rejected(build, step, budget, monkeypatch):
    model, inputs = build().bfloat16().eval(), {"input_ids": torch.randint(1, 64, (3, LENGTH))}
    honest, mode, wrong = Region.__call__, Dropping(step), set()

    def sabotaged(region, *args):
        results, before = honest(region, *args), mode.dropped
        with mode:
            faulty = region.reference(*args)
        if mode.dropped == before:
            return results
        wrong.add(region.name)
        return faulty

    # The check of the whole runs first here, to show that it would have let the fault through.
    whole, verify_regions = [], _Search._verify

    def verify_whole_first(search, candidate, calls):
        whole.append(search.checks.whole(candidate.view))
        verify_regions(search, candidate, calls)

    monkeypatch.setattr(Region, "__call__", sabotaged)
    monkeypatch.setattr(_Search, "_verify", verify_whole_first)
    with pytest.raises(warpsmith.VerificationError) as caught:
        warpsmith.optimize(model, inputs, plans=["warpsmith"], budget=budget)
    (plan,) = caught.value.report.plans
    assert wrong and whole[0], whole
    assert (plan.status, plan.verified) == ("rejected", False)
    (rejected,) = [region for region in plan.regions if region.verified is False]
    assert rejected.name in wrong and rejected.name in plan.reason


@pytest.mark.parametrize("build", [t5, gemma2])
def test_honest_regions_are_accepted(build):
    model, inputs = build().bfloat16().eval(), {"input_ids": torch.randint(1, 64, (3, LENGTH))}
    (plan,) = warpsmith.optimize(model, inputs, plans=["warpsmith"], budget=20).report.plans
    assert plan.direct and plan.regions and all(region.verified for region in plan.regions)
