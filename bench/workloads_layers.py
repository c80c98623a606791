"""Single workloads that are layers of networks. Each name ends with where its shape comes from.

`n` multiplies the batch, or whatever else counts independent items.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workload import Value, Workload, constant, normal, op, uniform, weight

Shape = tuple[int, ...]


def conv(
    name: str, x: Shape, out: int, kernel: Shape, stride: int = 1, pad: int | None = None, groups: int = 1, gap: int = 1
) -> Workload:
    """`gap` is the dilation. The default padding keeps the size at a stride of 1."""
    rank = len(kernel)
    pads = [gap * (size // 2) if pad is None else pad for size in kernel]
    eager = getattr(functional, f"conv{rank}d")
    return Workload(
        f"conv {name}",
        [normal(*x), weight(out, x[1] // groups, *kernel), weight(out)],
        lambda x, w, b: op.Conv(x, w, b, strides=[stride] * rank, pads=pads * 2, group=groups, dilations=[gap] * rank),
        lambda x, w, b: eager(x, w, b, stride, pads, gap, groups),
    )


def transposed(name: str, x: Shape, out: int, kernel: Shape, stride: int, pad: int = 0, groups: int = 1) -> Workload:
    rank = len(kernel)
    eager = getattr(functional, f"conv_transpose{rank}d")
    return Workload(
        f"conv transposed {name}",
        [normal(*x), weight(x[1], out // groups, *kernel), weight(out)],
        lambda x, w, b: op.ConvTranspose(x, w, b, strides=[stride] * rank, pads=[pad] * 2 * rank, group=groups),
        lambda x, w, b: eager(x, w, b, stride, pad, 0, groups),
    )


def convolutions(n: int) -> Iterator[Workload]:
    yield conv("3x3, ResNet", (n, 128, 28, 28), 128, (3, 3))
    yield conv("3x3 stride 2, YOLO", (n, 64, 80, 80), 128, (3, 3), 2)
    yield conv("1x1, MobileNet", (n, 24, 56, 56), 144, (1, 1))
    yield conv("1x7, Inception", (n, 128, 17, 17), 128, (1, 7))
    yield conv("3 channels 7x7, ResNet", (n, 3, 224, 224), 64, (7, 7), 2)
    yield conv("3 channels 3x3, VGG", (n, 3, 224, 224), 32, (3, 3))
    yield conv("3 channels patches, ViT", (n, 3, 224, 224), 384, (16, 16), 16, 0)
    yield conv("1 channel, Conformer", (n, 1, 400, 80), 144, (3, 3), 2, 0)
    yield conv("to 3 channels, VAE", (n, 64, 128, 128), 3, (3, 3))
    yield conv("depthwise 3x3, MobileNet", (n, 144, 56, 56), 144, (3, 3), groups=144)
    yield conv("depthwise 5x5 stride 2, EfficientNet", (n, 240, 28, 28), 240, (5, 5), 2, groups=240)
    yield conv("depthwise 7x7, ConvNeXt", (n, 96, 56, 56), 96, (7, 7), groups=96)
    yield conv("depthwise 1-D 31, Conformer", (n, 512, 400), 512, (31,), groups=512)
    yield conv("depthwise 1-D 4, Mamba", (n, 1536, 512), 1536, (4,), pad=3, groups=1536)
    yield conv("32 groups, ResNeXt", (n, 128, 56, 56), 128, (3, 3), groups=32)
    yield conv("14 groups, RegNet", (n, 336, 14, 14), 336, (3, 3), groups=14)
    yield conv("dilated, DeepLab", (n, 256, 33, 33), 128, (3, 3), gap=6)
    yield conv("1-D, Whisper", (n, 80, 3000), 384, (3,))
    yield conv("1-D of a waveform, wav2vec", (n, 1, 16000), 512, (10,), 5, 0)
    yield conv("1-D dilated, HiFi-GAN", (n, 64, 4096), 64, (7,), gap=3)
    yield conv("3-D, V-Net", (n, 16, 16, 32, 32), 32, (3, 3, 3))
    yield conv("3-D stem, R3D", (n, 3, 8, 56, 56), 64, (3, 7, 7), 2)
    yield conv("3-D depthwise, X3D", (n, 54, 8, 28, 28), 54, (3, 3, 3), groups=54)
    yield transposed("2x2, U-Net", (n, 128, 56, 56), 64, (2, 2), 2)
    yield transposed("4x4, DCGAN", (n, 256, 16, 16), 128, (4, 4), 2, 1)
    yield transposed("1-D, HiFi-GAN", (n, 256, 256), 128, (16,), 8, 4)
    yield transposed("3-D, V-Net", (n, 64, 8, 16, 16), 32, (2, 2, 2), 2)
    yield transposed("depthwise, BiFPN", (n, 64, 40, 40), 64, (4, 4), 2, 1, groups=64)


def pool(kind: str, name: str, x: Shape, size: int, stride: int, pad: int = 0) -> Workload:
    rank = len(x) - 2
    node, counts_pads = (op.MaxPool, {}) if kind == "max" else (op.AveragePool, {"count_include_pad": 1})
    eager = getattr(functional, f"{kind}_pool{rank}d")
    return Workload(
        f"pool {kind} {name}",
        [normal(*x)],
        lambda x: node(x, kernel_shape=[size] * rank, strides=[stride] * rank, pads=[pad] * 2 * rank, **counts_pads),
        lambda x: eager(x, size, stride, pad),
    )


def pools(n: int) -> Iterator[Workload]:
    yield pool("max", "3x3, ResNet", (n, 64, 112, 112), 3, 2, 1)
    yield pool("max", "2x2, VGG", (n, 128, 112, 112), 2, 2)
    yield pool("max", "5x5 stride 1, YOLO", (n, 256, 20, 20), 5, 1, 2)
    yield pool("max", "1-D, SincNet", (n, 80, 8000), 3, 3)
    yield pool("max", "3-D, C3D", (n, 64, 16, 28, 28), 2, 2)
    yield pool("avg", "2x2, DenseNet", (n, 128, 56, 56), 2, 2)
    yield pool("avg", "3x3 stride 1, Inception", (n, 256, 35, 35), 3, 1, 1)
    yield pool("avg", "1-D, Autoformer", (8 * n, 512, 120), 25, 1)
    yield Workload(
        "pool global average, ResNet",
        [normal(8 * n, 2048, 7, 7)],
        op.GlobalAveragePool,
        lambda x: functional.adaptive_avg_pool2d(x, 1),
    )
    yield Workload("pool global max, CBAM", [normal(n, 256, 56, 56)], op.GlobalMaxPool, lambda x: x.amax((2, 3), True))
    yield Workload(
        "pool L2, SqueezeNet",
        [normal(n, 96, 54, 54)],
        lambda x: op.LpPool(x, kernel_shape=[3, 3], strides=[2, 2]),
        lambda x: functional.lp_pool2d(x, 2, 3, 2),
    )


def norms(n: int) -> Iterator[Workload]:
    def group_norm(name: str, *x: int) -> Workload:
        return Workload(
            f"norm group, {name}",
            [normal(*x), weight(x[1]), weight(x[1])],
            lambda x, scale, bias: op.GroupNormalization(x, scale, bias, num_groups=32),
            lambda x, scale, bias: functional.group_norm(x, 32, scale, bias),
        )

    yield group_norm("diffusion U-Net", 2 * n, 320, 32, 32)
    yield group_norm("VAE", n, 128, 128, 128)
    yield Workload(
        "norm instance, style transfer",
        [normal(n, 32, 128, 128), weight(32), weight(32)],
        op.InstanceNormalization,
        lambda x, scale, bias: functional.instance_norm(x, weight=scale, bias=bias),
    )
    yield Workload(
        "norm layer, BERT",
        [normal(n, 512, 768), weight(768), weight(768)],
        op.LayerNormalization,
        lambda x, scale, bias: functional.layer_norm(x, (768,), scale, bias),
    )
    yield Workload(
        "norm layer of short rows, Swin",
        [normal(n, 3136, 96), weight(96), weight(96)],
        op.LayerNormalization,
        lambda x, scale, bias: functional.layer_norm(x, (96,), scale, bias),
    )
    yield Workload(
        "norm RMS, Llama",
        [normal(n, 128, 4096), weight(4096)],
        op.RMSNormalization,
        lambda x, scale: functional.rms_norm(x, (4096,), scale, 1e-5),
    )
    yield Workload(
        "norm batch, DenseNet",
        [normal(n, 256, 56, 56), weight(256), weight(256), weight(256), constant(uniform(0.5, 2, 256))],
        op.BatchNormalization,
        lambda x, scale, bias, mean, variance: functional.batch_norm(x, mean, variance, scale, bias),
    )
    yield Workload(
        "norm L2 of channels, SSD",
        [normal(n, 512, 38, 38)],
        lambda x: op.LpNormalization(x, axis=1),
        functional.normalize,
    )
    yield Workload(
        "norm local response, AlexNet",
        [normal(n, 96, 55, 55)],
        lambda x: op.LRN(x, size=5),
        lambda x: functional.local_response_norm(x, 5),
    )


# Where each of PyTorch's gates is among ONNX's.
GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}


def recurrent(kind: str, name: str, steps: int, batch: int, width: int, hidden: int, directions: int = 1) -> Workload:
    rows = len(GATES[kind]) * hidden
    attributes = {"hidden_size": hidden, "direction": "forward" if directions == 1 else "bidirectional"}
    if kind == "GRU":
        attributes["linear_before_reset"] = 1

    def graph(*operands: str) -> Value:
        states = getattr(op, kind)(*operands, **attributes)
        return op.Reshape(op.Transpose(states, perm=[0, 2, 1, 3]), [steps, batch, -1])

    def with_module(x: Any, w: Any, r: Any, b: Any) -> tuple[Any, ...]:
        """Only a module keeps its weights in the one buffer that cuDNN wants."""
        module = getattr(torch.nn, kind)(width, hidden, bidirectional=directions == 2)
        tensors = [each for way in range(directions) for each in (w[way], r[way], *b[way].chunk(2))]
        for parameter, tensor in zip(module.parameters(), tensors, strict=True):
            parameter.data = tensor.unflatten(0, (-1, hidden))[GATES[kind]].flatten(0, 1).cpu()
        return module.to(x.device).eval(), x

    weights = [weight(directions, rows, width), weight(directions, rows, hidden), weight(directions, 2 * rows)]
    operands = [normal(steps, batch, width), *weights]
    return Workload(f"{kind} {name}", operands, graph, lambda module, x: module(x)[0], with_module)


def recurrent_layers(n: int) -> Iterator[Workload]:
    yield recurrent("LSTM", "of one sequence, RNN-T", 100, n, 320, 320)
    yield recurrent("LSTM", "of a batch, language model", 35, 16 * n, 256, 256)
    yield recurrent("LSTM", "both ways, CRNN", 64, 2 * n, 512, 256, 2)
    yield recurrent("GRU", "of one sequence, RNNoise", 500, n, 42, 96)
    yield recurrent("GRU", "of a batch, DIEN", 50, 64 * n, 64, 128)
    yield recurrent("RNN", "both ways, DeepSpeech", 100, 4 * n, 161, 256, 2)


def products(n: int) -> Iterator[Workload]:
    def product(name: str, left: Shape, right: Shape, dtype: Any = np.float32) -> Workload:
        operands = [normal(*left, dtype=dtype), normal(*right, dtype=dtype)]
        return Workload(f"product {name}", operands, op.MatMul, torch.matmul)

    def linear(name: str, rows: int, depth: int, columns: int) -> Workload:
        operands = [normal(rows, depth), weight(columns, depth), weight(columns)]
        return Workload(f"linear {name}", operands, lambda *operands: op.Gemm(*operands, transB=1), functional.linear)

    def einsum(name: str, equation: str, *shapes: Shape) -> Workload:
        return Workload(
            f"einsum {name}",
            [normal(*shape) for shape in shapes],
            lambda *operands: op.Einsum(*operands, equation=equation),
            lambda *operands: torch.einsum(equation, *operands),
        )

    yield linear("of many rows, BERT", 128 * n, 768, 3072)
    yield linear("of one row, GPT-2", n, 768, 3072)
    yield linear("to one column, DLRM", 2048 * n, 256, 1)
    yield linear("of depth 3, PointNet", 16384 * n, 3, 64)
    yield product("of inputs, GCN", (2708 * n, 1433), (1433, 16))
    yield product("of square inputs, CLIP", (512 * n, 512), (512, 512))
    yield product("of a row and an input, decoding", (n, 2048), (2048, 2048))
    yield product("of an input and a vector, retrieval", (20000 * n, 128), (128,))
    yield product("of 8 rows and an input, beam search", (8 * n, 1024), (1024, 4096))
    yield product("of great depth, gradient", (32, 16384 * n), (16384 * n, 64))
    yield product("batched, BERT", (12 * n, 128, 64), (12 * n, 64, 128))
    yield product("batched 4x4, skinning", (6890 * n, 4, 4), (6890 * n, 4, 4))
    yield product("batched 3x3 by vectors, NeRF", (65536 * n, 3, 3), (65536 * n, 3, 1))
    yield product("f64, Gaussian process", (512 * n, 512), (512, 512), np.float64)
    yield product("f64 by a vector, conjugate gradient", (1024 * n, 1024), (1024,), np.float64)
    yield einsum("interactions, DLRM", "bid,bjd->bij", (256 * n, 27, 64), (256 * n, 27, 64))
    yield einsum("masks, Mask2Former", "bqc,bchw->bqhw", (n, 100, 256), (n, 256, 64, 64))
    yield einsum("positions, SAM", "bhwc,hkc->bhwk", (48 * n, 14, 14, 64), (14, 14, 64))
    yield einsum("triangles, AlphaFold", "bikc,bjkc->bijc", (n, 64, 64, 32), (n, 64, 64, 32))
    yield einsum("Gram matrix, style transfer", "bcp,bdp->bcd", (n, 64, 16384), (n, 64, 16384))


def attention(name: str, queries: Shape, keys: Shape, causal: bool = False) -> Workload:
    return Workload(
        f"attention {name}",
        [normal(*queries), normal(*keys), normal(*keys)],
        lambda q, k, v: op.Attention(q, k, v, is_causal=int(causal)),
        lambda *operands: functional.scaled_dot_product_attention(
            *operands, is_causal=causal, enable_gqa=queries[1] > keys[1]
        ),
    )


def attentions(n: int) -> Iterator[Workload]:
    yield attention("ViT", (n, 12, 197, 64), (n, 12, 197, 64))
    yield attention("in windows, Swin", (64 * n, 3, 49, 32), (64 * n, 3, 49, 32))
    yield attention("to a prompt, diffusion U-Net", (n, 8, 1024, 40), (n, 8, 77, 40))
    yield attention("causal, GPT-2", (n, 12, 512, 64), (n, 12, 512, 64), causal=True)
    yield attention("of one query, Whisper", (n, 12, 1, 64), (n, 12, 1500, 64))
    yield attention("of one query in groups, Llama", (n, 32, 1, 128), (n, 8, 2048, 128))
    yield attention("of one query and one key head, Gemma", (n, 8, 1, 256), (n, 1, 4096, 256))
    yield Workload(
        "attention of one query in plain ops, GPT-2",
        [normal(n, 16, 1, 64), normal(n, 16, 1024, 64), normal(n, 16, 1024, 64)],
        lambda q, k, v: op.MatMul(op.Softmax(op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), 0.125)), v),
        functional.scaled_dot_product_attention,
    )


FAMILIES = (convolutions, pools, norms, recurrent_layers, products, attentions)
