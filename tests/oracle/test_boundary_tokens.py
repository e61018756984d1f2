"""The tokens that begin a text and end an answer, in the engine, in calibration's text and in the written folder."""

import json
import shutil
from pathlib import Path

import bitsmith
import mlx_lm
import pytest
import torch
import transformers
from references import transformers_logits
from served_models import real_template, scripted_tokenizer, write_scripted_model
from tokenizers import Tokenizer

PROSE = Path(__file__).with_name("prose.txt")
ANSWER = "Let me ponder some more.</think>\n\nForty-two."


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@pytest.fixture
def scripted(tmp_path):
    return write_scripted_model(tmp_path / "source", "qwen2_5")


def answers(run, source, tmp_path):
    """By our engine from the source and from a build, and by mlx-lm from the build."""
    run("quantize", source, "-o", tmp_path / "out", "--bits", 8)
    for folder in source, tmp_path / "out":
        model, tokenizer = bitsmith.load(folder)
        yield bitsmith.generate(model, tokenizer, "Hi", max_tokens=30)
    model, tokenizer = mlx_lm.load(str(tmp_path / "out"))
    # The script's model puts its largest logit on padding.
    yield mlx_lm.generate(model, tokenizer, "Hi", max_tokens=30, logits_processors=[lambda _, row: row[:, :-1]])


@pytest.mark.parametrize("listed", [True, False], ids=["generation_config.json", "no generation_config.json"])
def test_a_stale_id_in_the_config_cuts_no_answer(run, scripted, tmp_path, listed):
    tokenizer = scripted_tokenizer()
    update(scripted / "config.json", eos_token_id=tokenizer.token_to_id("Ġsome"))
    if listed:
        update(scripted / "generation_config.json", eos_token_id=tokenizer.token_to_id("<|im_end|>"))
    assert list(answers(run, scripted, tmp_path)) == [ANSWER] * 3


def test_the_templates_end_of_turn_ends_an_answer(run, scripted, tmp_path):
    update(scripted / "tokenizer_config.json", eos_token="<|endoftext|>")
    update(scripted / "generation_config.json", eos_token_id=scripted_tokenizer().token_to_id("<|endoftext|>"))
    assert list(answers(run, scripted, tmp_path)) == [ANSWER] * 3
    written = transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert scripted_tokenizer().token_to_id("<|im_end|>") in written


@pytest.fixture
def with_markers(tiny_model, tmp_path):
    def copy(template, markers, **named):
        folder = shutil.copytree(tiny_model("llama", vocab_size=544), tmp_path / "source")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(markers.split())
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(real_template(template))
        update(folder / "tokenizer_config.json", eos_token="<|endoftext|>", **named)
        for name in ("config.json", "generation_config.json"):
            update(folder / name, eos_token_id=0)
        return folder, tokenizer

    return copy


@pytest.mark.parametrize(
    ("template", "markers", "end"),
    [
        ("qwen3", "<think> </think>", "<|im_end|>"),
        ("llama3_1", "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>", "<|eot_id|>"),
        ("gemma3", "<start_of_turn> <end_of_turn>", "<end_of_turn>"),
        ("phi3", "<|user|> <|assistant|> <|end|>", "<|end|>"),
        ("glm4moe", "<|user|> <|assistant|> <think> </think> [gMASK] <sop>", "<|user|>"),
        # <|end|> closes gpt-oss's thinking too, and so must not stop it.
        ("gptoss", "<|start|> <|end|> <|message|> <|channel|> <|return|> <|call|>", "<|return|>"),
    ],
)
def test_each_released_template_gives_its_own_end_token(run, with_markers, tmp_path, template, markers, end):
    source, tokenizer = with_markers(template, markers)
    run("quantize", source, "-o", tmp_path / "out")
    expected = {0, tokenizer.token_to_id(end)}
    assert set(bitsmith.load(source)[1].eos_token_ids) == expected
    assert set(mlx_lm.load(str(tmp_path / "out"))[1].eos_token_ids) == expected


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_tag_that_closes_the_answer_is_no_end_token(with_markers, gap):
    source, _ = with_markers("qwen3", "</answer>")
    turn = f"{{{{ m.content }}}}</answer>{gap}<|endoftext|>"
    (source / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    assert set(bitsmith.load(source)[1].eos_token_ids) == {0}


@pytest.mark.parametrize(
    ("template", "named", "begins"),
    [("gemma3", "<bos>", True), ("qwen3", "<|im_start|>", False)],
    ids=["Gemma 4", "SmolLM2"],
)
def test_text_starts_with_the_begin_token_that_the_template_writes(run_json, with_markers, template, named, begins):
    """Gemma 4's tokenizer adds none itself. SmolLM2's bos_token is the marker that opens each turn."""
    source, tokenizer = with_markers(template, "<bos> <start_of_turn> <end_of_turn>", bos_token=named)
    ids = [tokenizer.token_to_id(named)] * begins + tokenizer.encode(PROSE.read_text(encoding="utf-8")).ids
    scores = run_json("eval", source, "--teacher", source, "--text", PROSE, "--context", 32, "--max-tokens", 32)
    assert scores["models"][0]["perplexity"] == pytest.approx(perplexity(source, ids[:32]), rel=1e-4)


def perplexity(folder, ids):
    """Of the second half of one window of 32 tokens."""
    rows = torch.tensor(transformers_logits(folder, ids))
    return torch.nn.functional.cross_entropy(rows[16:-1], torch.tensor(ids[17:])).exp().item()


def test_a_token_past_the_embedding_is_read_as_text(run, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("llama"), tmp_path / "source")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<image_{i}>" for i in range(6)])
    tokenizer.save(str(source / "tokenizer.json"))
    assert tokenizer.token_to_id("<image_5>") >= 512
    (tmp_path / "a.txt").write_text("A picture, <image_5>, hangs here. " * 20)
    assert "KL" in run("eval", source, "--teacher", source, "--text", tmp_path / "a.txt", "--context", 32).stdout
