"""Tiny Hugging Face models, unmodified, with their attention in the compiler's own kernels."""

import copy

import pytest
import torch
from compiler.agreement import assert_agree, compiled, fallbacks

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
DECODER = {**SIZES, "vocab_size": 50, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
MODELS = {
    "Llama": ("LlamaModel", DECODER),
    "Gemma2": ("Gemma2Model", {**DECODER, "sliding_window": 40, "attn_logit_softcapping": 1.0}),
    "T5": (
        "T5EncoderModel",
        {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": 1},
    ),
    "GPT2": ("GPT2Model", {"n_embd": 32, "n_head": 2, "n_layer": 1, "use_cache": False}),
    "Bert": ("BertModel", {**SIZES, "vocab_size": 50}),
    "ViT": ("ViTModel", {**SIZES, "image_size": 24, "patch_size": 2}),
}
# Each model with each attention; static and dynamic sizes take turns.
RUNS = [
    (name, attention, (n + m) % 2 == 1, "cpu")
    for n, name in enumerate(MODELS)
    for m, attention in enumerate(["eager", "sdpa"])
] + [pytest.param(name, "eager", False, "cuda", marks=pytest.mark.gpu) for name in MODELS]


def tiny(name, attention):
    kind, settings = MODELS[name]
    config = getattr(transformers, f"{name}Config")(**settings, initializer_range=0.2)
    config._attn_implementation = attention
    try:
        return getattr(transformers, kind)(config).eval()
    except ValueError as refusal:
        if attention != "sdpa":
            raise
        pytest.skip(str(refusal))


def example(name, batch, length, device):
    if name == "ViT":
        return {"pixel_values": torch.randn(batch, 3, 24, 24, device=device)}
    mask = torch.ones(batch, length, dtype=torch.int64, device=device)
    mask[0, -9:] = 0
    return {"input_ids": torch.randint(50, (batch, length), device=device), "attention_mask": mask}


@pytest.mark.parametrize(("name", "attention", "dynamic", "device"), RUNS)
@torch.no_grad()
def test_model(name, attention, dynamic, device):
    model = tiny(name, attention).to(device)
    wide = copy.deepcopy(model).double()
    fast, backend = compiled(model, None, dynamic=dynamic)
    graphs = set()
    for batch, length in ((5, 150), (7, 171))[: 1 + dynamic]:
        inputs = example(name, batch, length, device)
        widened = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
        assert_agree(fast(**inputs)[0], model(**inputs)[0], wide(**widened)[0])
        graphs.add(backend.graphs)
    assert len(graphs) == 1
    assert set(fallbacks(backend)) <= {"hopper: its products are in float32"}
    left = {left.operation for left in backend.left}
    assert left.isdisjoint({"softmax", "scaled_dot_product_attention"}), backend.left
    kernels = [kernel for region in backend.regions for kernel in region.kernels()]
    assert any(kernel.name.startswith("ws_fold") for kernel in kernels)
