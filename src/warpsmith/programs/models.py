"""The reference models: public architectures, unmodified, with random weights.

Those whose names end in `_train` are in train mode and return their loss alone.
"""

from collections.abc import Callable
from typing import Any

import torch

from warpsmith.programs.loss import LossOnly
from warpsmith.programs.request import Request, extra

Built = tuple[torch.nn.Module, tuple[Any, ...] | dict[str, Any]]


def _transformer(architecture: str, request: Request, attention: str, **settings: Any) -> Any:
    kind = getattr(extra("transformers", "hf"), architecture)
    config = kind.config_class(**settings)
    config._attn_implementation = attention
    config.use_cache = False
    with request.device:
        return kind(config).to(request.dtype or torch.bfloat16).eval()


def _text(
    architecture: str,
    batch: int,
    length: int,
    little: dict[str, int],
    attention: str = "eager",
    **settings: Any,
) -> Callable[[Request], Built]:
    """`little` holds the settings that shrink the model for `--small`."""

    def build(request: Request) -> Built:
        shrunk = {**little, "vocab_size": 1000} if request.small else {}
        model = _transformer(architecture, request, attention, **{**settings, **shrunk})
        shape = (2, 37) if request.small else (batch, length)
        shape = request.batch or shape[0], request.length or shape[1]
        return model, {"input_ids": torch.randint(1000, shape, device=request.device)}

    return build


def _with_loss(text: Callable[[Request], Built], classes: int = 0) -> Callable[[Request], Built]:
    """The labels are the tokens, or one of so many classes for each sequence."""

    def build(request: Request) -> Built:
        model, inputs = text(request)
        assert isinstance(inputs, dict)
        labels = inputs["input_ids"][:, 0] % classes if classes else inputs["input_ids"]
        return LossOnly(model).train(), {**inputs, "labels": labels}

    return build


