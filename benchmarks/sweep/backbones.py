"""Models of transformers, for text, images, video and speech. No token count is a multiple of 3."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from cases import Case, Suite, padding_mask
from torch import Tensor, nn, randn

SUITE = Suite("transformers", ["ulysses", "ring"])

LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
SEQ2SEQ = {"d_model": 64, "vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}


def add(name: str, inputs: Callable[[], Tensor | dict[str, Any]], **config: Any) -> None:
    def model() -> nn.Module:
        cls = getattr(transformers, name)
        built = cls(cls.config_class(**config))
        with torch.no_grad():
            for weight in built.parameters():
                if weight.ndim > 1:  # their own are so small that attention would be nearly uniform
                    weight.normal_(std=weight[0].numel() ** -0.5)
        return built

    SUITE.cases.append(Case(name, model, inputs))


def tokens(length: int) -> Tensor:
    return torch.randint(3, 97, (2, length))


def text() -> dict[str, Any]:
    return {"input_ids": tokens(211), "attention_mask": padding_mask(211, 211, 90)}


def translation() -> dict[str, Any]:
    return text() | {"decoder_input_ids": tokens(101)}


def image() -> Tensor:
    return randn(2, 3, 60, 60)


add("BartForConditionalGeneration", translation, **SEQ2SEQ)
add("BertModel", text, **TEXT)
add("BloomForCausalLM", text, vocab_size=97, hidden_size=64, n_layer=2, n_head=4)
add("CLIPVisionModel", image, **LAYERS, image_size=60, patch_size=4)
add("DebertaV2Model", text, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=32)
add(
    "Dinov2Model",
    image,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    image_size=32,
    patch_size=4,
)
add("Gemma2ForCausalLM", text, **DECODER, sliding_window=32)
add("GPT2LMHeadModel", text, vocab_size=97, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)
add("GPTNeoXForCausalLM", text, **TEXT)
add("LlamaForCausalLM", lambda: tokens(211), **DECODER)
add("MistralForCausalLM", text, **DECODER, sliding_window=32)
add("MixtralForCausalLM", text, **DECODER, num_local_experts=4)
add("ModernBertModel", text, **TEXT, local_attention=32, cls_token_id=1, sep_token_id=2)
add("Qwen3MoeForCausalLM", text, **DECODER, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64)
add(
    "SwinModel",
    lambda: randn(2, 3, 64, 64),
    image_size=64,
    patch_size=2,
    embed_dim=16,
    depths=(2, 2),
    num_heads=(2, 4),
    window_size=4,
)
add(
    "T5ForConditionalGeneration",
    translation,
    vocab_size=97,
    d_model=64,
    d_kv=16,
    d_ff=128,
    num_layers=2,
    num_heads=4,
)
add("VideoMAEModel", lambda: randn(2, 8, 3, 28, 28), **LAYERS, image_size=28, patch_size=4, num_frames=8)
add("ViTForImageClassification", image, **LAYERS, image_size=60, patch_size=4, num_labels=10)
add(
    "Wav2Vec2Model",
    lambda: randn(2, 4240),
    **LAYERS,
    conv_dim=(8, 8, 8),
    conv_stride=(5, 2, 2),
    conv_kernel=(10, 3, 3),
    num_conv_pos_embeddings=16,
)
add(
    "WhisperForConditionalGeneration",
    lambda: {"input_features": randn(2, 8, 422), "decoder_input_ids": tokens(101)},
    **SEQ2SEQ,
    num_mel_bins=8,
    max_source_positions=211,
    decoder_start_token_id=1,
)
