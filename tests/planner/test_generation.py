"""Hugging Face's `generate` runs by the plan, whichever cache it uses."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import warpsmith

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
STATIC = {"cache_implementation": "static"}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 200}
HEADS = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


def optimized(device, plan):
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES, **HEADS)).to(device).eval()
    return model, warpsmith.optimize(model, {"input_ids": prompt(device)}, plans=[plan])


def prompt(device, length=9, batch=1):
    return torch.randint(200, (batch, length), device=device)


def agrees(fast, model, tokens, count=6, **options):
    """Each step's logits are those of one pass with no cache."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found = fast.generate(tokens, max_new_tokens=count, **options)
    with torch.no_grad():
        expected = model(found.sequences[:, :-1], use_cache=False).logits[:, -count:]
    assert_close(torch.stack(found.logits, 1), expected, rtol=1e-4, atol=1e-4)
    return found


def test_a_growing_cache_is_not_compiled_for_each_length(device):
    model, fast = optimized(device, "warpsmith")
    for length in (9, 12):
        agrees(fast, model, prompt(device, length))
    compiled = fast._warpsmith.plan.graphs
    agrees(fast, model, prompt(device, 5), count=20)
    assert 1 < compiled == fast._warpsmith.plan.graphs


@pytest.mark.parametrize(
    "plan", ["eager+graph", pytest.param("warpsmith+inductor+streams", marks=pytest.mark.gpu)]
)
def test_a_static_cache_stays_put_and_its_steps_are_replayed(graph_device, plan):
    if graph_device.type == "cpu" and "inductor" in plan:
        pytest.skip("Inductor's C++ loops cannot be recorded")
    model, fast = optimized(graph_device, plan)
    config = model.generation_config.compile_config = hf.CompileConfig()
    config._compile_all_devices = True  # as on a GPU, transformers would compile the steps itself
    graphs, results = fast._warpsmith.plan.captured, []
    for _ in range(6):
        before = graphs.replayed
        results.append(agrees(fast, model, prompt(graph_device), **STATIC))
    assert graphs.replayed == before + 6 and not graphs.reasons
    assert not hasattr(model, "_compiled_call")

    # What was returned is the caller's, and no later call has written to it.
    with torch.no_grad():
        expected = model(results[0].sequences[:, :-1]).past_key_values.layers[1].keys
    assert_close(results[0].past_key_values.layers[1].keys, expected, rtol=1e-4, atol=1e-4)


def test_a_kept_cache_serves_only_calls_like_its_own(graph_device):
    model, fast = optimized(graph_device, "eager+graph")
    with torch.inference_mode():
        agrees(fast, model, prompt(graph_device), **STATIC)
    for length, batch in ((9, 1), (4, 1), (9, 2), (14, 2)):
        agrees(fast, model, prompt(graph_device, length, batch), **STATIC)


def test_a_call_that_prepares_many_caches_holds_only_the_last(graph_device, monkeypatch):
    """As Whisper's does, one for each segment of a long recording."""
    model, fast = optimized(graph_device, "eager+graph")
    prepare, given, made = type(model)._prepare_static_cache, [], []

    def watched(self, *args, **kwargs):
        given[:] = args, kwargs
        return prepare(self, *args, **kwargs)

    def next_segment(_, logits):
        made.append(weakref.ref(fast._prepare_static_cache(*given[0], **given[1])))
        gc.collect()
        assert sum(cache() is not None for cache in made) == 1
        return logits

    monkeypatch.setattr(type(model), "_prepare_static_cache", watched)
    fast.generate(prompt(graph_device), max_new_tokens=3, logits_processor=[next_segment], **STATIC)
    assert len(made) == 3
