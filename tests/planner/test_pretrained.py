"""Pretrained models give eager's results on padded real text, and eager's tokens."""

import pytest
import torch
from planner.models import region_calls

import warpsmith

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


def pretrained(name, architecture):
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        return tokenizer, architecture.from_pretrained(name, attn_implementation="eager").eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def check(model, inputs, prompts):
    fast = warpsmith.optimize(model, inputs, plans=["warpsmith"], budget=10)
    regions = fast.report.plans[0].regions
    assert regions and all(region.verified for region in regions)
    with torch.no_grad():
        got, expected = fast(**inputs).logits, model(**inputs).logits
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)
    tokens, count = region_calls(lambda: fast.generate(**prompts, **GREEDY))
    assert torch.equal(tokens, model.generate(**prompts, **GREEDY))
    return fast, count


def test_t5():
    tokenizer, model = pretrained("google-t5/t5-small", hf.AutoModelForSeq2SeqLM)
    texts = ["The house is small.", "We walked along the river until it began to rain.", "Hello."]
    prompts = tokenizer(
        [f"translate English to German: {text}" for text in texts],
        padding=True,
        return_tensors="pt",
    )
    targets = tokenizer(["Das Haus ist klein.", "Wir gingen", "Hallo."], padding=True).input_ids
    inputs = {**prompts, "decoder_input_ids": torch.tensor(targets), "use_cache": False}
    fast, count = check(model, inputs, prompts)
    assert count >= 8 * model.config.num_decoder_layers
    with torch.no_grad():
        assert region_calls(lambda: fast.get_encoder()(**prompts))[1] >= model.config.num_layers


def test_gpt2():
    tokenizer, model = pretrained("distilbert/distilgpt2", hf.AutoModelForCausalLM)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    texts = ["The capital of France is", "Once upon a time, in a village by the sea, there", "Hi"]
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    _, count = check(model, prompts, prompts)
    assert count >= 8 * model.config.n_layer
