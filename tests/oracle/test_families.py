"""What every family must do, from a checkpoint as transformers 5 saves it and as its publisher laid it out.

tests/model and tests/calibrate hold each family to batching, caching and calibration.
"""

import functools
import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import published
import pytest
import tiny_models
from references import differing, mean_kl, mlx_logits, mlx_tensors, our_logits, random_ids, transformers_logits

MAX_KL = 1e-9
IDS = random_ids(75)
CONFIGS = Path(__file__).parents[1] / "data" / "configs"
PROSE = Path(__file__).parent / "prose.txt"
FAMILIES = list(tiny_models.FAMILIES)
NEWEST = [
    "lfm2_moe",
    "qwen3_vl_moe",
    "muse_glimmer",
    "minimax_m2",
    "nemotron_h_latent",
    "granitemoehybrid",
    "qwen4_exp",
]
CASES = [*FAMILIES, *(f"{name}-published" for name in published.LAYOUTS)]


class Case:
    """A source, and what several tests need of it."""

    def __init__(self, name, folder, run, tiny_model):
        self.folder, self.run = folder, run
        family, _, layout = name.partition("-")
        # mlx-vlm is the only loader of this one, and it wants the tower.
        self.tower = ["--keep-vision"] * (family == "qwen4_exp")
        self.source = folder / "source" if layout else tiny_model(family)
        if layout:
            family, full, change = published.LAYOUTS[family]
            tiny_models.rewrite(tiny_model(family, full=full), self.source, change)

    @functools.cached_property
    def teacher(self):
        if "quantization_config" not in (self.source / "config.json").read_text():
            return transformers_logits(self.source, IDS)
        tiny_models.rewrite(self.source, self.folder / "floats", published.as_floats)
        return transformers_logits(self.folder / "floats", IDS)

    @functools.cached_property
    def exact(self):
        """An MLX folder with nothing rounded."""
        result = self.run(
            "convert", "--hf-path", self.source, "--mlx-path", self.folder / "exact", "--dtype", "float32"
        )
        assert "left out" not in result.stderr
        return self.folder / "exact"


@pytest.fixture(scope="module")
def case(run, tiny_model, tmp_path_factory):
    return functools.cache(lambda name: Case(name, tmp_path_factory.mktemp("family"), run, tiny_model))


@pytest.mark.parametrize("name", CASES)
def test_prompt_and_decoding_match_transformers(run, case, name, figure):
    ours = our_logits(run, case(name).source, IDS, "--decode-from", 40)
    assert figure("KL to transformers", mean_kl(case(name).teacher, ours)) < MAX_KL


@pytest.mark.parametrize("name", CASES)
def test_mlx_lm_reads_the_config_as_the_source_meant_it(case, name):
    # mlx-lm rounds the scale of Gemma 3's embedding to bfloat16.
    assert mean_kl(case(name).teacher, mlx_logits(case(name).exact, IDS)) < (1e-6 if name == "gemma3" else MAX_KL)


# The other published layouts differ only in their configs.
@pytest.mark.parametrize("name", FAMILIES + [f"{name}-published" for name in ("ministral3", "deepseek_v3", "gpt_oss")])
def test_mlx_lm_runs_a_build_as_we_do(run, run_json, case, name, tmp_path, figure):
    build, ids = tmp_path / "out", IDS[:40]
    assert not run_json("quantize", case(name).source, "-o", build, *case(name).tower)["problems"]
    theirs = mlx_logits(build, ids, decode_from=39)
    assert figure("KL to mlx-lm", mean_kl(theirs, our_logits(run, build, ids))) < MAX_KL
    assert run("generate", "--model", build, "--prompt", "Hello", "--max-tokens", 4).stdout


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_reads_what_dequantize_writes(run, case, name, tmp_path):
    run("dequantize", case(name).exact, "-o", tmp_path / "back")
    assert mean_kl(case(name).teacher, transformers_logits(tmp_path / "back", IDS)) < MAX_KL


@pytest.mark.parametrize("name", ["gemma4_small", "deepseek_v3", "gpt_oss", "nemotron_h", "granitemoehybrid"])
def test_both_libraries_read_what_synth_writes(run, name, tmp_path):
    for form, theirs in (("bf16", transformers_logits), ("mlx", mlx_logits)):
        run("synth", CONFIGS / f"{name}.json", "-o", tmp_path / form, "--format", form, "--layers", 3)
        assert mean_kl(theirs(tmp_path / form, IDS[:20]), our_logits(run, tmp_path / form, IDS[:20])) < MAX_KL


