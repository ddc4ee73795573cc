"""Stock architectures from transformers, timm and diffusers, at tiny sizes and with their usual weights."""

from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional as fn

from torch_models import Batch

Architecture = Callable[[], tuple[nn.Module, Batch]]
WORDS = 96
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = SMALL | {"vocab_size": WORDS, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
ENCODER_DECODER = {"vocab_size": WORDS, "d_model": 32, "use_cache": False, "pad_token_id": 1} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}


class Step(nn.Module):
    """Gives `loss(net, **batch)`."""

    def __init__(self, net: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, **batch: Tensor) -> Tensor:
        return self.loss(self.net, **batch)


def _words(*shape: int) -> Tensor:
    return torch.randint(2, WORDS, shape)


def _with_own_loss(net: Any, **batch: Tensor) -> tuple[nn.Module, Batch]:
    return Step(net, lambda net, **batch: net(**batch).loss), batch


def _text(kind: Any, **config: Any) -> Architecture:
    def make() -> tuple[nn.Module, Batch]:
        net = kind(kind.config_class(**config))
        net.loss_type = "ForCausalLM"
        return _with_own_loss(net, input_ids=_words(2, 24), labels=_words(2, 24))

    return make


def _timm(name: str, size: int = 32, **config: Any) -> Architecture:
    def make() -> tuple[nn.Module, Batch]:
        net = timm.create_model(name, num_classes=10, **config)
        batch = {"x": torch.randn(4, 3, size, size), "y": torch.randint(10, (4,))}
        return Step(net, lambda net, x, y: fn.cross_entropy(net(x), y)), batch

    return make


def _regression(net: Any, predict: Callable[..., Tensor], **batch: Tensor) -> tuple[nn.Module, Batch]:
    with torch.no_grad():
        batch["target"] = torch.randn_like(predict(net, **batch))
    return Step(net, lambda net, target, **batch: fn.mse_loss(predict(net, **batch), target)), batch


def _whisper() -> tuple[nn.Module, Batch]:
    tokens = {
        "bos_token_id": 0,
        "eos_token_id": 0,
        "decoder_start_token_id": 0,
        "begin_suppress_tokens": None,
    }
    config = hf.WhisperConfig(num_mel_bins=8, max_source_positions=16, **ENCODER_DECODER, **tokens)
    net = hf.WhisperForConditionalGeneration(config)
    return _with_own_loss(net, input_features=torch.randn(2, 8, 32), labels=_words(2, 12))


def _wav2vec2() -> tuple[nn.Module, Batch]:
    front = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **SMALL, **front, **positions, mask_time_prob=0.0, layerdrop=0.0, attention_dropout=0.0
    )
    net = hf.Wav2Vec2ForSequenceClassification(config)
    net.freeze_feature_encoder()  # as for fine-tuning
    return _with_own_loss(net, input_values=torch.randn(2, 400), labels=torch.randint(2, (2,)))


def _clip() -> tuple[nn.Module, Batch]:
    text = SMALL | {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 2}
    config = hf.CLIPConfig(text_config=text, vision_config=SMALL | {"image_size": 16, "patch_size": 4})
    batch = {"input_ids": _words(4, 12), "pixel_values": torch.randn(4, 3, 16, 16)}
    return Step(hf.CLIPModel(config), lambda net, **batch: net(**batch, return_loss=True).loss), batch


def _video() -> tuple[nn.Module, Batch]:
    net = hf.VideoMAEForVideoClassification(
        hf.VideoMAEConfig(image_size=16, patch_size=4, num_frames=4, **SMALL)
    )
    return _with_own_loss(net, pixel_values=torch.randn(2, 4, 3, 16, 16), labels=torch.randint(2, (2,)))


def _segformer() -> tuple[nn.Module, Batch]:
    stages = {"depths": [1, 1], "hidden_sizes": [8, 16], "sr_ratios": [2, 1], "num_attention_heads": [1, 2]}
    config = hf.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=16, num_labels=5, drop_path_rate=0.0, **stages
    )
    net = hf.SegformerForSemanticSegmentation(config)
    return _with_own_loss(net, pixel_values=torch.randn(2, 3, 32, 32), labels=torch.randint(5, (2, 32, 32)))


