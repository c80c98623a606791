"""Small random models of many families, against eager mode through both routes and in training.

python tests/python/pytorch/architectures.py [PATTERN] [--route compile export train]
"""

import argparse
import copy
import functools
import re
import sys
import warnings

import diffusers
import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_leaves

import ferrule
from ferrule._torch.layout import to_torch

TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "use_cache": False}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("attention_heads", 4), ("ffn_dim", 48))
}
VISION = {key: size for key, size in TEXT.items() if key != "vocab_size"} | {"image_size": 32, "patch_size": 8}
AUDIO = TEXT | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8}
AUDIO |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0, "layerdrop": 0}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def tokens():
    return {"input_ids": torch.randint(3, 64, (2, 9)), "attention_mask": (torch.arange(18).view(2, 9) < 16).long()}


def translation():
    return tokens() | {"decoder_input_ids": torch.randint(3, 64, (2, 5))}


def pixels(side=32):
    return {"pixel_values": torch.randn(2, 3, side, side)}


def sound():
    return {"input_values": torch.randn(2, 200)}


def spectrogram():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(3, 64, (2, 5))}


def from_transformers(name, inputs, **settings):
    def build():
        model = getattr(transformers, name)
        return model(model.config_class(**settings)), inputs()

    return build


def from_timm(name, side=32, **settings):
    return lambda: (
        timm.create_model(name, num_classes=5, **settings),
        {"x": torch.randn(2, 3, side, side)},
    )


def from_torchvision(name, shape=(2, 3, 64, 64), argument="x", **settings):
    return lambda: (
        torchvision.models.get_model(name, **settings),
        {argument: torch.randn(shape)},
    )


def from_diffusers(name, inputs, **settings):
    return lambda: (getattr(diffusers, name)(**settings), inputs())


def latents(**more):
    return {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 500]), **more}


class Detector(torch.nn.Module):
    """The second stage of an R-CNN, with what torchvision has for it."""

    def __init__(self):
        super().__init__()
        self.stem, self.offsets = torch.nn.Conv2d(3, 8, 3, 2), torch.nn.Conv2d(8, 18, 3)
        self.deformed, self.head = torchvision.ops.DeformConv2d(8, 8, 3), torch.nn.Linear(32, 1)

    def forward(self, x, boxes):
        features = self.stem(x).relu()
        features = self.deformed(features, self.offsets(features))
        scores = self.head(torchvision.ops.roi_align(features, [boxes], 2, 0.5).flatten(1))[:, 0]
        kept = torchvision.ops.nms(boxes, scores, 0.3)
        return scores[kept], boxes[kept]


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(17, 8, 2, batch_first=True, bidirectional=True)
        self.gru = torch.nn.GRU(16, 8, batch_first=True)

    def forward(self, x):
        spectra = torch.stft(x, 32, 16, window=torch.hann_window(32), return_complex=True)
        return self.gru(self.lstm(spectra.abs().log1p().mT)[0])[0]


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(64, 8, mode=mode) for mode in ("sum", "mean", "max"))
        self.head = torch.nn.Linear(9, 1)

    def forward(self, ids, offsets):
        features = torch.stack([bag(ids, offsets) for bag in self.bags], 1)
        return self.head((features @ features.mT).flatten(1))


UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
ARCHITECTURES = {
    "bert": from_transformers("BertForMaskedLM", tokens, **TEXT),
    "deberta": from_transformers(
        "DebertaV2Model", tokens, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": from_transformers("ModernBertModel", tokens, **TEXT, pad_token_id=0, local_attention=4),
    "fnet": from_transformers("FNetModel", lambda: {"input_ids": tokens()["input_ids"]}, **TEXT),
    "gpt2": from_transformers("GPT2LMHeadModel", tokens, **TEXT, use_cache=False),
    "llama": from_transformers("LlamaForCausalLM", tokens, **DECODER),
    "gemma3": from_transformers("Gemma3ForCausalLM", tokens, **DECODER, head_dim=8, sliding_window=4),
    "bloom": from_transformers("BloomForCausalLM", tokens, **TEXT, use_cache=False),
    "mixtral": from_transformers("MixtralForCausalLM", tokens, **DECODER, num_local_experts=4),
    "qwen3_moe": from_transformers(
        "Qwen3MoeForCausalLM", tokens, **DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "gpt_oss": from_transformers(
        "GptOssForCausalLM", tokens, **DECODER, head_dim=8, num_local_experts=4, num_experts_per_tok=2
    ),
    "mamba": from_transformers("MambaForCausalLM", tokens, **TEXT, state_size=4, use_cache=False),
    "mamba2": from_transformers(
        "Mamba2ForCausalLM",
        tokens,
        **TEXT,
        num_heads=4,
        head_dim=16,
        n_groups=2,
        state_size=4,
        chunk_size=4,
        use_cache=False,
    ),
    "t5": from_transformers(
        "T5ForConditionalGeneration",
        translation,
        vocab_size=64,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=4,
        use_cache=False,
    ),
    "bart": from_transformers("BartForConditionalGeneration", translation, **SEQ2SEQ),
    "whisper": from_transformers(
        "WhisperForConditionalGeneration",
        spectrogram,
        **SEQ2SEQ,
        **SPECIAL_TOKENS,
        num_mel_bins=8,
        max_source_positions=10,
    ),
    "wav2vec2": from_transformers("Wav2Vec2ForCTC", sound, **AUDIO),
    "wavlm": from_transformers("WavLMModel", sound, **AUDIO),
    "vit": from_transformers("ViTForImageClassification", pixels, **VISION),
    "dinov2": from_transformers("Dinov2Model", functools.partial(pixels, 48), **VISION),
    "swin": from_transformers(
        "SwinModel", pixels, image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4
    ),
    "segformer": from_transformers(
        "SegformerForSemanticSegmentation", pixels, hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8
    ),
    "yolos": from_transformers(
        "YolosForObjectDetection", pixels, **VISION | {"image_size": [40, 48]}, num_detection_tokens=4
    ),
    "detr": from_transformers(
        "DetrForObjectDetection",
        pixels,
        **SEQ2SEQ,
        num_queries=4,
        backbone_config={
            "model_type": "resnet",
            "embedding_size": 8,
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "out_features": ["stage2"],
        },
    ),
    "resnet": from_timm("test_resnet", 64),
    "efficientnet": from_timm("test_efficientnet", 64),
    "convnext": from_timm("test_convnext"),
    "nfnet": from_timm("test_nfnet"),
    "byobnet": from_timm("test_byobnet", 64),
    "mambaout": from_timm("test_mambaout"),
    "pooled_vit": from_timm("test_vit3", img_size=32),
    "resnet18": from_torchvision("resnet18"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", argument="input", weights_backbone=None),
    "video": from_torchvision("mc3_18", (2, 3, 4, 16, 16)),
    "unet": from_diffusers(
        "UNet2DModel",
        latents,
        **UNET,
        in_channels=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "conditional_unet": from_diffusers(
        "UNet2DConditionModel",
        lambda: latents(encoder_hidden_states=torch.randn(2, 5, 8)),
        **UNET,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ),
    "autoencoder": from_diffusers(
        "AutoencoderKL",
        lambda: {"sample": torch.randn(2, 3, 16, 16)},
        **UNET,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "dit": from_diffusers(
        "DiTTransformer2DModel",
        lambda: {
            "hidden_states": torch.randn(2, 4, 8, 8),
            "timestep": torch.tensor([3, 500]),
            "class_labels": torch.tensor([1, 7]),
        },
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        sample_size=8,
    ),
    "detector": lambda: (
        Detector(),
        {"x": torch.randn(1, 3, 32, 32), "boxes": torch.rand(12, 2, 2).cumsum(1).flatten(1) * 16},
    ),
    "recurrent": lambda: (Recurrent(), {"x": torch.randn(2, 160)}),
    "recommender": lambda: (Recommender(), {"ids": torch.randint(64, (12,)), "offsets": torch.tensor([0, 3, 3, 8])}),
}


def tensors(outputs):
    return [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]


def assert_near(actual, expected, tolerance=2e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * theirs.abs().max().item())


def compiled(module):
    torch._dynamo.reset()
    return torch.compile(module, backend="ferrule", options={"fallback": False, "threads": 1})


@torch.no_grad()
def check_compile(module, inputs):
    assert_near(tensors(compiled(module.eval())(**inputs)), tensors(module(**inputs)))


@torch.no_grad()
def check_export(module, inputs):
    expected = tensors(module.eval()(**inputs))
    arrays = ferrule.compile(torch.export.export(module, (), inputs), threads=1).run(inputs).values()
    assert_near([to_torch(array, each.dtype) for array, each in zip(arrays, expected, strict=False)], expected)


def check_train(module, inputs):
    """Batch norms train. Dropout does not, since it draws other numbers than eager mode's."""
    for part in module.modules():
        part.training = isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
    losses = []
    for model, prepare in ((copy.deepcopy(module), lambda model: model), (module, compiled)):
        forward, optimizer, history = prepare(model), torch.optim.SGD(model.parameters(), 0.02), []
        for _ in range(4):
            loss = (tensors(forward(**inputs))[0] - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            history.append(loss.detach())
        losses.append(torch.stack(history))
    assert losses[0][-1] < losses[0][0]
    assert_near([losses[1]], [losses[0]], 2e-3)


ROUTES = {"compile": check_compile, "export": check_export, "train": check_train}


def check(name, route):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        ROUTES[route](*ARCHITECTURES[name]())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--route", nargs="+", choices=ROUTES, default=list(ROUTES))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    failures = 0
    for name in filter(re.compile(arguments.pattern).search, ARCHITECTURES):
        for route in arguments.route:
            try:
                check(name, route)
            except Exception as error:
                failures += 1
                print(name, route, type(error).__name__, " ".join(str(error).split())[:400], flush=True)
            else:
                print(name, route, "passed", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
