"""Writes valid inputs for each fuzzer into a folder of its own, under the one that is given."""

import contextlib
import sys
from pathlib import Path

import gguf
import numpy as np

TESTS = Path(__file__).parents[1]
sys.path[:0] = [str(TESTS / "python"), str(TESTS / "python/onnx")]

import ferrule  # noqa: E402
from node_cases import load_cases  # noqa: E402
from test_mlir import MODULE  # noqa: E402

MOST_BYTES = 6000


def write(reader, name, content):
    if len(content) <= MOST_BYTES:
        (folder / reader / name).write_bytes(content)


folder = Path(sys.argv[1])
for each in ("onnx", "gguf", "mlir", "stablehlo", "text", "constants"):
    (folder / each).mkdir(parents=True, exist_ok=True)

for case in load_cases()[::3]:
    write("onnx", case.name, case.model.SerializeToString())
    for level in ("hir", "mir"):
        with contextlib.suppress(ferrule.Error):
            write(
                "text", f"{case.name}.{level}", ferrule._inspect(case.model, level).removeprefix("ferrule 1 ").encode()
            )
write("mlir", "module", MODULE[MODULE.index("  func.func") :].encode())
for sample in (TESTS / "python/stablehlo/samples").glob("*.mlir"):
    (folder / "stablehlo" / sample.name).write_bytes(sample.read_bytes())
write("constants", "fixture", (TESTS / "fixtures/artifact-1/lookup/constants.bin").read_bytes())

writer = gguf.GGUFWriter(folder / "gguf/model", "llama")
writer.add_block_count(1)
writer.add_custom_alignment(32)
writer.add_token_list(["a", "b"])
writer.add_array("nested", [[1.0], [2.0]])
writer.add_tensor("floats", np.ones((2, 3), np.float16))
writer.add_tensor("blocks", np.zeros((2, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
