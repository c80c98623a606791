"""Single workloads that order, move, reduce or map arrays. Each name ends with where its shape comes from.

`n` multiplies the batch, or whatever else counts independent items.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from workload import Operand, Value, Workload, constant, distinct, flags, indices, normal, op, uniform, weight

Shape = tuple[int, ...]


def orderings(n: int) -> Iterator[Workload]:
    def top_k(name: str, x: Shape, k: int, axis: int = -1) -> Workload:
        return Workload(
            name,
            [distinct(*x)],
            lambda x: op.TopK(x, [k], axis=axis).with_next(),
            (lambda x: x.sort(axis, descending=True)) if k == x[axis] else (lambda x: x.topk(k, axis)),
        )

    yield top_k("sort of a vocabulary, nucleus sampling", (n, 50257), 50257)
    yield top_k("sort of short rows, NeRF", (1024 * n, 192), 192)
    yield top_k("sort of an outer axis, medians", (256, 512 * n), 256, 0)
    yield top_k("top 50 of a vocabulary, sampling", (4 * n, 128256), 50)
    yield top_k("top 2 of 8, Mixtral", (4096 * n, 8), 2)
    yield top_k("top 8 of 256, DeepSeek", (1024 * n, 256), 8)
    yield top_k("top 20 neighbours, DGCNN", (1024 * n, 1024), 20)
    yield top_k("top 1000 anchors, RetinaNet", (n, 182400), 1000)


def scans(n: int) -> Iterator[Workload]:
    def running_sum(name: str, operand: Operand, axis: int) -> Workload:
        return Workload(f"cumsum {name}", [operand], lambda x: op.CumSum(x, axis), lambda x: x.cumsum(axis))

    yield running_sum("of a long axis, vocoder phase", normal(n, 240000), 1)
    yield running_sum("of rows, NeRF", normal(4096 * n, 192), 1)
    yield running_sum("of an outer axis, linear attention", normal(n, 1024, 512), 1)
    yield running_sum("of a narrow outer axis, NSF", normal(n, 48000, 9), 1)
    yield running_sum("of integers, graph offsets", indices(30, 200000 * n), 0)


def spectra(n: int) -> Iterator[Workload]:
    def stft(name: str, samples: int, size: int, hop: int) -> Workload:
        def eager(x: Any, window: Any) -> Any:
            return torch.view_as_real(torch.stft(x[..., 0], size, hop, None, window, False, return_complex=True).mT)

        operands = [normal(n, samples, 1), constant(Operand(lambda _: np.hanning(size).astype(np.float32)))]
        return Workload(f"STFT {name}", operands, lambda x, window: op.STFT(x, hop, window), eager)

    def real(name: str, rows: int, size: int) -> Workload:
        return Workload(
            f"FFT {name}",
            [normal(rows, size, 1)],
            lambda x: op.DFT(x, onesided=1),
            lambda x: torch.view_as_real(torch.fft.rfft(x[..., 0])),
        )

    yield stft("of 400, Whisper", 160000, 400, 160)
    yield stft("of 1024, HiFi-GAN", 66150, 1024, 256)
    yield real("of 512, Kaldi features", 500 * n, 512)
    yield real("of 16384, Hyena", 16 * n, 16384)
    yield real("of a prime length, series", 256 * n, 337)
    yield Workload(
        "FFT inverse, Vocos",
        [normal(200 * n, 1024, 2)],
        lambda x: op.DFT(x, inverse=1),
        lambda x: torch.view_as_real(torch.fft.ifft(torch.view_as_complex(x))),
    )
    yield Workload(
        "FFT 2-D, neural operator",
        [normal(32 * n, 64, 64, 2)],
        lambda x: op.DFT(op.DFT(x), None, 1),
        lambda x: torch.view_as_real(torch.fft.fft2(torch.view_as_complex(x))),
    )


def suppression(name: str, count: int) -> Workload:
    def boxes(random: np.random.Generator) -> NDArray[Any]:
        corners, sizes = random.uniform(0, 500, (1, count, 2)), random.uniform(30, 150, (1, count, 2))
        return np.concatenate([corners, corners + sizes], 2).astype(np.float32)

    def eager(boxes: Any, scores: Any) -> Any:
        import torchvision

        return torchvision.ops.nms(boxes[0], scores[0, 0], 0.5)

    return Workload(
        f"NMS {name}",
        [Operand(boxes), distinct(1, 1, count)],
        lambda boxes, scores: op.Gather(op.NonMaxSuppression(boxes, scores, [count], [0.5]), 2, axis=1),
        eager,
    )


def selections(n: int) -> Iterator[Workload]:
    yield Workload("nonzero of a mask, Mask R-CNN", [flags(0.1, 800 * n, 1024)], op.NonZero, lambda x: x.nonzero().T)
    yield Workload("nonzero of few scores, SSD", [flags(0.002, 8732 * n, 81)], op.NonZero, lambda x: x.nonzero().T)
    yield Workload(
        "compress rows, unpadding",
        [normal(4096 * n, 256), flags(0.6, 4096 * n)],
        lambda x, keep: op.Compress(x, keep, axis=0),
        lambda x, keep: x[keep],
    )
    operands = [normal(500000 * n), flags(0.3, 500000 * n)]
    yield Workload("compress elements, point cloud", operands, op.Compress, torch.masked_select)
    yield Workload("unique ids, DLRM", [indices(1000000, 50000 * n)], op.Unique, torch.unique)
    yield Workload(
        "unique with inverse, voxels",
        [indices(12000, 100000 * n)],
        lambda x: (ids := op.Unique(x), ids.output(2)),
        lambda x: x.unique(return_inverse=True),
    )
    yield suppression("of 1000, YOLO", 1000)
    yield suppression("of 4000, Faster R-CNN", 4000)


def scatters(n: int) -> Iterator[Workload]:
    def messages(name: str, nodes: int, edges: int, width: int, ours: str, theirs: str) -> Workload:
        return Workload(
            f"scatter {name}",
            [normal(nodes, width), indices(nodes, edges, 1), normal(edges, width)],
            lambda x, at, rows: op.ScatterElements(x, op.Expand(at, [edges, width]), rows, reduction=ours),
            lambda x, at, rows: x.scatter_reduce(0, at.expand(edges, width), rows, theirs),
        )

    yield messages("sum of messages, GCN", 10000 * n, 50000 * n, 64, "add", "sum")
    yield messages("max of messages, PointPillars", 4000 * n, 30000 * n, 64, "max", "amax")
    yield messages("sum into few rows, graph pooling", 32 * n, 20000 * n, 128, "add", "sum")
    yield Workload(
        "scatter sum of rows, embedding gradient",
        [normal(8000, 256), indices(8000, 4096 * n, 1), normal(4096 * n, 256)],
        lambda *operands: op.ScatterND(*operands, reduction="add"),
        lambda x, at, rows: x.index_add(0, at[:, 0], rows),
    )
    yield Workload(
        "scatter sum of numbers, degrees",
        [normal(20000 * n), indices(20000 * n, 400000 * n), normal(400000 * n)],
        lambda *operands: op.ScatterElements(*operands, reduction="add"),
        lambda x, at, terms: x.scatter_add(0, at, terms),
    )
    yield Workload(
        "scatter within rows, unsorting",
        [normal(16 * n, 32000), Operand(lambda random: random.random((16 * n, 32000)).argsort())],
        lambda x, at: op.ScatterElements(x, at, x, axis=1),
        lambda x, at: x.scatter(1, at, x),
    )


def gathers(n: int) -> Iterator[Workload]:
    def embed(table: Any, at: Any) -> Any:
        return functional.embedding(at, table)

    yield Workload("gather embeddings, MiniLM", [weight(30522, 384), indices(30522, 8 * n, 256)], op.Gather, embed)
    yield Workload("gather neighbours, GraphSAGE", [normal(10000, 32), indices(10000, 50000 * n)], op.Gather, embed)
    yield Workload(
        "gather columns, vocabulary shortlist",
        [normal(64 * n, 32000), indices(32000, 4000)],
        lambda x, at: op.Gather(x, at, axis=1),
        lambda x, at: x.index_select(1, at),
    )
    yield Workload(
        "gather elements, DeBERTa",
        [normal(12 * n, 256, 512), indices(512, 12 * n, 256, 256)],
        lambda x, at: op.GatherElements(x, at, axis=2),
        lambda x, at: x.gather(2, at),
    )
    yield Workload(
        "gather pixels, PointRend",
        [normal(128, 128, 64), indices(128, 8192 * n, 2)],
        op.GatherND,
        lambda x, at: x[at[:, 0], at[:, 1]],
    )
    yield Workload(
        "embedding bag sum, DLRM",
        [weight(100000, 64), indices(100000, 512 * n, 40)],
        lambda table, at: op.ReduceSum(op.Gather(table, at), [1], keepdims=0),
        lambda table, at: functional.embedding_bag(at, table, mode="sum"),
    )
    yield Workload(
        "embedding bag mean, fastText",
        [weight(50000, 100), indices(50000, 64 * n, 200)],
        lambda table, at: op.ReduceMean(op.Gather(table, at), [1], keepdims=0),
        lambda table, at: functional.embedding_bag(at, table, mode="mean"),
    )


def unary(name: str, x: Shape, graph: Callable[[str], Value], eager: Callable[[Any], Any]) -> Workload:
    return Workload(name, [normal(*x)], graph, eager)


def resamplings(n: int) -> Iterator[Workload]:
    def pad(name: str, x: Shape, width: int, ours: str, theirs: str) -> Workload:
        rank = len(x) - 2
        pads = [0, 0, *[width] * rank] * 2
        return unary(
            f"pad {name}",
            x,
            lambda x: op.Pad(x, pads, mode=ours),
            lambda x: functional.pad(x, [width] * 2 * rank, theirs),
        )

    def resize(name: str, x: Shape, size: Shape, theirs: str, **attributes: str) -> Workload:
        sizes = [*x[:2], *size]
        return unary(
            f"resize {name}",
            x,
            lambda x: op.Resize(x, None, None, sizes, **attributes),
            lambda x: functional.interpolate(x, size, mode=theirs),
        )

    def sample(name: str, x: Shape, points: Shape) -> Workload:
        operands = [normal(*x), uniform(-1.05, 1.05, x[0], *points, 2)]
        return Workload(
            name, operands, op.GridSample, lambda *operands: functional.grid_sample(*operands, align_corners=False)
        )

    yield pad("reflect, CycleGAN", (n, 64, 128, 128), 3, "reflect", "reflect")
    yield pad("reflect 1-D, EnCodec", (n, 32, 24000), 3, "reflect", "reflect")
    yield pad("edge, depth estimation", (n, 128, 60, 80), 1, "edge", "replicate")
    yield pad("wrap, weather", (n, 32, 91, 180), 2, "wrap", "circular")
    yield pad("zeros, EfficientNet", (n, 96, 112, 112), 1, "constant", "constant")
    rounds_down = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    yield resize("nearest, FPN", (n, 256, 40, 40), (80, 80), "nearest", **rounds_down)
    yield resize("bilinear up, DeepLab", (n, 21, 65, 65), (257, 257), "bilinear", mode="linear")
    yield resize("bilinear down, preprocessing", (n, 3, 720, 1280), (224, 224), "bilinear", mode="linear")
    yield resize("bicubic, DINOv2", (n, 384, 37, 37), (16, 16), "bicubic", mode="cubic")
    yield resize("trilinear, V-Net", (n, 16, 16, 16, 16), (32, 32, 32), "trilinear", mode="linear")
    yield sample("grid sample, optical flow", (n, 32, 96, 128), (96, 128))
    yield sample("grid sample, Deformable DETR", (8 * n, 32, 50, 50), (300, 4))


def movements(n: int) -> Iterator[Workload]:
    def transpose(name: str, x: Shape, *order: int) -> Workload:
        return unary(
            f"transpose {name}", x, lambda x: op.Transpose(x, perm=order), lambda x: x.permute(order).contiguous()
        )

    def flip(name: str, x: Shape, axis: int) -> Workload:
        return unary(f"flip {name}", x, lambda x: op.Slice(x, [-1], [-(2**62)], [axis], [-1]), lambda x: x.flip(axis))

    def tile(name: str, x: Shape, *repeats: int) -> Workload:
        return unary(f"tile {name}", x, lambda x: op.Tile(x, repeats), lambda x: x.repeat(repeats))

    yield transpose("of a matrix, weights", (1024 * n, 1024), 1, 0)
    yield transpose("to channels last, ConvNeXt", (n, 96, 56, 56), 0, 2, 3, 1)
    yield transpose("from 3 channels last, preprocessing", (n, 640, 640, 3), 0, 3, 1, 2)
    yield transpose("of heads, BERT", (n, 512, 12, 64), 0, 2, 1, 3)
    yield flip("of columns, augmentation", (n, 3, 512, 512), 3)
    yield flip("of time, bidirectional Mamba", (n, 1024, 768), 1)
    yield tile("of rows, beam search", (n, 1, 256, 512), 1, 5, 1, 1)
    yield tile("of a short last axis, anchors", (50000 * n, 2), 1, 4)
    yield unary(
        "depth to space, ESPCN",
        (n, 48, 128, 128),
        lambda x: op.DepthToSpace(x, blocksize=4, mode="CRD"),
        lambda x: functional.pixel_shuffle(x, 4),
    )
    yield unary(
        "space to depth, YOLO",
        (n, 3, 640, 640),
        lambda x: op.SpaceToDepth(x, blocksize=2),
        lambda x: x.view(n, 3, 320, 2, 320, 2).permute(0, 3, 5, 1, 2, 4).reshape(n, 12, 320, 320),
    )
    yield unary("lower triangle, masks", (n, 1024, 1024), lambda x: op.Trilu(x, upper=0), torch.tril)
    yield Workload(
        "concat of short rows, boxes",
        [normal(25200 * n, 4), normal(25200 * n, 1), normal(25200 * n, 20)],
        lambda *operands: op.Concat(*operands, axis=1),
        lambda *operands: torch.cat(operands, 1),
    )


def reductions(n: int) -> Iterator[Workload]:
    def reduce(name: str, x: Shape, node: Callable[..., Value], eager: Callable[..., Any], *axes: int) -> Workload:
        return unary(name, x, lambda x: node(x, axes, keepdims=0), lambda x: eager(x, dim=axes))

    def argmax(name: str, x: Shape, axis: int) -> Workload:
        return unary(f"argmax {name}", x, lambda x: op.ArgMax(x, axis=axis, keepdims=0), lambda x: x.argmax(axis))

    def softmax(name: str, x: Shape, axis: int) -> Workload:
        return unary(f"softmax {name}", x, lambda x: op.Softmax(x, axis=axis), lambda x: x.softmax(axis))

    yield reduce("norm of everything, gradient clipping", (2048 * n, 1024), op.ReduceL2, torch.linalg.vector_norm, 0, 1)
    yield reduce("sum of an outer axis, bias gradient", (4096 * n, 768), op.ReduceSum, torch.sum, 0)
    yield reduce("sum of a narrow outer axis, centroid", (300000 * n, 3), op.ReduceSum, torch.sum, 0)
    yield reduce("sum of short rows, distances", (300000 * n, 3), op.ReduceSum, torch.sum, 1)
    yield reduce("mean of tokens, sentence embedding", (16 * n, 128, 384), op.ReduceMean, torch.mean, 1)
    yield reduce("mean around channels, batch norm", (8 * n, 64, 56, 56), op.ReduceMean, torch.mean, 0, 2, 3)
    yield reduce("max of channels, CBAM", (n, 256, 56, 56), op.ReduceMax, torch.amax, 1)
    yield reduce("max of neighbours, DGCNN", (n, 64, 1024, 20), op.ReduceMax, torch.amax, 3)
    yield reduce("logsumexp, CRF", (256 * n, 48, 48), op.ReduceLogSumExp, torch.logsumexp, 1)
    yield argmax("of a vocabulary, greedy decoding", (n, 151936), 1)
    yield argmax("of short rows, CTC", (16 * n, 1000, 32), 2)
    yield argmax("of channels, segmentation", (n, 21, 256, 256), 1)
    yield softmax("of scores, ViT", (12 * n, 197, 197), 2)
    yield softmax("of a vocabulary, sampling", (n, 128256), 1)
    yield softmax("of pairs, region proposals", (120000 * n, 2), 1)
    yield softmax("of channels, segmentation", (n, 19, 128, 256), 1)
    yield softmax("of bins, YOLOv8", (n, 4, 16, 8400), 2)
    yield unary("log softmax, translation", (32 * n, 32000), op.LogSoftmax, lambda x: x.log_softmax(-1))


def functions(n: int) -> Iterator[Workload]:
    """Over the activations of a BERT layer. Each range is within the function's domain."""
    shape = (512 * n, 768)
    ranges = {
        "Exp Tanh Erf Sigmoid Sin Cos Atan Sinh Cosh Asinh": (-6, 6),
        "Log Sqrt Acosh": (1, 100),
        "Tan Asin Acos Atanh": (-0.99, 0.99),
    }
    for kinds, (low, high) in ranges.items():
        for kind in kinds.split():
            node, eager = getattr(op, kind), getattr(torch, kind.lower())
            yield Workload(f"map {kind}", [uniform(low, high, *shape)], node, eager)
            if kind in ("Exp", "Log", "Tanh", "Sin"):
                yield Workload(f"map {kind} f64", [uniform(low, high, *shape, dtype=np.float64)], node, eager)
    for kind in ("Gelu", "Softplus", "Mish", "Elu"):
        yield unary(f"map {kind}", shape, getattr(op, kind), getattr(functional, kind.lower()))
    yield Workload("map Pow", [uniform(0.1, 9, *shape), normal(*shape)], op.Pow, torch.pow)
    yield Workload(
        "map Mod",
        [uniform(-99, 99, *shape), uniform(1, 7, *shape)],
        lambda *operands: op.Mod(*operands, fmod=1),
        torch.fmod,
    )


FAMILIES = (orderings, scans, spectra, selections, scatters, gathers, resamplings, movements, reductions, functions)