@pytest.mark.parametrize("name", ["gemma4_small", "mixtral", "glm4_moe_lite", "qwen3_next", "gpt_oss", "lfm2"])
def test_convert_writes_what_mlx_lm_writes(run, case, name, tmp_path):
    source = shutil.copytree(case(f"{name}-published").source, tmp_path / "source")
    if name.startswith(("gemma4", "qwen3_next")):  # what mlx-lm has other defaults for
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"vocab_size": 512, "full_attention_interval": 2}))
    run("convert", "--hf-path", source, "--mlx-path", tmp_path / "ours", "-q", "--method", "rtn")
    with mx.stream(mx.cpu):
        mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True)
    assert differing(mlx_tensors(tmp_path / "ours"), mlx_tensors(tmp_path / "theirs")) == []
    assert mean_kl(mlx_logits(tmp_path / "theirs", IDS[:9]), our_logits(run, tmp_path / "theirs", IDS[:9])) < MAX_KL


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_small", "deepseek_v3", "gpt_oss-published", *NEWEST])
def test_a_planned_and_calibrated_build_is_scored_as_mlx_lm_runs_it(run, run_json, case, name, tmp_path):
    """These families have tensors, or rows beside the residual, that the others lack."""
    source = case(name).source
    text = ("--calibration", PROSE, "--calibration-tokens", 512)
    run("plan", source, "-o", tmp_path / "plan.json", "--target-bpw", 5, *text, "--probe-tokens", 64, "--probes", 2)
    assert not run_json(
        "quantize", source, "-o", tmp_path / "out", "--recipe", tmp_path / "plan.json", *text, *case(name).tower
    )["problems"]
    scores = run_json(
        "eval", tmp_path / "out", "--teacher", source, "--text", PROSE, "--context", 64, "--max-tokens", 64
    )
    ids = run_json("tokenize", "--model", source, "--file", PROSE)[:64]
    expected = mean_kl(our_logits(run, source, ids)[32:63], mlx_logits(tmp_path / "out", ids)[32:63])
    assert scores["models"][0]["kl"]["mean"] == pytest.approx(expected, rel=1e-3)


def test_each_shard_of_an_ngram_table_is_reported_against_its_own_source(run_json, case, tmp_path):
    source = case("qwen4_exp").source
    written = run_json("quantize", source, "-o", tmp_path / "out")["classes"]["embeddings"]
    read = run_json("report", tmp_path / "out", "--source", source)["classes"]["embeddings"]
    assert read["relative_rms"] == pytest.approx(written["relative_rms"], rel=1e-3)
    card = (tmp_path / "out" / "README.md").read_text()
    assert "mlx_vlm.generate" in card and "mlx_lm.generate" not in card


def test_a_plan_says_how_to_size_the_model_without_its_ngram_table(run, case, tmp_path):
    source, fixed = case("qwen4_exp").source, ("--set", "ngram_embedding=4/32")
    run("quantize", source, "-o", tmp_path / "out", *fixed)
    table = sum(values.nbytes for name, values in mlx_tensors(tmp_path / "out").items() if ".shards." in name)
    refused = run("plan", source, "--target-size", "1kB", status=1).stderr
    assert f"{' '.join(fixed)} and add the table's {table / 1000:.1f} kB" in refused


