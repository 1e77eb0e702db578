"""Makes GGUF files for llama.cpp."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llama_cpp_build import package, tool
from benchmarks.workspace import made, run
from finback.formats.base import Checkpoint, TokenizerFiles
from finback.hub.catalog import CATALOG
from finback.hub.dummy import dummy_checkpoint
from finback.hub.locate import open_checkpoint
from finback.models.registry import read_config
from finback.tokenizer.tokenizer import Tokenizer

Tensor = tuple[np.ndarray, gguf.GGMLQuantizationType | None]


def quantized(model: Path, quantization: str) -> Path:
    def make(folder: Path) -> None:
        _write_gguf(model, folder / "f16.gguf")
        run(tool("llama-quantize"), folder / "f16.gguf", folder / "model.gguf", quantization)
        (folder / "f16.gguf").unlink()

    return made(f"{model.name}-gguf-{quantization}", make) / "model.gguf"


def enlarged(name: str, small: Path, quantization: str) -> Path:
    """Makes a GGUF file in a larger model's shapes, from the blocks of a small one with as many
    layers.

    Each tensor then has the type that llama-quantize gives it, without a full-size float model.
    """

    def make(folder: Path) -> None:
        given = {t.name: t for t in gguf.GGUFReader(quantized(small, quantization)).tensors}

        def tensor(_: str, theirs: str, shape: tuple[int, ...]) -> Tensor:
            data, kind = given[theirs].data, given[theirs].tensor_type
            if not shape[1:]:
                return np.resize(data, shape), None
            return np.resize(data, gguf.quant_shape_to_byte_shape(shape, kind)), kind

        _write(dummy_checkpoint(CATALOG[name]), folder / "model.gguf", tensor)

    return made(f"{name}-gguf-{quantization}", make) / "model.gguf"


def converted(name: str, source: Path, quantization: str) -> Path:
    """Converts a real bf16 model with llama.cpp's own converter."""

    def convert(folder: Path) -> None:
        converter = package() / "vendor/llama.cpp/convert_hf_to_gguf.py"
        run(
            sys.executable, converter, source, "--outtype", "bf16", "--outfile", folder / "all.gguf"
        )

    def make(folder: Path) -> None:
        floats = made(f"{name}-bf16", convert) / "all.gguf"
        run(tool("llama-quantize"), floats, folder / "model.gguf", quantization)

    return made(f"{name}-{quantization}", make) / "model.gguf"


def _write_gguf(model: Path, file: Path) -> None:
    """Writes the GGUF file directly, since llama.cpp's converter refuses an unknown tokenizer."""
    checkpoint = open_checkpoint(model)
    weights = checkpoint.weights(read_config(checkpoint).graph().shapes)

    def tensor(name: str, _: str, shape: tuple[int, ...]) -> Tensor:
        return weights[name].rows(0, shape[0]).astype(np.float16 if shape[1:] else np.float32), None

    _write(checkpoint, file, tensor)


def _write(checkpoint: Checkpoint, file: Path, tensor: Callable[..., Tensor]) -> None:
    config = read_config(checkpoint)
    writer = gguf.GGUFWriter(file, config.model_type, use_temp_file=True)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    _add_vocabulary(writer, checkpoint.tokenizer)

    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    for name, shape in config.graph().shapes.items():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        values, kind = tensor(name, theirs, shape)
        writer.add_tensor(theirs, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, files: TokenizerFiles) -> None:
    """Adds the generated tokenizer, a byte-level BPE that splits words as GPT-2 does."""
    tokenizer, bpe = Tokenizer(files), json.loads(files.definition())["model"]
    pieces = sorted(bpe["vocab"], key=bpe["vocab"].get)
    marker, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types([marker if piece in tokenizer.markers else normal for piece in pieces])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(tokenizer.bos)
    writer.add_eos_token_id(tokenizer.eos)
    writer.add_add_bos_token(tokenizer.adds_bos)
