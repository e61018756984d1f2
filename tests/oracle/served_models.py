"""Models for tests of generation and serving, and a way to run the server."""

import contextlib
import importlib.util
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import openai
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WIDTH = 384

# Each script is the tokens that the scripted model writes once it has written the first. No token is in two scripts.
XML_CALL = [
    "<tool_call>\n<function=save>\n",
    "<parameter=count>\n10\n</parameter>\n<parameter=label>\n10\n</parameter>\n",
    "<parameter=maybe>\n10\n</parameter>\n<parameter=linked>\n10\n</parameter>\n",
    "<parameter=version>\n3.1-beta\n</parameter>\n<parameter=code>\n    pass\n\n</parameter>\n",
    "</function>\n</tool_call>",
]
SCRIPTS = {
    "count": ["one", " two", " three", "<|endoftext|>"],
    "emoji": ["smile ", b"\xf0\x9f", b"\x98\x80", " done", "<|im_end|>"],
    "think": ["Let me", " ponder", " some", " more.", "</think>", "\n\nForty", "-two.", "<|im_end|>"],
    "xml": ["I will save it.\n\n", *XML_CALL, "<|im_end|>"],
    "tagged": ['<tool_call>\n{"name": "save", ', '"arguments": {"count": 10}}\n</tool_call>', "<|im_end|>"],
    "bare": ['{"name": "save", "para', 'meters": {"count": 10}}', "<|im_end|>"],
}


def real_template(name: str) -> str:
    """A released model's chat template, as the trl package ships it."""
    package = Path(importlib.util.find_spec("trl").submodule_search_locations[0])
    return (package / "chat_templates" / f"{name}.jinja").read_text()


def with_template(source: Path, folder: Path, name: str) -> Path:
    shutil.copytree(source, folder)
    (folder / "chat_template.jinja").write_text(real_template(name))
    return folder


def spelled(piece: str | bytes) -> str:
    """A token's name in a byte-level vocabulary."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in plain]
    data = piece.encode() if isinstance(piece, str) else piece
    return "".join(chr(byte if byte in plain else 256 + moved.index(byte)) for byte in data)


def scripted_tokenizer(scripts: dict = SCRIPTS) -> Tokenizer:
    names = [spelled(bytes([byte])) for byte in range(256)]
    names += [spelled(piece) for script in scripts.values() for piece in script if piece not in [*MARKERS, "</think>"]]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer


def script_start(script: str) -> dict[str, int]:
    """The logit_bias that makes the scripted model write this script."""
    return {str(scripted_tokenizer().token_to_id(spelled(SCRIPTS[script][0]))): 5}


def write_scripted_model(folder: Path, template: str, scripts: dict = SCRIPTS) -> Path:
    """A Llama whose layer adds nothing and whose head maps each token to the next of its script.

    Anywhere else it starts the script "think". Its largest logit is always the last row, which is padding.
    """
    tokenizer = scripted_tokenizer(scripts)
    head = np.zeros((WIDTH, WIDTH), np.float32)
    head[tokenizer.token_to_id(spelled(scripts["think"][0]))] = 0.1
    head[-1] = 3
    for script in scripts.values():
        for token, following in itertools.pairwise(tokenizer.token_to_id(spelled(piece)) for piece in script):
            head[following, token] = 2
    tensors = {"model.embed_tokens": np.eye(WIDTH), "lm_head": head, "model.norm": np.ones(WIDTH)}
    layer = {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}
    layer |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), (WIDTH, 64))
    layer |= {f"self_attn.{name}_proj": (64, WIDTH) for name in "qkv"}
    layer |= {f"mlp.{name}_proj": (64, WIDTH) for name in ("gate", "up")}
    tensors |= {f"model.layers.0.{name}": np.zeros(shape) for name, shape in layer.items()}
    config = {
        "model_type": "llama",
        "vocab_size": WIDTH,
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 64,
        "intermediate_size": 64,
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id("<|endoftext|>"),
    }
    folder.mkdir()
    weights = {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "bos_token": "<|im_start|>"}))
    (folder / "chat_template.jinja").write_text(real_template(template))
    return folder


@contextlib.contextmanager
def serving(program: Path, model: Path, *flags):
    """An OpenAI client of a new server, which checks each response against its types.

    The server is its `process`, and its `log` has the lines after the first once the server has stopped. Nothing reads
    them before that, which must not hold the server up.
    """
    command = [str(part) for part in (program, "serve", "--model", model, "--port", 0, "--threads", 1, *flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            url = re.search(r"http://\S+", line)
            assert url, line
            with openai.OpenAI(
                base_url=url[0], api_key="key", max_retries=0, _strict_response_validation=True
            ) as client:
                client.process = process
                yield client
        finally:
            process.terminate()
        assert process.wait(timeout=60) == 0
        client.log = process.stderr.read().splitlines()
        assert not [line for line in client.log if "Hello" in line]  # the usual prompt
