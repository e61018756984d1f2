"""--adapter against the models that PEFT and mlx-lm run with it."""

import json
import shutil
import warnings
from pathlib import Path

import bitsmith
import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import published
import pytest
import tiny_models
import torch
import transformers
import yaml
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers
from references import differing, mean_kl, mlx_logits, mlx_tensors, our_logits, random_ids, row_kl
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

IDS = random_ids(24)
TEXT = ["--text", Path(__file__).with_name("prose.txt"), "--max-tokens", 128, "--context", 32]
# float16 keeps three bits more than bfloat16, and so shows smaller mistakes.
UNQUANTIZED = ["--bits", 16, "--dtype", "float16"]
FLOAT16_KL = 3e-5


def train(source, folder, dtype=torch.float32, vocabulary=None, **settings):
    """Saves an adapter whose every trained tensor is random. Returns the model that PEFT loads from those files."""

    def load():
        full = "vision_config" in (source / "config.json").read_text()
        loader = transformers.AutoModelForImageTextToText if full else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(source, dtype=dtype)
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(load(), peft.LoraConfig(r=4, **settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(load(), folder)


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([IDS])).logits[0].numpy()


def change_settings(adapter, **settings):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def merged_logits(run, source, adapter, output):
    run("quantize", source, "--adapter", adapter, "-o", output, *UNQUANTIZED)
    return our_logits(run, output, IDS)


PEFT_CASES = {
    "rsLoRA and patterns": (
        "qwen3_5",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {r"^model\.layers\.[01]\.mlp\..*": 3, "o_proj": 20},
            "modules_to_save": ["input_layernorm"],
        },
    ),
    "experts stored one by one": ("qwen3_moe", {"target_modules": "all-linear"}),
    "fused experts and a saved router": (
        "granitemoe",
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            "modules_to_save": ["router"],
        },
    ),
    "biases and added tokens": (
        "qwen2",
        {
            "target_modules": ["v_proj"],
            "bias": "all",
            "modules_to_save": ["embed_tokens", "lm_head"],
            "vocabulary": 544,
        },
    ),
    "a saved head unties": ("llama", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize("case", PEFT_CASES)
def test_a_peft_adapter_gives_the_logits_of_merge_and_unload(run, run_json, tiny_model, tmp_path, figure, case):
    family, settings = PEFT_CASES[case]
    source, adapter = tiny_model(family, "float32"), tmp_path / "my lora"
    merged = train(source, adapter, **settings).merge_and_unload()
    expected = logits_of(merged)
    assert mean_kl(expected, merged_logits(run, source, adapter, tmp_path / "out")) < FLOAT16_KL
    assert mean_kl(expected[:, :512], our_logits(run, source, IDS)) > 1e-2
    # As the teacher, the merged model is not rounded.
    merged.save_pretrained(tmp_path / "theirs")
    scores = run_json("eval", tmp_path / "theirs", "--teacher", source, "--adapter", adapter, *TEXT)
    assert figure("KL of a merged adapter to PEFT's", scores["models"][0]["kl"]["mean"]) < 1e-7


FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# merge_and_unload is no reference here: on a tied pair it writes both changes into the one matrix.
TRAINED_CASES = {
    "a tied head": ("llama", {}, {"target_modules": ["lm_head", "q_proj"]}),
    "a tied embedding": ("llama", {}, {"target_modules": ["embed_tokens"]}),
    "both of a tied pair": ("gemma3", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "a pair that stays tied": ("llama", {}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "added tokens in a per-layer embedding": (
        "gemma4_small",
        {},
        {
            "target_modules": ["q_proj"],
            "modules_to_save": ["embed_tokens", "embed_tokens_per_layer", "lm_head"],
            "vocabulary": 544,
        },
    ),
    "experts of Mixtral": ("mixtral", {}, FUSED),
    "experts stored fused": ("qwen3_5_moe", {"full": True, "fused": True}, FUSED),
    "experts of Gemma 4": ("gemma4_moe", {}, FUSED),
    "experts of gpt-oss": ("gpt_oss", {}, FUSED),
    "square experts of gpt-oss": ("gpt_oss", {"intermediate_size": 128}, FUSED | {"target_parameters": ["down_proj"]}),
    **{
        f"{' and '.join(names)} of experts without a gate": (
            "nemotron_h",
            {},
            {"target_modules": ["q_proj"], "target_parameters": [f"experts.{name}" for name in names]},
        )
        for names in (["up_proj"], ["down_proj"], ["up_proj", "down_proj"])
    },
    "latent attention": ("deepseek_v3", {}, {"target_modules": ["kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa"]}),
    "fused projections": ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "names that a tower shares": ("gemma3", {"full": True}, {"target_modules": ["q_proj", "v_proj"]}),
}


@pytest.mark.parametrize("case", TRAINED_CASES)
def test_a_peft_adapter_gives_the_model_that_was_trained(run, tiny_model, tmp_path, case):
    family, layout, settings = TRAINED_CASES[case]
    source, adapter = tiny_model(family, "float32", **layout), tmp_path / "adapter"
    expected = logits_of(train(source, adapter, **settings))
    assert mean_kl(expected[:, :512], our_logits(run, source, IDS)) > 1e-3
    for logits in merged_logits(run, source, adapter, tmp_path / "out"), mlx_logits(tmp_path / "out", IDS):
        # Rounding to float16 may send one token to another expert.
        assert row_kl(expected, logits).sort().values[-2] < 3 * FLOAT16_KL
    if "tied" in case:
        assert ("lm_head.weight" in mlx_tensors(tmp_path / "out")) == ("stays" not in case)


def factors_by_expert(adapter, experts=12):
    """The pairs of fused experts, as A [expert, rank, input] and B [output, rank, expert]."""
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
        yield tensors, name, a.reshape(experts, -1, a.shape[1]), b.reshape(b.shape[0], -1, experts)


@pytest.mark.parametrize("settings", [{"peft_version": "0.18.1"}, {"lora_B_layout": "grouped_by_expert"}], ids=str)
def test_other_layouts_of_the_experts_factors(run, tiny_model, tmp_path, settings):
    source, adapter = tiny_model("qwen3_moe", "float32"), tmp_path / "adapter"
    expected = logits_of(train(source, adapter, **FUSED))
    for tensors, name, a, b in factors_by_expert(adapter):
        # Before 0.19, PEFT took the parameter for [expert, input, output].
        a, b = (b.permute(2, 1, 0), a.permute(2, 1, 0)) if "peft_version" in settings else (a, b.transpose(1, 2))
        tensors[name], tensors[name.replace("lora_A", "lora_B")] = (
            a.flatten(0, 1).contiguous(),
            b.flatten(1).contiguous(),
        )
    save_file(tensors, adapter / "adapter_model.safetensors")
    change_settings(adapter, **settings)
    assert mean_kl(expected, merged_logits(run, source, adapter, tmp_path / "out")) < FLOAT16_KL


def test_gpt_oss_as_published_takes_an_adapter_on_its_experts(run, tiny_model, tmp_path):
    tiny_models.rewrite(tiny_model("gpt_oss"), tmp_path / "source", published.gpt_oss)
    tiny_models.rewrite(tmp_path / "source", tmp_path / "floats", published.as_floats)
    expected = logits_of(train(tmp_path / "floats", tmp_path / "adapter", **FUSED))
    ours = merged_logits(run, tmp_path / "source", tmp_path / "adapter", tmp_path / "out")
    assert mean_kl(expected, ours) < 0.02 * mean_kl(expected, our_logits(run, tmp_path / "source", IDS))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "ministral3"])
def test_a_towers_factors_are_merged_into_it(run, tiny_model, tmp_path, family):
    source, adapter = tiny_model(family, "float32", full=True), tmp_path / "adapter"
    merged = shutil.copytree(source, tmp_path / "merged")
    train(source, adapter, target_modules="all-linear").merge_and_unload().save_pretrained(merged)
    builds = {"ours": [source, "--adapter", adapter], "theirs": [merged], "base": [source]}
    for name, model in builds.items():
        run("quantize", *model, "-o", tmp_path / name, "--keep-vision", *UNQUANTIZED)
    ours, theirs, base = (mlx_tensors(tmp_path / name) for name in builds)
    assert any("vis" in name for name in differing(theirs, base))
    assert ours.keys() == theirs.keys()
    assert all(mx.allclose(ours[name], theirs[name], rtol=2e-3, atol=1e-6) for name in ours)


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """A bfloat16 source, an adapter for it, and the model that PEFT merges from the two."""
    source, folder = tiny_model("qwen3"), tmp_path_factory.mktemp("tuned")
    shutil.copytree(source, folder / "merged")
    trained = train(source, folder / "adapter", torch.bfloat16, target_modules="all-linear")
    trained.merge_and_unload().save_pretrained(folder / "merged")
    return source, folder / "adapter", folder / "merged"


def test_the_merged_model_is_the_teacher(run_json, tuned, tmp_path):
    source, adapter, merged = tuned
    small = ["--target-bpw", 6, "--calibration-tokens", 128, "--probe-tokens", 32, "--probes", 4]
    built = run_json("build", source, "--adapter", adapter, "-o", tmp_path / "out", *small, *TEXT)["builds"][0]
    for teacher in [merged], [source, "--adapter", adapter]:
        scores = run_json("eval", tmp_path / "out", "--teacher", *teacher, *TEXT)["models"][0]
        assert scores["kl"]["mean"] == pytest.approx(built["kl"]["mean"], rel=0.01)


def test_an_adapter_among_the_weights_brings_its_template(run, tuned, tmp_path):
    source, adapter, _ = tuned
    shutil.copytree(source, tmp_path / "both")
    for folder in tmp_path / "both", tmp_path / "adapter":
        shutil.copytree(adapter, folder, dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text("tuned")
    run("quantize", tmp_path / "both", "--adapter", tmp_path / "both", "-o", tmp_path / "beside")
    run("quantize", source, "--adapter", tmp_path / "adapter", "-o", tmp_path / "apart")
    assert not differing(mlx_tensors(tmp_path / "beside"), mlx_tensors(tmp_path / "apart"))
    assert (tmp_path / "apart" / "chat_template.jinja").read_text() == "tuned"


def test_an_adapters_tokenizer_template_and_end_token_win_everywhere(run, tuned, tmp_path):
    source, adapter = shutil.copytree(tuned[0], tmp_path / "source"), shutil.copytree(tuned[1], tmp_path / "adapter")
    stale = {"eos_token": "<|im_end|>", "chat_template": "stale", "tokenizer_class": "PreTrainedTokenizerFast"}
    for name in ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json"):
        (source / name).write_text(json.dumps(stale))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned[0])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<|done|>{% endfor %}"
    tokenizer.save_pretrained(adapter)
    run("quantize", source, "--adapter", adapter, "-o", tmp_path / "out")
    loaded = mlx_lm.load(str(tmp_path / "out"))[1]
    assert loaded.eos_token == "<|done|>"
    assert tokenizer.eos_token_id in loaded.eos_token_ids
    assert loaded.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi<|done|>"
    assert not [path.name for path in (tmp_path / "out").glob("*.j*") if "stale" in path.read_text()]


def test_tokens_that_only_an_adapters_config_declares_reach_tokenizer_json(run, tuned, tmp_path):
    adapter = shutil.copytree(tuned[1], tmp_path / "adapter")
    (adapter / "added_tokens.json").write_text('{"<|done|>": 508}')
    before = (tuned[0] / "tokenizer.json").read_bytes()
    run("quantize", tuned[0], "--adapter", adapter, "-o", tmp_path / "out")
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode("<|done|>").ids == [508]
    assert (tuned[0] / "tokenizer.json").read_bytes() == before


def test_both_licences_and_notices_are_kept(run, tuned, tmp_path):
    source, adapter = shutil.copytree(tuned[0], tmp_path / "source"), shutil.copytree(tuned[1], tmp_path / "adapter")
    for folder, licence in (source, "apache-2.0"), (adapter, "cc-by-nc-4.0"):
        for name in ("LICENSE", "NOTICE"):
            (folder / name).write_text(f"{name} of {folder.name}")
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    small = ["--target-bpw", 6, "--calibration-tokens", 128, "--probe-tokens", 32, "--probes", 2]
    run("build", source, "--adapter", adapter, "-o", tmp_path / "out", *small, *TEXT)
    kept = {path.read_text() for path in (tmp_path / "out").iterdir() if not path.suffix}
    assert kept == {f"{name} of {owner}" for name in ("LICENSE", "NOTICE") for owner in ("source", "adapter")}
    card = yaml.safe_load((tmp_path / "out/README.md").read_text().split("---")[1])
    assert sorted(card["license"]) == ["apache-2.0", "cc-by-nc-4.0"]


def test_an_adapter_may_be_a_pytorch_file(run, tuned, tmp_path):
    adapter = shutil.copytree(tuned[1], tmp_path / "adapter", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tuned[1] / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    run("quantize", tuned[0], "--adapter", adapter, "-o", tmp_path / "out")
    run("quantize", tuned[0], "--adapter", tuned[1], "-o", tmp_path / "usual")
    assert not differing(mlx_tensors(tmp_path / "out"), mlx_tensors(tmp_path / "usual"))


def test_an_fp8_source_takes_an_adapter(run, tiny_model, tuned, tmp_path):
    source, adapter = tiny_model("qwen3", "fp8"), tuned[1]
    run("dequantize", source, "-o", tmp_path / "plain")
    ours = merged_logits(run, source, adapter, tmp_path / "out")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(plain, adapter).merge_and_unload()(torch.tensor([IDS])).logits[0]
    assert mean_kl(expected.numpy(), ours) < 1e-3


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", ["self_attn.q_proj", "mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj", "model.embed_tokens"]),
        ("llama", ["self_attn.q_proj", "model.embed_tokens"]),
        ("gpt_oss", None),
        ("granitemoe", None),
        ("gemma4_moe", None),
    ],
)
def test_an_mlx_lm_adapter_gives_its_logits(run, tiny_model, tmp_path, family, keys):
    source, adapter = tiny_model(family, "float32"), tmp_path / "adapter"
    run("convert", "--hf-path", source, "--mlx-path", tmp_path / "base", "--dtype", "float32")
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    model, _ = mlx_lm.load(str(tmp_path / "base"))
    model.freeze()
    linear_to_lora_layers(model, 2, settings)
    mx.random.seed(0)
    trained = tree_map(lambda value: 0.05 * mx.random.normal(value.shape), model.trainable_parameters())
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), dict(tree_flatten(trained)))
    (adapter / "adapter_config.json").write_text(json.dumps({"num_layers": 2, "lora_parameters": settings}))
    assert family == "llama" or any(value.ndim == 3 for _, value in tree_flatten(trained))
    expected = np.array(mlx_lm.load(str(tmp_path / "base"), adapter_path=str(adapter))[0](mx.array([IDS]))[0])
    assert mean_kl(expected, merged_logits(run, source, adapter, tmp_path / "out")) < FLOAT16_KL

    # As mlx-lm's users do, Python also takes it over a quantized model.
    run("quantize", source, "-o", tmp_path / "small", "--bits", 8, "--dtype", "float16")
    for base in (tmp_path / "base", tmp_path / "small"):
        theirs = mlx_lm.load(str(base), adapter_path=str(adapter))[0]
        theirs.set_dtype(mx.float32)
        ours = bitsmith.load(base, adapter_path=adapter)[0]
        assert mean_kl(np.array(theirs(mx.array([IDS]))[0]), our_logits(run, ours.path, IDS)) < FLOAT16_KL
    merged = ours.path
    del ours
    assert not merged.exists()


@pytest.mark.parametrize(
    ("settings", "tensors", "named"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, {"model.layers.7.mlp.up_proj.weight": torch.ones(2, 2)}, "layers.7"),
        ({}, {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}, "[192, 64]"),
        ({}, {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 128) / 0}, "infinity"),
    ],
)
def test_other_adapters_are_refused_by_name(run, tuned, tmp_path, settings, tensors, named):
    adapter = shutil.copytree(tuned[1], tmp_path / "adapter")
    weights = adapter / "adapter_model.safetensors"
    change_settings(adapter, **settings)
    save_file(load_file(tuned[1] / weights.name) | tensors, weights)
    assert named in run("quantize", tuned[0], "--adapter", adapter, "-o", tmp_path / "out", status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
