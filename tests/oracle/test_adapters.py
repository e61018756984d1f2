"""--adapter against PEFT's merge_and_unload and mlx-lm's own adapter layers."""

import json
import shutil
import warnings
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import torch
import transformers
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers
from references import differing, mean_kl, mlx_tensors, our_logits, random_ids
from safetensors.torch import load_file, save_file

IDS = random_ids(24)
TEXT = ["--text", Path(__file__).with_name("prose.txt"), "--max-tokens", 128, "--context", 32]
# float16 keeps three bits more than bfloat16, and so shows smaller mistakes.
UNQUANTIZED = ["--bits", 16, "--dtype", "float16"]
FLOAT16_KL = 3e-5


def train(source, folder, dtype=torch.float32, vocabulary=None, **settings):
    """Saves an adapter whose every trained tensor is random. Returns the model that PEFT merges from those files."""

    def load():
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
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
        return peft.PeftModel.from_pretrained(load(), folder).merge_and_unload()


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
    "a tied embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "a saved head unties": ("llama", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize("case", PEFT_CASES)
def test_a_peft_adapter_gives_the_logits_of_merge_and_unload(run, run_json, tiny_model, tmp_path, figure, case):
    family, settings = PEFT_CASES[case]
    source, adapter = tiny_model(family, "float32"), tmp_path / "my lora"
    merged = train(source, adapter, **settings)
    with torch.no_grad():
        expected = merged(torch.tensor([IDS])).logits[0].numpy()
    assert mean_kl(expected, merged_logits(run, source, adapter, tmp_path / "out")) < FLOAT16_KL
    assert mean_kl(expected[:, :512], our_logits(run, source, IDS)) > 1e-2
    # As the teacher, the merged model is not rounded.
    merged.save_pretrained(tmp_path / "theirs")
    scores = run_json("eval", tmp_path / "theirs", "--teacher", source, "--adapter", adapter, *TEXT)
    assert figure("KL of a merged adapter to PEFT's", scores["models"][0]["kl"]["mean"]) < 1e-7


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """A bfloat16 source, an adapter for it, and the model that PEFT merges from the two."""
    source, folder = tiny_model("qwen3"), tmp_path_factory.mktemp("tuned")
    shutil.copytree(source, folder / "merged")
    train(source, folder / "adapter", torch.bfloat16, target_modules="all-linear").save_pretrained(folder / "merged")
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


def test_an_fp8_source_takes_an_adapter(run, tiny_model, tuned, tmp_path):
    source, adapter = tiny_model("qwen3", "fp8"), tuned[1]
    run("dequantize", source, "-o", tmp_path / "plain")
    ours = merged_logits(run, source, adapter, tmp_path / "out")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(plain, adapter).merge_and_unload()(torch.tensor([IDS])).logits[0]
    assert mean_kl(expected.numpy(), ours) < 1e-3


def test_an_mlx_lm_adapter_gives_its_logits(run, tiny_model, tmp_path):
    source, adapter = tiny_model("qwen3_moe", "float32"), tmp_path / "adapter"
    run("convert", "--hf-path", source, "--mlx-path", tmp_path / "base", "--dtype", "float32")
    keys = ["self_attn.q_proj", "mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj", "model.embed_tokens"]
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    model, _ = mlx_lm.load(str(tmp_path / "base"))
    model.freeze()
    linear_to_lora_layers(model, 2, settings)
    mx.random.seed(0)
    trained = tree_map(lambda value: 0.05 * mx.random.normal(value.shape), model.trainable_parameters())
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), dict(tree_flatten(trained)))
    (adapter / "adapter_config.json").write_text(json.dumps({"num_layers": 2, "lora_parameters": settings}))
    assert len(tree_flatten(trained)) == 14
    expected = np.array(mlx_lm.load(str(tmp_path / "base"), adapter_path=str(adapter))[0](mx.array([IDS]))[0])
    assert mean_kl(expected, merged_logits(run, source, adapter, tmp_path / "out")) < FLOAT16_KL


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
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(load_file(tuned[1] / weights.name) | tensors, weights)
    assert named in run("quantize", tuned[0], "--adapter", adapter, "-o", tmp_path / "out", status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
