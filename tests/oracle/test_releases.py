"""Sources as they are published: integer releases, PyTorch's files, and other names for a family."""

import functools
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import packed_releases as packers
import pytest
import tiny_models
import torch
from references import differing, mean_kl, mlx_logits, mlx_tensors, our_logits, random_ids, transformers_logits
from safetensors.torch import load_file
from test_adapters import train

IDS = random_ids(20)
PROSE = Path(__file__).with_name("prose.txt")
PACKERS = {
    "GPTQ": packers.gptq,
    "GPTQ in activation order": functools.partial(packers.gptq, reordered=True, symmetric=False),
    "GPTQ v2, 3 bits": functools.partial(packers.gptq, bits=3, symmetric=False, version="gptq_v2"),
    "GPTQ, 2 bits": functools.partial(packers.gptq, bits=2),
    "GPTQ, 8 bits by row": functools.partial(packers.gptq, bits=8, group=-1),
    "AWQ": packers.awq,
    "compressed-tensors": packers.compressed_tensors,
    "compressed-tensors with zeros": functools.partial(packers.compressed_tensors, symmetric=False, group=64),
    "compressed-tensors, 8 bits by row": functools.partial(packers.compressed_tensors, bits=8, group=-1),
    "compressed-tensors with zeros not packed": functools.partial(
        packers.compressed_tensors, symmetric=False, packed_zeros=False
    ),
    "compressed-tensors, 3 bits": functools.partial(packers.compressed_tensors, bits=3),
}


@pytest.fixture
def release(tiny_model, tmp_path):
    """A packed source, and a folder of the weights that it stands for."""

    def write(packer, family="qwen3", dtype="bfloat16", **overrides):
        values, plain = {}, tiny_model(family, dtype, **overrides)
        tiny_models.rewrite(plain, tmp_path / "packed", packer(values))
        tiny_models.rewrite(plain, tmp_path / "floats", lambda tensors, _: tensors.update(values))
        return tmp_path / "packed", tmp_path / "floats"

    return write


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("name", PACKERS)
def test_a_packed_release_gives_the_logits_of_its_weights(run, release, figure, name, family):
    packed, floats = release(PACKERS[name], family)
    assert (
        figure("KL of a packed release", mean_kl(transformers_logits(floats, IDS), our_logits(run, packed, IDS))) < 1e-9
    )


def test_transformers_reads_compressed_tensors_as_we_do(run, release):
    packed, _ = release(functools.partial(packers.compressed_tensors, scale_type=torch.float32), dtype="float32")
    assert mean_kl(transformers_logits(packed, IDS), our_logits(run, packed, IDS)) < 1e-9


def test_mlx_lm_reads_awq_as_we_do(run, release):
    """It rounds each group's offset to float16."""
    packed, _ = release(packers.awq, dtype="float16")
    assert mean_kl(mlx_logits(packed, IDS), our_logits(run, packed, IDS)) < 1e-5


