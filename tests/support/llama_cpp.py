"""A real llama.cpp server with a small public model, converted from its maker's weights."""

import json
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy
from huggingface_hub import hf_hub_download

from support.cli import wait_until
from support.programs import require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_CONTEXT = 32_768
"""More than it was trained for, so that a large agent's prompt fits."""


@contextmanager
def llama_server(weights, context):
    """Gives the base URL."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c {context} -np 1 -n 48 --jinja --offline".split()
    argv = [require("llama-server"), "-m", weights, *flags]

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def write_weights(path):
    def document(name):
        return json.loads(Path(hf_hub_download(MODEL, name)).read_bytes())

    config, writer = document("config.json"), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(LONGEST_CONTEXT)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(document("tokenizer_config.json")["chat_template"])
    _add_tokenizer(writer, document("tokenizer.json"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in _tensors(Path(hf_hub_download(MODEL, "model.safetensors"))):
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours.
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(numpy.float16) if tensor.ndim > 1 else tensor
        writer.add_tensor(names.get_name(name, (".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, tokenizer):
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)


def _tensors(path):
    """A safetensors file of bfloat16, which is the upper half of a float32."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, last = (start + offset for offset in entry["data_offsets"])
            halves = numpy.frombuffer(content[first:last], numpy.uint16).astype(numpy.uint32)
            yield name, (halves << 16).view(numpy.float32).reshape(entry["shape"])
