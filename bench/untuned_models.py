"""Whole models that no kernel was tuned for, with random weights, and their inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from export import RESIDUAL_SCALE, calibrate_batch_norms, perturb_vectors
from models import VOCABULARY, Feeds
from workload import Operand, indices, normal


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Any) -> Any:
        return self.shortcut(x) + self.branch(x)


class PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Any) -> Any:
        mixed = functional.scaled_dot_product_attention(
            *self.project(x.flatten(2).transpose(-1, -2)[:, None]).chunk(3, -1)
        )
        return self.out(mixed).transpose(-1, -2).reshape(x.shape)


def image_decoder() -> nn.Module:
    """The decoder of Stable Diffusion's autoencoder."""

    def unit(before: int, after: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, before, 1e-6), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)]

    def block(before: int, after: int) -> nn.Module:
        shortcut = None if before == after else nn.Conv2d(before, after, 1)
        return Residual(*unit(before, after), *unit(after, after), shortcut=shortcut)

    attention = Residual(nn.GroupNorm(32, 512, 1e-6), PixelAttention(512))
    layers = [nn.Conv2d(4, 512, 3, padding=1), block(512, 512), attention, block(512, 512)]
    for before, after in ((512, 512), (512, 512), (512, 256), (256, 128)):
        layers += [block(before, after), block(after, after), block(after, after)]
        if after > 128:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)]
    return nn.Sequential(*layers, *unit(128, 3))


