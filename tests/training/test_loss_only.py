"""`warpsmith.loss_only`, and the loader's use of it."""

import pytest
import torch
from compiler.agreement import compiled

import warpsmith
from warpsmith.programs.loader import load
from warpsmith.programs.request import Request

hf = pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}


def gpt2():
    config = hf.GPT2Config(**SMALL, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    return hf.GPT2LMHeadModel(config)


def test_one_graph_gives_the_loss_and_the_models_gradients():
    model, ids = gpt2(), torch.randint(50, (2, 9))
    inputs = {"input_ids": ids, "labels": ids}
    expected = model(**inputs).loss
    wrapped = warpsmith.loss_only(model)
    assert list(map(id, wrapped.parameters())) == list(map(id, model.parameters()))
    fast, backend = compiled(wrapped, fullgraph=True)
    loss = fast(**inputs)
    got, wanted = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected))
    torch.testing.assert_close((loss, got), (expected, wanted))
    assert backend.graphs == 1
    assert not wrapped.eval().training and not model.training


def test_a_result_without_a_loss_needs_a_function():
    ids = torch.randint(50, (2, 9))
    with pytest.raises(warpsmith.InputError, match=r"returned no `loss`: pass labels"):
        warpsmith.loss_only(gpt2())(ids)
    with pytest.raises(warpsmith.InputError, match="Module instance"):
        warpsmith.loss_only(torch.sum)
    model, x = torch.nn.Linear(4, 4), torch.randn(4)
    assert warpsmith.loss_only(model, torch.sum)(x) == model(x).sum()


@pytest.mark.parametrize(
    "kind",
    [
        "GPT2LMHeadModel",
        "BertForSequenceClassification",
        "BertForTokenClassification",
        "T5ForConditionalGeneration",
        "BertModel",
    ],
)
def test_the_loader_gives_labels_for_training(kind, tmp_path):
    config = getattr(hf, kind).config_class(**SMALL, architectures=[kind], d_ff=8)
    config.save_pretrained(tmp_path)
    loaded = load(f"hf:{tmp_path}", Request(torch.device("cpu"), batch=2, length=5, training=True))
    result = loaded.model(**loaded.inputs)
    assert all(part.training for part in loaded.model.modules())
    if kind == "BertModel":
        assert "labels" not in loaded.inputs and result.last_hidden_state.requires_grad
    else:
        assert result.shape == () and result.requires_grad and result > 0
