"""What `ferrule.quantize` gives."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quantization:
    error: float
    """The relative L2 error against the float model over all the data, in the float output where it is largest."""
    kept_in_float: tuple[str, ...]
    """The nodes that could have been quantized and are not, in the order of the graph."""
    quantized: tuple[str, ...]
    model: bytes = field(repr=False)
    """The ONNX file."""
