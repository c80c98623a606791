"""Calibrating a model, and finding the layers that must stay in float."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx.inliner
import onnx.version_converter

from ferrule._compiler import compile
from ferrule._errors import InputError, ModelError
from ferrule._model import Model
from ferrule._options import CompileOptions
from ferrule._quantize.codes import code_activation, code_table, code_weights
from ferrule._quantize.layers import Activation, Layer, find_layers, is_standard
from ferrule._quantize.result import Quantization
from ferrule._quantize.rewrite import Coding, quantized_model, switched_model, with_graph
from ferrule._quantize.statistics import Gram, Ranges

Feeds = Mapping[str, Any]

# The first opset, and version of the format, with a scale for each position along an axis.
_LEAST_OPSET, _LEAST_IR_VERSION = 13, 7
# Each layer's sensitivity is measured on as many feeds as take this many multiplications.
_PROBE_MULTIPLICATIONS = 2e10
_MOST_RETRIES = 8
# An output whose variance is a smaller share of its mean square counts as constant.
_LEAST_VARIATION = 1e-6


def _load(file: str | bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(file) if isinstance(file, bytes) else onnx.load(file, "protobuf")
        model.ByteSize()  # Raises past protobuf's limit.
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if any(entry.domain in ("", "ai.onnx") and entry.version < _LEAST_OPSET for entry in model.opset_import):
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    except Exception as error:  # onnx and protobuf each have their own.
        name = "the model" if isinstance(file, bytes) else file
        raise ModelError(f"cannot read {name} as ONNX of under 2 GB, at opset {_LEAST_OPSET}: {error}") from error
    if model.ir_version < _LEAST_IR_VERSION:
        # Old files list their weights as inputs, which in a newer one would make them variable.
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        model.ir_version = _LEAST_IR_VERSION
    return model


class _Error(NamedTuple):
    """Each is of the output where it is largest."""

    relative: float
    centered: float
    """Against the output less its mean. This is the one to bound: an offset, as logits have, would hide errors."""


class _Reference:
    """The float model's outputs on the data."""

    def __init__(self, data: Sequence[Feeds], outputs: Sequence[Feeds]) -> None:
        self._data, self._outputs = data, outputs

    def sample(self, count: int) -> _Reference:
        step = math.ceil(len(self._data) / count)
        return _Reference(self._data[step // 2 :: step], self._outputs[step // 2 :: step])

    def error_of(self, model: Model, more_feeds: Feeds) -> _Error:
        sums: dict[str, Any] = defaultdict(lambda: np.zeros(4))
        for feeds, outputs in zip(self._data, self._outputs, strict=True):
            results = model.run({**feeds, **more_feeds})
            for name, expected in outputs.items():
                finite = np.isfinite(expected)  # Masked scores are often -inf.
                if results[name].shape != expected.shape or not np.isfinite(results[name][finite]).all():
                    return _Error(math.inf, math.inf)
                values = expected[finite].astype(np.float64)
                misses = results[name][finite] - values
                sums[name] += [misses @ misses, values @ values, values.sum(), values.size]
        relative = centered = 0.0
        for missed, squares, total, count in sums.values():
            variation = squares - total**2 / max(count, 1)
            relative = max(relative, missed / (squares or 1))
            centered = max(centered, missed / variation if variation > _LEAST_VARIATION * squares else relative)
        return _Error(math.sqrt(relative), math.sqrt(centered))


def _float_outputs(model: onnx.ModelProto, results: Feeds) -> Feeds:
    arrays = {output.name: results[output.name] for output in model.graph.output}
    floats = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}
    if not floats:
        raise ModelError("the model has no output that is a float tensor, so its error cannot be measured")
    return floats


def _observe(
    model: onnx.ModelProto, layers: Sequence[Layer], data: Sequence[Feeds], options: CompileOptions
) -> tuple[dict[Activation, Ranges], dict[Layer, Gram], _Reference]:
    """Runs the float model, with what each layer reads as a further output."""
    grams = {layer: Gram(layer, len(data)) for layer in layers if layer.activation}
    ranges = {layer.activation: Ranges(layer.channels) for layer in grams if layer.activation}
    at_hand = {value.name for value in (*model.graph.input, *model.graph.output)}
    names = sorted({activation.name for activation in ranges} - at_hand)
    taps = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    observed, outputs = compile(with_graph(model, model.graph.node, outputs=taps), options), []
    for number, feeds in enumerate(data):
        try:
            results = {**feeds, **observed.run(feeds)}
        except InputError as error:
            raise InputError(f"item {number} of data: {error}") from None
        outputs.append(_float_outputs(model, results))
        for activation, each in ranges.items():
            if not np.isfinite(results[activation.name]).all():
                raise InputError(f"item {number} of data makes NaN or an infinity in '{activation.name}'")
            each.add(results[activation.name], activation.axis)
        for layer, gram in grams.items():
            gram.add(results[layer.node.input[0]])
    return ranges, grams, _Reference(data, outputs)


def _code(
    layers: Sequence[Layer], ranges: Mapping[Activation, Ranges], grams: Mapping[Layer, Gram], largest_code: int
) -> dict[Layer, Coding]:
    """Leaves out the layers that the data never reached, whose ranges are unknown."""
    codings = {layer: Coding(code_table(layer), None) for layer in layers if not layer.activation}
    for activation, seen in ranges.items():
        if seen.nonzeros.any():
            readers = [layer for layer in layers if layer.activation == activation]
            coding = code_activation(seen, readers, largest_code)
            for layer in readers:
                codings[layer] = Coding(code_weights(layer, coding.factors, grams[layer], largest_code), coding)
    return codings


def _least_harmful_first(
    model: onnx.ModelProto,
    codings: Mapping[Layer, Coding],
    multiplications: Mapping[Layer, float],
    reference: _Reference,
    max_error: float,
    options: CompileOptions,
) -> list[Layer]:
    """As many layers as `max_error` allows, in order of the error that each causes alone over what it saves."""
    proto, switches = switched_model(model, codings)
    switched = compile(proto, options)

    def error_with(quantized: Collection[Layer], on: _Reference) -> float:
        return on.error_of(switched, {name: np.array(layer in quantized) for layer, name in switches.items()}).centered

    all_work, all_weights = sum(multiplications.values()) or 1, sum(layer.weights.size for layer in codings)
    probe = reference.sample(math.ceil(_PROBE_MULTIPLICATIONS / all_work))

    def harm(layer: Layer) -> float:
        saving = multiplications.get(layer, 0) / all_work + layer.weights.size / all_weights
        return error_with([layer], probe) ** 2 / saving

    order = sorted(codings, key=harm)
    counts = range(1, len(order))
    count = bisect.bisect_right(counts, max_error, key=lambda count: error_with(order[:count], reference))
    chosen = order[:count]
    # The first that did not fit may have left room for a later one.
    for layer in order[count + 1 :][:_MOST_RETRIES]:
        if error_with([*chosen, layer], reference) <= max_error:
            chosen.append(layer)
    return chosen


def _names(layers: Iterable[Layer]) -> tuple[str, ...]:
    return tuple(layer.node.name or layer.node.output[0] for layer in layers)


def quantize_model(
    file: str | bytes, data: Sequence[Feeds], max_error: float, reduce_range: bool, options: CompileOptions
) -> Quantization:
    model = _load(file)
    if not (layers := list(find_layers(model.graph))):
        is_quantized = any(is_standard(node) and node.op_type.endswith("Linear") for node in model.graph.node)
        raise ModelError(
            "the model has no product, convolution or embedding table with constant f32 weights"
            + (". It is quantized already" if is_quantized else "")
        )
    ranges, grams, reference = _observe(model, layers, data, options)
    codings = _code(layers, ranges, grams, 63 if reduce_range else 127)
    multiplications = {layer: gram.positions * layer.weights.size / len(data) for layer, gram in grams.items()}
    del grams

    def attempt(chosen: Collection[Layer]) -> Quantization | None:
        written = quantized_model(model, {layer: codings[layer] for layer in chosen}).SerializeToString()
        error = reference.error_of(compile(written, options), {}) if chosen else _Error(0, 0)
        kept, quantized = (_names(layer for layer in layers if (layer in chosen) == side) for side in (False, True))
        return Quantization(error.relative, kept, quantized, written) if error.centered <= max_error else None

    if result := attempt(codings):
        return result
    chosen = _least_harmful_first(model, codings, multiplications, reference, max_error, options)
    # The file is fused differently from the model with switches, so it rounds differently, and has the last word.
    while not (result := attempt(chosen)):
        chosen.pop()
    return result