@pytest.mark.parametrize(
    ("packer", "settings", "named"),
    [
        (packers.awq, {"version": "gemv"}, "gemv"),
        (packers.gptq, {"checkpoint_format": "marlin"}, "marlin"),
        (packers.compressed_tensors, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_other_packings_are_refused_by_name(run, release, tmp_path, packer, settings, named):
    tiny_models.rewrite(
        release(packer)[0], tmp_path / "other", lambda _, config: config["quantization_config"].update(settings)
    )
    assert named in run("quantize", tmp_path / "other", "-o", tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("name", ["GPTQ", "AWQ", "compressed-tensors"])
def test_a_packed_tower_is_carried_dequantized_and_tuned(run, release, tmp_path, name):
    packer = functools.partial(PACKERS[name], group=32)
    packed, floats = release(packer, "gemma3", full=True)
    assert any(
        "vision" in key and "q_proj" in key and not key.endswith((".weight", ".bias")) for key in mlx_tensors(packed)
    )
    run("dequantize", packed, "-o", tmp_path / "plain")
    assert mean_kl(transformers_logits(floats, IDS), transformers_logits(tmp_path / "plain", IDS)) < 1e-3
    train(floats, tmp_path / "adapter", target_modules=["q_proj"])
    for flags in [], ["--adapter", tmp_path / "adapter"]:
        towers = []
        for source in packed, floats:
            run(
                "quantize",
                source,
                "-o",
                tmp_path / "out",
                "--overwrite",
                "--keep-vision",
                "--dtype",
                "bfloat16",
                *flags,
            )
            towers.append(
                {
                    key: np.array(t.astype(mx.float32))
                    for key, t in mlx_tensors(tmp_path / "out").items()
                    if "vision" in key
                }
            )
        assert towers[0].keys() == towers[1].keys()
        assert all(np.allclose(towers[0][key], towers[1][key], rtol=0.01) for key in towers[0])


def decoded_projections(folder):
    tensors, entries = mlx_tensors(folder), json.loads((folder / "config.json").read_text())["quantization"]
    for path in packers.projections(tensors):
        entry = entries.get(path[:-1], entries)
        parts = [tensors[path + part].astype(mx.float32) for part in ("scales", "biases")]
        yield path, np.array(mx.dequantize(tensors[path + "weight"], *parts, entry["group_size"], entry["bits"]))


CALIBRATED = ["--method", "calibrated", "--calibration", PROSE, "--calibration-tokens", 256]


@pytest.mark.parametrize("method", [["--method", "search"], CALIBRATED], ids=["search", "calibrated"])
@pytest.mark.parametrize("stored", ["packed", "as floats", "rounded to bfloat16"])
def test_weights_on_a_grid_stay_on_it(run, release, tmp_path, method, stored):
    packed, floats = release(packers.compressed_tensors)
    exact = load_file(floats / "model.safetensors")
    source = packed if stored == "packed" else floats
    if stored == "rounded to bfloat16":
        source = tmp_path / "qat"
        tiny_models.rewrite(
            floats, source, lambda tensors, _: tensors.update({k: v.bfloat16() for k, v in exact.items()})
        )
    run("quantize", source, "-o", tmp_path / "out", "--bits", 4, "--group-size", 32, "--dtype", "bfloat16", *method)
    decoded = dict(decoded_projections(tmp_path / "out"))
    assert len(decoded) == 14
    for path, weights in decoded.items():
        expected = exact[path + "weight"].numpy()
        # Another scale may fit rounded weights as well as the true one. Leaving the grid costs 0.03 or more.
        assert np.linalg.norm(weights - expected) <= (2e-3 if source.name == "qat" else 0) * np.linalg.norm(expected)


def test_a_plan_spends_no_bits_on_weights_that_fit_in_fewer(run, release, tmp_path):
    packed, floats = release(packers.compressed_tensors)
    little = ["--probe-tokens", 64, "--probes", 8]
    run("quantize", packed, "-o", tmp_path / "out", "--target-bpw", 6, *little)
    exact = load_file(floats / "model.safetensors")
    assert all(
        np.array_equal(weights, exact[path + "weight"]) for path, weights in decoded_projections(tmp_path / "out")
    )
    entries = json.loads((tmp_path / "out/config.json").read_text())["quantization"]
    assert entries["bits"] == 4
    assert entries["lm_head"]["bits"] == 8


def test_a_recipe_that_leaves_the_grid_says_what_would_keep_it(run, release, tmp_path):
    packed, _ = release(packers.compressed_tensors)
    assert "--bits 4 --group-size 32" in run("quantize", packed, "-o", tmp_path / "out").stderr


def as_pytorch(source, folder, shards=1, change=lambda tensors: tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = change(load_file(source / "model.safetensors"))
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder
    files = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def as_views(tensors):
    """Transposed, in the middle of a larger storage, as parameters, and with a tied pair under both names."""
    for name, tensor in tensors.items():
        if "q_proj" in name:
            tensors[name] = tensor.T.contiguous().T
        elif "mlp" in name:
            tensors[name] = torch.nn.Parameter(
                torch.cat([tensor * 0, tensor, tensor * 0])[len(tensor) : 2 * len(tensor)]
            )
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [("bfloat16", {}), ("float16", {"shards": 3}), ("float32", {"change": as_views})],
    ids=["one file", "shards", "views"],
)
def test_pytorch_files_give_the_same_model(run, tiny_model, tmp_path, dtype, layout):
    source = as_pytorch(tiny_model("llama", dtype), tmp_path / "source", **layout)
    torch.save({"not": "weights"}, source / "training_args.bin")
    torch.save(load_file(tiny_model("llama") / "model.safetensors"), source / "pytorch_model_fsdp.bin")
    assert mean_kl(transformers_logits(source, IDS), our_logits(run, source, IDS)) < 1e-9
    run("quantize", source, "-o", tmp_path / "out")
    run("quantize", tiny_model("llama", dtype), "-o", tmp_path / "usual")
    assert not differing(mlx_tensors(tmp_path / "out"), mlx_tensors(tmp_path / "usual"))
    assert not list((tmp_path / "out").glob("*.bin*"))


def test_a_pytorch_file_may_have_the_fields_of_one_past_4_gb(run, tiny_model, tmp_path, monkeypatch):
    path = as_pytorch(tiny_model("llama"), tmp_path / "source") / "pytorch_model.bin"
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    with zipfile.ZipFile(path.rename(tmp_path / "small")) as small, zipfile.ZipFile(path, "w") as large:
        for name in small.namelist():
            large.writestr(name, small.read(name))
    assert (our_logits(run, path.parent, IDS) == our_logits(run, tiny_model("llama"), IDS)).all()


def test_a_pickle_that_calls_a_function_is_refused_and_nothing_runs(run, tiny_model, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = as_pytorch(tiny_model("llama"), tmp_path / "source", change=lambda tensors: tensors | {"extra": Call()})
    assert "mkdir" in run("quantize", source, "-o", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fault", ["cut", "before PyTorch 1.6"])
def test_an_unreadable_pytorch_file_is_named(run, tiny_model, tmp_path, fault):
    path = as_pytorch(tiny_model("llama"), tmp_path / "source") / "pytorch_model.bin"
    if fault == "cut":
        os.truncate(path, path.stat().st_size // 2)
    else:
        torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    assert "pytorch_model.bin" in run("quantize", path.parent, "-o", tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("name", ["GPTQ", "AWQ", "compressed-tensors", "PyTorch"])
def test_memory_does_not_grow_with_the_layers(run, tiny_model, tmp_path, figure, name):
    def repeat(tensors, config):
        for key in [key for key in tensors if ".layers.0." in key]:
            tensors |= {key.replace(".0.", f".{i}."): tensors[key].clone() for i in range(1, layers)}
        config["num_hidden_layers"] = layers

    one = tiny_model("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    if name in PACKERS:
        tiny_models.rewrite(one, one := tmp_path / "packed", PACKERS[name]({}))
    peaks = []
    for layers in (4, 72 if name in PACKERS else 20):
        tiny_models.rewrite(one, source := tmp_path / str(layers), repeat)
        source = source if name in PACKERS else as_pytorch(source, tmp_path / f"pytorch {layers}")
        log = run("quantize", source, "-o", tmp_path / f"out {layers}", "--method", "rtn").stderr
        peak = float(re.search(r"peak memory ([\d.]+) ?MB", log)[1])
        peaks.append(figure(f"Peak MB of quantize, {name}, {layers} layers", peak))
    assert sum(path.stat().st_size for path in source.iterdir()) > 140e6
    assert peaks[1] < peaks[0] + 45  # the kernel maps pages of 2 MB, so runs differ by up to 30 MB


@pytest.mark.parametrize(
    ("family", "alias"),
    [
        ("deepseek_v3", "kimi_k2"),
        ("deepseek_v3", "joyai_llm_flash"),
        ("llama", "iquestcoder"),
        ("mistral", "ministral"),
    ],
)
def test_another_name_for_a_family_is_read_as_it(run, tiny_model, tmp_path, family, alias):
    tiny_models.rewrite(tiny_model(family), tmp_path / "source", lambda _, config: config.update(model_type=alias))
    run("convert", "--hf-path", tmp_path / "source", "--mlx-path", tmp_path / "out", "--dtype", "float32")
    assert mean_kl(transformers_logits(tiny_model(family), IDS), mlx_logits(tmp_path / "out", IDS)) < 1e-9


@pytest.mark.parametrize("name", ["tiktoken.model", "tekken.json"])
def test_a_vocabulary_that_is_not_read_is_carried_and_what_is_missing_said_first(run, tiny_model, tmp_path, name):
    source = shutil.copytree(tiny_model("mistral"), tmp_path / "source")
    (source / "tokenizer.json").rename(source / name)
    assert re.search(f"tokenizer.json.*{name}|{name}.*tokenizer.json", run("quantize", source, "--dry-run").stderr)
    run("quantize", source, "-o", tmp_path / "out")
    assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
    assert name in run("build", source, "-o", tmp_path / "built", "--target-bpw", 5, status=1).stderr