def _with_mask(text: Callable[[Request], Built], decoded: int = 0) -> Callable[[Request], Built]:
    """With the mask that a tokeniser gives. A decoder gets one token in `decoded`."""

    def build(request: Request) -> Built:
        model, inputs = text(request)
        assert isinstance(inputs, dict)
        tokens = inputs["input_ids"]
        if decoded:
            inputs["decoder_input_ids"] = tokens[:, : -(-tokens.shape[1] // decoded)].clone()
        return model, {**inputs, "attention_mask": torch.ones_like(tokens)}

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


def _images(
    make: Callable[[Request], torch.nn.Module], full: int, small: int, batch: int
) -> Callable[[Request], Built]:
    def build(request: Request) -> Built:
        dtype, side = request.dtype or torch.bfloat16, small if request.small else full
        model = make(request)
        count = request.batch or (min(batch, 2) if request.small else batch)
        shape = count, 3, *[request.length or side] * 2
        images = torch.randn(shape, device=request.device).to(dtype)
        return model.to(request.device, dtype).eval(), (images,)

    return build


def _vision(
    name: str, full: int, small: int, batch: int = 1, **settings: Any
) -> Callable[[Request], Built]:
    def make(_: Request) -> Any:
        return getattr(extra("torchvision.models", "timm"), name)(**settings)

    return _images(make, full, small, batch)


def _timm(name: str, little: str, any_side: bool = True) -> Callable[[Request], Built]:
    """`little` is the family's smallest, which `--small` cuts to one block a stage."""

    def make(request: Request) -> Any:
        side = request.length or (64 if request.small else 224)
        settings: dict[str, Any] = {} if any_side else {"img_size": side}
        if request.small:
            settings |= {"depths": (1, 1, 1, 1), "num_classes": 10}
        return extra("timm", "timm").create_model(little if request.small else name, **settings)

    return _images(make, 224, 64, 32)


def _trained(vision: Callable[[Request], Built]) -> Callable[[Request], Built]:
    def build(request: Request) -> Built:
        model, inputs = vision(request)
        return LossOnly(model, _mean_square).train(), inputs

    return build


def _vit(request: Request) -> Built:
    sizes = (32, 16, 2, 2, 32, 64) if request.small else (224, 16, 12, 12, 768, 3072)
    names = "image_size", "patch_size", "num_layers", "num_heads", "hidden_dim", "mlp_dim"
    settings = dict(zip(names, sizes)) | {"image_size": request.length or sizes[0]}
    model, inputs = _vision("VisionTransformer", 224, 32, 64, **settings)(request)
    torch.nn.init.normal_(model.get_parameter("heads.head.weight"), std=0.02)  # it starts at zero
    return model, inputs


def _whisper(request: Request) -> Built:
    """The encoder of Whisper small, on 30 seconds of speech."""
    family = extra("transformers.models.whisper.modeling_whisper", "hf")
    width, layers, heads, positions = (32, 2, 2, 19) if request.small else (768, 12, 12, 1500)
    config = family.WhisperConfig(
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        max_source_positions=request.length or positions,
        attn_implementation="sdpa",
    )
    dtype, batch = request.dtype or torch.bfloat16, request.batch or (2 if request.small else 8)
    with request.device:
        features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        return family.WhisperEncoder(config).to(dtype).eval(), (features.to(dtype),)


def _wav2vec2(request: Request) -> Built:
    """The base model, on ten seconds of speech."""
    settings = {**_BERT, "conv_dim": (32,) * 7} if request.small else {}
    model = _transformer("Wav2Vec2ForCTC", request, "sdpa", **settings)
    batch, samples = (2, 8000) if request.small else (8, 160_000)
    sound = torch.randn(request.batch or batch, request.length or samples, device=request.device)
    return model, (sound.to(model.dtype),)


def _clip(request: Request) -> Built:
    """ViT-B/32, on as many captions as images."""
    towers = {"text_config": _BERT, "vision_config": {**_BERT, "image_size": 64, "patch_size": 16}}
    model = _transformer("CLIPModel", request, "sdpa", **(towers if request.small else {}))
    batch = request.batch or (4 if request.small else 256)
    with request.device:
        images = torch.randn(batch, 3, *[model.config.vision_config.image_size] * 2)
        tokens = torch.randint(1000, (batch, request.length or 77))
    return model, {"input_ids": tokens, "pixel_values": images.to(model.dtype)}


def _bart(layers: int, width: int, heads: int, inner: int) -> dict[str, int]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    return {"d_model": width, **both}


def _layers(count: int, width: int, heads: int, inner: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}
    return {"num_hidden_layers": count, **sizes, **others}


_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
_BERT = _layers(2, 32, 2, 64)
_GEMMA = {**_BERT, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 16}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
_NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
_DISTILBERT = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
_SHARED_HEADS = {**_BERT, "num_key_value_heads": 1}
_DEBERTA = _layers(
    12, 768, 12, 3072, vocab_size=128100, relative_attention=True, position_buckets=256,
    pos_att_type=["p2c", "c2p"], norm_rel_ebd="layer_norm", share_att_key=True,
    position_biased_input=False,
)  # fmt: skip
_TIED = {"tie_word_embeddings": True}
_QWEN = _layers(24, 896, 14, 4864, num_key_value_heads=2, **_TIED)
_SMOLLM = _layers(30, 576, 9, 1536, num_key_value_heads=3, vocab_size=49152, **_TIED)
_QWEN3 = _layers(28, 1024, 16, 3072, num_key_value_heads=8, **_TIED)
_LITTLE_QWEN3 = _layers(2, 64, 4, 128, head_dim=16, num_key_value_heads=2)
_OLMOE = _layers(4, 2048, 16, 1024)
_LITTLE_OLMOE = _layers(2, 64, 4, 32, num_experts=8, num_experts_per_tok=2, eos_token_id=2)
_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
_LITTLE_MODERNBERT = _layers(3, 64, 2, 96, local_attention=16, **_TOKENS)

# Fixed before any was measured. `advise` is not calibrated on them, nor any schedule tuned.
HELD_OUT: dict[str, Callable[[Request], Built]] = {
    "distilbert_b1_s128": _text("DistilBertModel", 1, 128, _DISTILBERT, "sdpa"),
    "mobilenet_v3_b1": _vision("mobilenet_v3_large", 224, 32),
    "vit_b16_b64": _vit,
    "swin_t_b32": _vision("swin_t", 224, 32, 32),
    "whisper_small_enc_b8": _whisper,
    "deberta_v3_b16_s512": _text("DebertaV2Model", 16, 512, _BERT, **_DEBERTA),
    "qwen2_05b_b1_s1024": _text("Qwen2ForCausalLM", 1, 1024, _SHARED_HEADS, "sdpa", **_QWEN),
    "electra_small_b32_s128_train": _with_loss(
        _text("ElectraForSequenceClassification", 32, 128, _BERT, "sdpa"), classes=2
    ),
    "efficientnet_b0_b128_train": _trained(_vision("efficientnet_b0", 224, 32, 128)),
    "smollm2_135m_b8_s1024_train": _with_loss(
        _text("LlamaForCausalLM", 8, 1024, _SHARED_HEADS, "sdpa", **_SMOLLM)
    ),
}
# One of each of several families, with their libraries' usual attention.
ARCHITECTURES: dict[str, Callable[[Request], Built]] = {
    "qwen3_06b_b1_s128": _text("Qwen3ForCausalLM", 1, 128, _LITTLE_QWEN3, "sdpa", **_QWEN3),
    "bart_base_b16_s512": _with_mask(
        _text(
            "BartForConditionalGeneration", 16, 512, _bart(2, 64, 2, 128), "sdpa",
            **_bart(6, 768, 12, 3072),
        ),
        decoded=4,
    ),
    "olmoe_4l_b4_s1024": _text("OlmoeForCausalLM", 4, 1024, _LITTLE_OLMOE, "sdpa", **_OLMOE),
    "maxvit_t_b32": _timm("maxvit_tiny_tf_224", "maxvit_pico_rw_256", any_side=False),
    "wav2vec2_base_b8": _wav2vec2,
    "modernbert_b4_s4096": _with_mask(
        _text("ModernBertModel", 4, 4096, _LITTLE_MODERNBERT, "sdpa")
    ),
    "clip_base_b256": _clip,
    "pvt_v2_b2_b32": _timm("pvt_v2_b2", "pvt_v2_b0"),
}  # fmt: skip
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
    **HELD_OUT,
    **ARCHITECTURES,
}