def test_mxfp4_experts_are_copied_whatever_the_recipe(run, case, tmp_path):
    source = case("gpt_oss-published").source
    run("quantize", source, "-o", tmp_path / "out", "--bits", 3, "--calibration", PROSE, "--calibration-tokens", 128)
    before, after = mlx_tensors(source), mlx_tensors(tmp_path / "out")
    experts = "model.layers.1.mlp.experts."
    assert mx.array_equal(after[experts + "up_proj.scales"], before[experts + "gate_up_proj_scales"][:, 1::2])
    assert mx.array_equal(
        after[experts + "down_proj.weight"].view(mx.uint8), before[experts + "down_proj_blocks"].flatten(-2)
    )
    refused = run("quantize", source, "-o", tmp_path / "other", "--set", "routed_experts=3", status=2)
    assert "matches no module that can be quantized" in refused.stderr


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 12, "long_factor": [1.0 + i for i in range(12)]}
DIFFERENCES = {
    "ignores sliding_window": ("mistral", {"sliding_window": 9}),
    "norms inside attention": ("glm4_moe_lite", {"rms_norm_eps": 1e-2, "q_lora_rank": None, "attention_bias": True}),
    "ignores norm_topk_prob": ("glm4_moe", {"num_experts_per_tok": 1}),
    "groups of Mamba heads": ("granitemoehybrid", {"mamba_n_groups": 2}),
    "truncate": ("gpt_oss", {"rope_parameters": tiny_models.YARN | {"truncate": False}}),
    "long factors": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128}),
    "rotary base": (
        "olmo3",
        {
            "rope_parameters": {
                kind: {"rope_type": "default", "rope_theta": base}
                for kind, base in (("sliding_attention", 1e3), ("full_attention", 1e5))
            }
        },
    ),
}


@pytest.mark.parametrize("note", DIFFERENCES)
def test_where_the_libraries_differ_a_source_follows_one_and_a_build_the_other(
    run, run_json, tiny_model, note, tmp_path
):
    family, overrides = DIFFERENCES[note]
    source, build = tiny_model(family, **overrides), tmp_path / "out"
    run("convert", "--hf-path", source, "--mlx-path", build, "--dtype", "float32")
    teacher, theirs = transformers_logits(source, IDS), mlx_logits(build, IDS)
    assert mean_kl(teacher, theirs) > 1e-6
    assert mean_kl(teacher, our_logits(run, source, IDS)) < MAX_KL
    assert mean_kl(theirs, our_logits(run, build, IDS)) < MAX_KL
    assert any(note in line for line in run_json("report", build)["notes"])


FLAT_ROPE = {"rope_parameters": tiny_models.YARN | {"rope_theta": 5e5}}


@pytest.mark.parametrize(
    ("family", "saved", "edit"),
    [
        ("mistral", {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}, {}),
        ("deepseek_v3", {"norm_topk_prob": False}, {"norm_topk_prob": None}),
        ("olmo3", {}, FLAT_ROPE),
    ],
)
def test_other_spellings_of_a_config_mean_the_same_in_both_libraries(run, tiny_model, family, saved, edit, tmp_path):
    source, build = tmp_path / "source", tmp_path / "out"
    tiny_models.rewrite(tiny_model(family, **saved), source, lambda _, config: config.update(edit))
    run("convert", "--hf-path", source, "--mlx-path", build, "--dtype", "float32")
    teacher = transformers_logits(tiny_model(family, **saved), IDS)
    for logits in our_logits(run, source, IDS), our_logits(run, build, IDS), mlx_logits(build, IDS):
        assert mean_kl(teacher, logits) < MAX_KL


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "lfm3"}, "lfm2"),
        ({"model_type": "deepseek_v41"}, "deepseek_v3"),
        ({"model_type": "minimax"}, "minimax_m2"),
        ({"model_type": "aya_vision", "text_config": {"model_type": "qwen2"}}, "qwen2"),
    ],
)
def test_an_unknown_model_type_is_refused_with_the_nearest_and_all_known_ones(run, tmp_path, config, nearest):
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = run("synth", tmp_path / "config.json", "-o", tmp_path / "out", status=1).stderr
    assert all(name in message for name in (config["model_type"], f"nearest is {nearest},", "gemma4", "olmo3"))


def test_an_ngram_table_whose_hashes_differ_from_its_config_is_refused(run, tiny_model, tmp_path):
    tiny_models.rewrite(
        tiny_model("qwen4_exp"), tmp_path / "source", lambda _, config: config["text_config"].update(seed=7)
    )
    assert (
        "layer_multipliers is not what config.json implies"
        in run("quantize", tmp_path / "source", "-o", tmp_path / "out", status=1).stderr
    )


def test_no_ngram_reaches_across_the_end_token(run, tiny_model):
    ids = [5, 2, 7, 8, 2, 2, 9, 10, 11, 2]
    source = tiny_model("qwen4_exp")
    assert mean_kl(transformers_logits(source, ids), our_logits(run, source, ids, "--decode-from", 2)) < MAX_KL
