"""A lone tokenizer.model, against the tokenizer that transformers converts it to."""

import functools
import io
import json
import shutil

import bitsmith
import mlx_lm
import pytest
import sentencepiece
import transformers
from test_text import FRAGMENTS, PROSE, random_texts
from tokenizers import Tokenizer

TEXTS = [PROSE, *FRAGMENTS, *random_texts(400)]


@functools.cache
def trained(**options) -> bytes:
    """With the settings of Llama's, unless the options say otherwise."""
    model = io.BytesIO()
    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    usual |= {"vocab_size": 500, "remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
    lines = iter(PROSE.splitlines() + ["a  b    c"] * 20)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, minloglevel=2, **usual | options
    )
    return model.getvalue()


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
LLAMA |= {"unk_token": "<unk>"}
ADDED = {"added_tokens_decoder": {"500": {"content": "<|im_start|>", "special": True, "normalized": False}}}
GEMMA = {"add_dummy_prefix": False, "pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
GEMMA |= {"user_defined_symbols": "<think>,<left>"}
CASES = {
    "Llama": ("llama", LLAMA, {}),
    "Llama, legacy": ("llama", LLAMA | {"legacy": True}, {}),
    "Llama, no space and an end": ("llama", LLAMA | {"add_prefix_space": False, "add_eos_token": True}, {}),
    "Llama, added tokens": ("llama", LLAMA | ADDED, {"user_defined_symbols": "<think>"}),
    "Code Llama": ("llama", LLAMA | {"tokenizer_class": "CodeLlamaTokenizer"}, {}),
    "Mistral": ("mistral", LLAMA | {"legacy": False}, {}),
    "Mixtral, legacy": ("mixtral", LLAMA | ADDED | {"legacy": True}, {"user_defined_symbols": "<think>,<left>"}),
    "Phi-3": ("phi3", LLAMA | ADDED | {"legacy": False, "add_bos_token": False}, {}),
    "Gemma": ("gemma3", {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}, GEMMA),
}


@pytest.fixture
def lone(tiny_model, tmp_path):
    def copy(family, settings, options):
        source = shutil.copytree(tiny_model(family), tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
        (source / "tokenizer.model").write_bytes(trained(**options))
        (source / "tokenizer_config.json").write_text(json.dumps(settings))
        return source

    return copy


@pytest.mark.parametrize("case", CASES)
def test_the_source_and_its_build_give_transformers_tokens(run, lone, tmp_path, case):
    source = lone(*CASES[case])
    run("quantize", source, "-o", tmp_path / "out")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(source), bitsmith.Tokenizer(source)
    written, in_mlx_lm = (
        Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")),
        mlx_lm.load(str(tmp_path / "out"))[1],
    )
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == written.encode(text).ids == in_mlx_lm.encode(text) == ids, repr(text)
        assert ours.decode(ids) == theirs.decode(ids), repr(text)


@pytest.mark.parametrize(("model", "named"), [("unigram", "Unigram"), ("cut", "tokenizer.model")])
def test_what_cannot_be_converted_is_named_before_any_work(run, lone, tmp_path, model, named):
    source = lone("llama", LLAMA, {"model_type": "unigram", "vocab_size": 400} if model == "unigram" else {})
    if model == "cut":
        (source / "tokenizer.model").write_bytes(trained()[:1001])
    assert named in run("build", source, "-o", tmp_path / "out", "--target-bpw", 5, status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
