"""Quantizes a real model with llama.cpp, and compares the two engines' perplexity on the same files."""

from __future__ import annotations

import argparse
import ctypes
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import huggingface_hub
import llama_cpp
import numpy as np
import safetensors.torch

import ferrule
from llm_files import FOLDER
from measure import Table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ("execmodel", "objects", "import", "exceptions")  # From Python's own documentation.
LENGTH = 512


def convert(folder: Path, path: Path) -> None:
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if number < len(tokenizer["added_tokens"]) else 1 for number in range(len(tokens))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in safetensors.torch.load_file(folder / "model.safetensors").items():
        array = weight.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, 2, pairs, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(mix: str) -> Path:
    whole, path = (FOLDER / f"smollm2-{name}.gguf" for name in ("F32", mix))
    FOLDER.mkdir(exist_ok=True)
    if not whole.exists():
        convert(Path(huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])), whole)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if not path.exists() and llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings)):
        sys.exit(f"llama.cpp cannot quantize to {mix}")
    return path


def surprise(logits: Any, tokens: list[int]) -> float:
    shifted = logits[:-1] - logits[:-1].max(-1, keepdims=True)
    return float(np.mean(np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(shifted)), tokens[1:]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixes", nargs="*", default=["Q8_0", "Q4_K_M", "Q2_K"], help="as llama.cpp names them")
    parser.add_argument("--files", nargs="+", type=Path, help="GGUF files of any model, in place of those")
    parser.add_argument("--quantize", nargs=2, metavar=("MODEL", "MIX"), help="for Ferrule, in place of each file")
    arguments = parser.parse_args()
    table = Table("file" + " " * 20, "Ferrule", "llama.cpp", "difference")
    for path in arguments.files or [quantized(mix) for mix in arguments.mixes]:
        source, mix = arguments.quantize or (path, None)
        model = ferrule.llm.load(source, context=LENGTH, quantize=mix)
        peer = llama_cpp.Llama(str(path), n_ctx=LENGTH, logits_all=True, verbose=False)
        surprises = []
        for topic in TEXTS:
            tokens = peer.tokenize(topics[topic].encode(), add_bos=False)[:LENGTH]
            if source == path and tokens != model.encode(topics[topic])[:LENGTH]:
                sys.exit("the tokenizers disagree")
            peer.reset()
            peer.eval(tokens)
            surprises.append(
                [surprise(logits, tokens) for logits in (model.logits(tokens), peer.scores[: len(tokens)])]
            )
        ours, theirs = np.exp(np.mean(surprises, 0))
        table.row(path.stem, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