def _unet() -> tuple[nn.Module, Batch]:
    net = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    batch = {"x": torch.randn(2, 4, 8, 8), "t": torch.randint(20, (2,)), "text": torch.randn(2, 5, 12)}
    return _regression(net, lambda net, x, t, text: net(x, t, text).sample, **batch)


def _dit() -> tuple[nn.Module, Batch]:
    net = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=8, num_embeds_ada_norm=20)
    net.transformer_blocks[0].norm1.emb.class_embedder.dropout_prob = 0.0
    batch = {"x": torch.randn(2, 4, 8, 8), "t": torch.randint(20, (2,)), "y": torch.randint(20, (2,))}
    return _regression(net, lambda net, x, t, y: net(x, t, y).sample, **batch)


def _autoencoder() -> tuple[nn.Module, Batch]:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    net = diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks)
    return _regression(net, lambda net, x: net(x).sample, x=torch.randn(2, 3, 12, 12))


ARCHITECTURES: dict[str, dict[str, Architecture]] = {
    "text": {
        "GPT-2": _text(hf.GPT2LMHeadModel, n_layer=1, n_embd=32, n_head=4, vocab_size=WORDS, use_cache=False),
        "BERT": _text(hf.BertForMaskedLM, **SMALL, vocab_size=WORDS),
        "Llama": _text(hf.LlamaForCausalLM, **DECODER),
        "Gemma 2": _text(hf.Gemma2ForCausalLM, **DECODER, head_dim=8, sliding_window=8),
        "GPT-NeoX": _text(hf.GPTNeoXForCausalLM, **SMALL, vocab_size=WORDS, use_cache=False),
        "BLOOM": _text(
            hf.BloomForCausalLM, n_layer=1, n_head=4, hidden_size=32, vocab_size=WORDS, use_cache=False
        ),
        "DeBERTa": _text(
            hf.DebertaV2ForMaskedLM,
            **SMALL,
            vocab_size=WORDS,
            relative_attention=True,
            position_buckets=8,
            pos_att_type=["p2c", "c2p"],
        ),
        "T5": _text(
            hf.T5ForConditionalGeneration,
            num_layers=1,
            d_model=32,
            d_ff=48,
            d_kv=4,
            vocab_size=WORDS,
            use_cache=False,
            decoder_start_token_id=0,
            dropout_rate=0.0,
        ),
        "Mamba": _text(
            hf.MambaForCausalLM,
            hidden_size=16,
            num_hidden_layers=1,
            state_size=4,
            vocab_size=WORDS,
            use_cache=False,
        ),
    },
    "mixture of experts": {
        "Mixtral": _text(hf.MixtralForCausalLM, **DECODER, num_local_experts=4, output_router_logits=True),
        "Qwen3-MoE": _text(
            hf.Qwen3MoeForCausalLM, **DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
        ),
    },
    "vision": {
        "ResNet": _timm("test_resnet"),
        "EfficientNet": _timm("test_efficientnet"),
        "ConvNeXt": _timm("test_convnext"),
        "NFNet": _timm("test_nfnet"),
        "ViT": _timm("test_vit", img_size=32, depth=1),
        "Swin": _timm(
            "swin_tiny_patch4_window7_224",
            img_size=32,
            window_size=4,
            embed_dim=12,
            depths=(2, 1),
            num_heads=(2, 2),
            drop_path_rate=0.0,
        ),
        "EfficientNet with group norm": _timm("test_efficientnet_gn"),
        "SegFormer": _segformer,
        "CLIP": _clip,
        "VideoMAE": _video,
    },
    "speech": {"Whisper": _whisper, "wav2vec 2.0": _wav2vec2},
    "diffusion": {"U-Net": _unet, "DiT": _dit, "AutoencoderKL": _autoencoder},
}
BY_NAME = {name: make for kind in ARCHITECTURES.values() for name, make in kind.items()}