class UNet(nn.Module):
    def __init__(self, rank: int, before: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        conv, norm, pool, transposed = (
            getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm", "MaxPool", "ConvTranspose")
        )
        width, *deeper = widths

        def stage(first: int) -> nn.Module:
            units = ((conv(each, width, 3, padding=1), norm(width), nn.ReLU()) for each in (first, width))
            return nn.Sequential(*(layer for unit in units for layer in unit))

        self.down, self.inner = stage(before), None
        if deeper:
            self.inner = nn.Sequential(pool(2), UNet(rank, width, tuple(deeper)), transposed(deeper[0], width, 2, 2))
            self.up = stage(2 * width)

    def forward(self, x: Any) -> Any:
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


def style_transfer() -> nn.Module:
    """Johnson et al.'s network, with resizing in place of transposed convolutions."""

    def unit(before: int, after: int, size: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(before, after, size, stride)
        return [nn.ReflectionPad2d(size // 2), conv, nn.InstanceNorm2d(after, affine=True), nn.ReLU()]

    return nn.Sequential(
        *unit(3, 32, 9),
        *unit(32, 64, 3, 2),
        *unit(64, 128, 3, 2),
        *(Residual(*unit(128, 128, 3), *unit(128, 128, 3)[:-1]) for _ in range(5)),
        *(layer for width in (128, 64) for layer in (nn.Upsample(scale_factor=2), *unit(width, width // 2, 3))),
        *unit(32, 3, 9)[:2],
    )


def vocoder() -> nn.Module:
    """MelGAN's generator."""
    layers, width = [nn.ReflectionPad1d(3), nn.Conv1d(80, 512, 7)], 512
    for rate in (8, 8, 2, 2):
        layers += [nn.LeakyReLU(0.2), nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2)]
        width //= 2
        for gap in (1, 3, 9):
            dilated = (nn.LeakyReLU(0.2), nn.ReflectionPad1d(gap), nn.Conv1d(width, width, 3, dilation=gap))
            layers.append(Residual(*dilated, nn.LeakyReLU(0.2), nn.Conv1d(width, width, 1)))
    return nn.Sequential(*layers, nn.LeakyReLU(0.2), nn.ReflectionPad1d(3), nn.Conv1d(width, 1, 7), nn.Tanh())


def perceptron(*widths: int) -> nn.Module:
    layers = [
        layer for place in range(1, len(widths)) for layer in (nn.Linear(*widths[place - 1 : place + 1]), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1])


class Recommender(nn.Module):
    """DLRM: bags of embeddings, their pairwise products, and two perceptrons."""

    TABLES, ROWS, WIDTH = 26, 10000, 64

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, self.WIDTH) for _ in range(self.TABLES))
        first, second = torch.tril_indices(self.TABLES + 1, self.TABLES + 1, -1)
        self.register_buffer("pairs", first * (self.TABLES + 1) + second)
        self.bottom = perceptron(13, 512, 256, self.WIDTH)
        self.top = perceptron(self.WIDTH + len(first), 512, 256, 1)

    def forward(self, numbers: Any, ids: Any) -> Any:
        dense = self.bottom(numbers)
        features = torch.stack([dense, *(table(ids[:, i]).mean(1) for i, table in enumerate(self.tables))], 1)
        return self.top(torch.cat([dense, (features @ features.transpose(-1, -2)).flatten(1)[:, self.pairs]], 1))


class GraphNetwork(nn.Module):
    """GraphSAGE, with the mean of each node's neighbours."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))

    def forward(self, x: Any, sources: Any, targets: Any) -> Any:
        degrees = torch.zeros_like(x[:, 0]).scatter_add(0, targets, torch.ones_like(targets, dtype=x.dtype))
        for layer in self.layers:
            sums = torch.zeros_like(x).scatter_add(0, targets[:, None].expand(-1, x.shape[1]), x[sources])
            x = layer(torch.cat([x, sums / degrees.clamp(min=1)[:, None]], 1)).relu()
        return x


class FirstOutput(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Any) -> Any:
        return self.body(x)[0]


def from_transformers(class_name: str, part: str = "", **sizes: object) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    architecture = getattr(transformers, class_name)
    return FirstOutput(architecture(architecture.config_class(**sizes)).get_submodule(part))


@dataclass(frozen=True)
class Untuned:
    make: Callable[[], nn.Module]
    operands: Callable[[int], list[Operand]]  # For a size, which is most often the batch.
    cpu_size: int
    gpu_size: int
    # torch.compile leaves recurrent layers to cuDNN.
    is_recurrent: bool = False

    def feeds(self, size: int) -> Feeds:
        random = np.random.default_rng(0)
        return {f"x{place}": operand.draw(random) for place, operand in enumerate(self.operands(size))}

    @torch.no_grad()
    def build(self) -> nn.Module:
        """The same weights on every call."""
        torch.manual_seed(0)
        module = self.make()
        for name, parameter in module.named_parameters():
            if name.endswith("gamma"):  # A layer scale, which starts too small to show an error.
                parameter.fill_(RESIDUAL_SCALE)
        perturb_vectors(module)
        calibrate_batch_norms(module, lambda: tuple(map(torch.from_numpy, self.feeds(2).values())))
        return module.eval().requires_grad_(False)


def from_timm(name: str, side: int = 224) -> Untuned:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name)

    return Untuned(make, lambda batch: [normal(batch, 3, side, side)], 1, 32)


_WHISPER = {"d_model": 768, "encoder_layers": 6, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}

UNTUNED = {
    "convnext": from_timm("convnext_tiny"),
    "mobilenetv3": from_timm("mobilenetv3_large_100"),
    "densenet": from_timm("densenet121"),
    "resnext": from_timm("resnext50_32x4d"),
    "inception": from_timm("inception_v3", 299),
    "swin": from_timm("swin_tiny_patch4_window7_224"),
    "mobilevit": from_timm("mobilevit_xs", 256),
    "segformer": Untuned(
        lambda: from_transformers("SegformerForSemanticSegmentation", num_labels=150),
        lambda batch: [normal(batch, 3, 512, 512)],
        1,
        8,
    ),
    "vae": Untuned(image_decoder, lambda side: [normal(1, 4, side, side)], 16, 64),
    "unet": Untuned(lambda: UNet(2, 3, (32, 64, 128, 256, 512)), lambda batch: [normal(batch, 3, 256, 256)], 1, 8),
    "unet3d": Untuned(lambda: UNet(3, 1, (16, 32, 64)), lambda batch: [normal(batch, 1, 32, 64, 64)], 1, 8),
    "style": Untuned(style_transfer, lambda batch: [normal(batch, 3, 256, 256)], 1, 8),
    "whisper": Untuned(
        lambda: from_transformers("WhisperModel", "encoder", decoder_layers=0, **_WHISPER),
        lambda batch: [normal(batch, 80, 3000)],
        1,
        8,
    ),
    "wav2vec": Untuned(
        lambda: from_transformers("Wav2Vec2Model", num_hidden_layers=6), lambda batch: [normal(batch, 48000)], 1, 8
    ),
    "vocoder": Untuned(vocoder, lambda batch: [normal(batch, 80, 128)], 1, 8),
    "t5": Untuned(lambda: from_transformers("T5EncoderModel"), lambda batch: [indices(VOCABULARY, batch, 128)], 1, 32),
    "lstm64": Untuned(
        lambda: FirstOutput(nn.LSTM(128, 256, 2)), lambda batch: [normal(64, batch, 128)], 1, 32, is_recurrent=True
    ),
    "lstm200": Untuned(
        lambda: FirstOutput(nn.LSTM(512, 512, 2)), lambda batch: [normal(200, batch, 512)], 16, 16, is_recurrent=True
    ),
    "dlrm": Untuned(
        Recommender,
        lambda batch: [normal(batch, 13), indices(Recommender.ROWS, batch, Recommender.TABLES, 8)],
        256,
        4096,
    ),
    "graphsage": Untuned(
        GraphNetwork,
        lambda nodes: [normal(nodes, 128), indices(nodes, 7 * nodes), indices(nodes, 7 * nodes)],
        10000,
        170000,
    ),
}
