"""The forward pass against transformers on sources, and against mlx-lm on quantized builds."""

import shutil

import mlx_lm
import pytest
import tiny_models
from references import mean_kl, mlx_logits, our_logits, random_ids, transformers_logits

FAMILIES = tiny_models.SWEPT
MAX_KL = 1e-9
IDS = random_ids(75)

# test_families.py has each family as it comes. These are the other types, and the layouts of those that have them.
SOURCES = [
    *({"family": family, "dtype": "fp8"} for family in FAMILIES),
    *(
        {"family": family, "dtype": dtype}
        for family in ("llama", "qwen3_5_moe", "gemma3")
        for dtype in ("float16", "float32")
    ),
    {"family": "qwen3_moe", "fused": True},
    {"family": "glm4_moe_lite", "fused": True},
    {"family": "qwen3_5_moe", "fused": True},
    {"family": "qwen3_5_moe", "full": True},
    {"family": "qwen3_5_moe", "full": True, "fused": True},
    {"family": "qwen3_5_moe", "full": True, "dtype": "fp8"},
    {"family": "qwen3_5", "full": True},
    {"family": "gemma3", "full": True},
]

SCALED = {"rope_theta": 10_000.0, "factor": 8.0, "original_max_position_embeddings": 512}
OPTIONS = {
    "llama3-rope": (
        "llama",
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "yarn-rope": ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "tied": ("qwen3_5", {"tie_word_embeddings": True}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-tied": ("granitemoe", {"tie_word_embeddings": True}),
    "gemma-untied": ("gemma3", {"tie_word_embeddings": False}),
    "gemma-window-of-a-cache-block": ("gemma3", {"sliding_window": 64}),
    "convolution-biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    "three-value-heads-a-key": ("qwen3_5", {"linear_num_value_heads": 6}),
    "raw-router-weights": ("qwen3_moe", {"norm_topk_prob": False}),
    "dense-first-layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "width-fits-only-group-32": ("qwen2", {"intermediate_size": 96}),
    "width-fits-no-group": ("qwen2", {"intermediate_size": 80}),
}
CASES = [pytest.param(source, id="-".join(k if v is True else v for k, v in source.items())) for source in SOURCES] + [
    pytest.param({"family": family} | overrides, id=name) for name, (family, overrides) in OPTIONS.items()
]


@pytest.fixture(scope="module", params=CASES)
def source(request, tiny_model):
    return tiny_model(**request.param)


@pytest.fixture(scope="module")
def teacher(source, tmp_path_factory):
    """transformers needs a GPU for FP8, so it gets the same values in float32."""
    if "quantization_config" in (source / "config.json").read_text():
        decoded = tmp_path_factory.mktemp("decoded") / "model"
        tiny_models.rewrite(source, decoded, tiny_models.decode_fp8)
        source = decoded
    return transformers_logits(source, IDS)


def test_source_matches_transformers(run, source, teacher, figure):
    assert figure("KL to transformers", mean_kl(teacher, our_logits(run, source, IDS))) < MAX_KL


def test_our_build_matches_mlx_lm(run, source, tmp_path, figure):
    quantized = tmp_path / "out"
    run("quantize", source, "-o", quantized)
    assert figure("KL to mlx-lm", mean_kl(mlx_logits(quantized, IDS), our_logits(run, quantized, IDS))) < MAX_KL


# The logits above show the weights. Generating adds the tokenizer, the template and a cache, so one of each kind does.
@pytest.mark.parametrize(
    "options",
    [
        {"family": "llama", "dtype": "float16"},
        {"family": "granitemoe", "dtype": "fp8"},
        {"family": "qwen3_5_moe", "full": True},
        {"family": "gemma3", "full": True},
        {"family": "glm4_moe_lite", "fused": True},
        {"family": "lfm2", "conv_bias": True, "conv_L_cache": 4},
    ],
    ids=lambda options: options["family"],
)
def test_mlx_lm_generates_from_our_build(run, tiny_model, options, tmp_path):
    run("quantize", tiny_model(**options), "-o", tmp_path / "out")
    model, tokenizer = mlx_lm.load(str(tmp_path / "out"))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    steps = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=3))
    assert steps[-1].finish_reason in ("length", "stop")
    assert all(step.logprobs.max().item() > -7 for step in steps), "the logits are not finite"


def test_mlx_lm_reads_our_build_as_the_source_model(run, source, teacher, tmp_path):
    """Two loaders could agree on a build that has lost something, such as a norm's 1 or the rotary base."""
    run("convert", "--hf-path", source, "--mlx-path", tmp_path / "exact", "--dtype", "float32")
    # Only Gemma is above 1e-9, since mlx-lm rounds its embedding's scale to bfloat16.
    assert mean_kl(teacher, mlx_logits(tmp_path / "exact", IDS)) < 1e-6
    run("quantize", source, "-o", tmp_path / "out", "--bits", 8, "--group-size", 32)
    assert mean_kl(teacher, mlx_logits(tmp_path / "out", IDS)) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("bits", [None, 3, 4])
def test_build_made_by_mlx_lm(run, tiny_model, family, bits, tmp_path, figure):
    # mlx-lm converts only the layout and config keys of the official releases.
    source = tmp_path / "source"
    hybrid = family.startswith("qwen3_5")
    tiny_models.rewrite(
        tiny_model(family, full=hybrid, fused=family == "qwen3_5_moe"), source, tiny_models.add_old_config_keys
    )
    mlx_lm.convert(str(source), str(tmp_path / "out"), quantize=bits is not None, q_bits=bits or 4, q_group_size=64)
    shutil.rmtree(source)
    kl = mean_kl(mlx_logits(tmp_path / "out", IDS), our_logits(run, tmp_path / "out", IDS))
    assert figure("KL to mlx-lm on its own builds", kl) < MAX_KL
