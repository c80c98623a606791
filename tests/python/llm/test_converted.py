"""GGUF files from llama.cpp's own converter. LLAMA_CPP_SOURCE names a copy of its source, which no package installs."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ferrule
from checkpoints import VARIANTS, logits_of, random_model, random_tokens, save_folder

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
UNKNOWN_THERE = {"cwm", "flex_olmo", "helium", "ministral", "ministral3", "vaultgemma"}
# GGUF has no place for these settings, or the converter leaves them out.
AS_CONVERTED = {
    "dots1": {"max_window_layers": 2},
    "gemma2": {"query_pre_attn_scalar": 10},
    "gemma3": {"query_pre_attn_scalar": 10, "layer_types": ["sliding_attention"] * 2},
    "glm": {"rms_norm_eps": 1e-5},
    "gpt2": {"n_ctx": 300},
    "mistral": {"sliding_window": None},
}
# The converter has its own version of `gguf`. These models have no tokenizer.
CONVERT = """
import json, pathlib, sys
source, architecture, folder = sys.argv[1:]
sys.path[:0] = [f"{source}/gguf-py", source]
import conversion, gguf

class Converter(conversion.get_model_class(architecture)):
    model_arch, no_mtp = conversion.get_model_class(architecture).model_arch, True

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("no_vocab")

folder = pathlib.Path(folder)
vocabulary = {f"t{i}": i for i in range(101)}
(folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": {"vocab": vocabulary}}))
Converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf").write()
"""


@pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set")
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in UNKNOWN_THERE])
def test_a_converted_model_matches_transformers(variant, tmp_path):
    model = random_model(variant, **AS_CONVERTED.get(variant, {}))
    subprocess.run(
        [sys.executable, "-c", CONVERT, SOURCE, type(model).__name__, save_folder(model, tmp_path)], check=True
    )
    llm = ferrule.llm.load(tmp_path / "model.gguf")
    prompt = random_tokens(min(140, llm.context))
    np.testing.assert_allclose(llm.logits(prompt), logits_of(model, prompt), atol=1e-3, rtol=0)
