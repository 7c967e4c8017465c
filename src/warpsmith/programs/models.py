"""The reference models: public architectures, unmodified, with random weights.

Those whose names end in `_train` are in train mode and return their loss alone.
"""

from collections.abc import Callable
from typing import Any

import torch

from warpsmith.programs.loss import LossOnly
from warpsmith.programs.request import Request, extra

Built = tuple[torch.nn.Module, tuple[Any, ...] | dict[str, Any]]


def _text(
    architecture: str,
    batch: int,
    length: int,
    little: dict[str, int],
    attention: str = "eager",
    **settings: int,
) -> Callable[[Request], Built]:
    """`little` holds the settings that shrink the model for `--small`."""

    def build(request: Request) -> Built:
        kind = getattr(extra("transformers", "hf"), architecture)
        shrunk = {**little, "vocab_size": 1000} if request.small else {}
        config = kind.config_class(**{**settings, **shrunk})
        config._attn_implementation = attention
        config.use_cache = False
        with request.device:
            model = kind(config).to(request.dtype or torch.bfloat16).eval()
        shape = (2, 37) if request.small else (batch, length)
        shape = request.batch or shape[0], request.length or shape[1]
        return model, {"input_ids": torch.randint(1000, shape, device=request.device)}

    return build


def _with_loss(text: Callable[[Request], Built]) -> Callable[[Request], Built]:
    def build(request: Request) -> Built:
        model, inputs = text(request)
        assert isinstance(inputs, dict)
        return LossOnly(model).train(), {**inputs, "labels": inputs["input_ids"]}

    return build


def _mean_square(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().square().mean()


def _convnext(request: Request) -> Built:
    family = extra("torchvision.models.convnext", "timm")
    if request.small:
        stages = [family.CNBlockConfig(8, 16, 1), family.CNBlockConfig(16, None, 2)]
        model, batch, side = family.ConvNeXt(stages, 0.1, num_classes=10), 4, 32
    else:
        model, batch, side = family.convnext_tiny(), 128, 224
    dtype, side = request.dtype or torch.bfloat16, request.length or side
    images = torch.randn(request.batch or batch, 3, side, side, device=request.device)
    return LossOnly(model.to(request.device, dtype), _mean_square).train(), (images.to(dtype),)


def _vision(name: str, full: int, small: int, **settings: Any) -> Callable[[Request], Built]:
    def build(request: Request) -> Built:
        dtype, side = request.dtype or torch.bfloat16, small if request.small else full
        model = getattr(extra("torchvision.models", "timm"), name)(**settings)
        shape = request.batch or 1, 3, *[request.length or side] * 2
        images = torch.randn(shape, device=request.device).to(dtype)
        return model.to(request.device, dtype).eval(), (images,)

    return build


_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
_BERT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_GEMMA = {**_BERT, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 16}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
_NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}

MODELS: dict[str, Callable[[Request], Built]] = {
    "t5_enc_b8_s2048": _text("T5EncoderModel", 8, 2048, _T5),
    "gemma2_4l_b2_s4096": _text("Gemma2Model", 2, 4096, _GEMMA, num_hidden_layers=4),
    "bert_b1_s128": _text("BertModel", 1, 128, _BERT, "sdpa"),
    "resnet18_b1": _vision("resnet18", 224, 32),
    "inception_b1": _vision("inception_v3", 299, 75, aux_logits=False, init_weights=False),
    "gemma2_4l_b2_s4096_train": _with_loss(
        _text("Gemma2ForCausalLM", 2, 4096, _GEMMA, num_hidden_layers=4)
    ),
    "gpt2_b16_s1024_train": _with_loss(
        _text("GPT2LMHeadModel", 16, 1024, _GPT2, "sdpa", **_NO_DROPOUT)
    ),
    "convnext_t_b128_train": _convnext,
}
