"""`eval` against transformers, mlx-lm and lm-eval on the same tokens, and `plan` from end to end."""

import json
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import lm_eval
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml
from references import mlx_logits, row_kl, transformers_logits
from scipy import stats
from tokenizers import Tokenizer

PROSE = Path(__file__).parent / "prose.txt"
CONTEXT, WINDOWS = 32, 4
TEXT = ("--text", PROSE, "--context", CONTEXT, "--max-tokens", CONTEXT * WINDOWS + 5)
TASK_FILES = {
    "arc_easy": "arc/arc_easy.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "piqa": "piqa/piqa.yaml",
    "winogrande": "winogrande/default.yaml",
    "mmlu_college_physics": "mmlu/default/mmlu_college_physics.yaml",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITSMITH_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_figures_match_transformers_and_mlx_lm(run, run_json, tiny_model, tmp_path, figure, family):
    source = tiny_model(family)
    models = [tmp_path / "3", tmp_path / "4"]
    for model in models:
        run("quantize", source, "-o", model, "--bits", model.name)
    result = run_json("eval", *models, "--teacher", source, *TEXT)

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids = tokenizer.encode(PROSE.read_text(encoding="utf-8"), add_special_tokens=False).ids
    windows = np.array(ids[: CONTEXT * WINDOWS]).reshape(WINDOWS, CONTEXT)
    targets = torch.tensor(windows[:, CONTEXT // 2 + 1 :]).flatten()

    def scored(logits_of, folder):
        return np.concatenate([logits_of(folder, window.tolist())[CONTEXT // 2 : -1] for window in windows])

    def perplexity(logits):
        return torch.nn.functional.cross_entropy(torch.tensor(logits).double(), targets).exp().item()

    teacher = scored(transformers_logits, source)
    assert result["scored_tokens"] == len(targets)
    assert result["teacher"]["perplexity"] == pytest.approx(perplexity(teacher), rel=1e-3)
    window_kl = []
    for model, ours in zip(models, result["models"], strict=True):
        student = scored(mlx_logits, model)
        kl = row_kl(teacher, student).numpy()
        window_kl.append(kl.reshape(WINDOWS, -1).mean(1))
        assert figure("eval's KL, relative error", abs(ours["kl"]["mean"] / kl.mean() - 1)) < 0.01
        assert ours["kl"]["stderr"] == pytest.approx(stats.sem(window_kl[-1]), rel=0.01)
        assert [ours["kl"]["median"], ours["kl"]["p99"]] == pytest.approx(np.percentile(kl, [50, 99]), rel=0.01)
        assert ours["perplexity"] == pytest.approx(perplexity(student), rel=1e-3)
        assert ours["top1_agreement"] == pytest.approx((teacher.argmax(1) == student.argmax(1)).mean())
    assert result["comparisons"][0]["p_value"] == pytest.approx(stats.ttest_rel(*window_kl).pvalue, rel=0.01)


def hub_items(phrase, number):
    """One item of each task, as the hub stores it, by the name of lm-eval's task."""
    four = [phrase() for _ in range(4)]
    return {
        "arc_easy": {
            "question": phrase(),
            "choices": {"text": four, "label": list("ABCD")},
            "answerKey": "ABCD"[number % 4],
        },
        "hellaswag": {
            "activity_label": phrase(),
            "ctx_a": f"[header] {phrase()} [title] {phrase()}",
            "ctx_b": phrase().upper(),
            "endings": [f"{phrase()} [step] {ending}" for ending in four],
            "label": str(number % 4),
        },
        "piqa": {"goal": phrase(), "sol1": four[0], "sol2": four[1], "label": number % 2},
        "winogrande": {
            "sentence": f"{phrase()} _ {phrase()}",
            "option1": four[0],
            "option2": four[1],
            "answer": str(1 + number % 2),
        },
        "mmlu_college_physics": {
            "question": phrase(),
            "subject": "college_physics",
            "choices": four,
            "answer": number % 4,
        },
    }


def test_task_accuracy_matches_lm_eval(run_json, tiny_model, tmp_path):
    import datasets

    words, chance = PROSE.read_text(encoding="utf-8").split(), random.Random(0)
    rows = [hub_items(lambda: " ".join(chance.choices(words, k=chance.randint(1, 3))), i) for i in range(30)]
    source, tasks = tiny_model("llama"), []
    for name, path in TASK_FILES.items():
        items = [row[name] for row in rows]
        (tmp_path / name).write_text("\n".join(map(json.dumps, items)))
        splits = dict.fromkeys(("train", "validation", "test", "dev"), datasets.Dataset.from_list(items))
        config = load_yaml(Path(lm_eval.tasks.__file__).parent / path)
        tasks.append(config | {"custom_dataset": lambda splits=splits, **_: splits})
    ours = run_json("eval", source, "--teacher", source, "--tasks", *(tmp_path / name for name in TASK_FILES))["tasks"]

    theirs = lm_eval.simple_evaluate(
        HFLM(str(source), device="cpu", dtype="float32", batch_size=32),
        tasks=tasks,
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )["results"]
    for name, task in zip(TASK_FILES, ours, strict=True):
        expected, found = theirs[name], task["models"][0]
        assert found["accuracy"] == pytest.approx(expected["acc,none"]), name
        assert found["stderr"] == pytest.approx(expected["acc_stderr,none"]), name
        if name in ("arc_easy", "hellaswag", "piqa"):
            assert found["normalized"]["accuracy"] == pytest.approx(expected["acc_norm,none"]), name
        assert found["flips"]["changed"] == 0


def test_own_text_is_cached_and_reaches_the_chart_and_the_card(run, run_json, tiny_model, tmp_path):
    source, model, chart = tiny_model("qwen3"), tmp_path / "a <b> & c", tmp_path / "chart.svg"
    run("quantize", source, "-o", model)
    command = ("eval", model, "--teacher", source, "--context", 64, "--max-tokens", 256)
    first, second = run_json(*command), run_json(*command, "--chart", chart, "--update-card")
    assert (first["teacher"]["cached"], second["teacher"]["cached"]) == (False, True)
    assert first["models"] == second["models"]
    assert str(model) in "".join(ElementTree.parse(chart).getroot().itertext())
    card = ModelCard.load(model / "README.md")
    assert card.data.library_name == "mlx"
    assert f"{first['models'][0]['kl']['mean']:.5f}" in card.text
    assert "exists" in run(*command, "--chart", chart, status=1).stderr


def test_a_plan_becomes_a_model_of_its_size(run, run_json, tiny_model, tmp_path):
    source, recipe, chart = tiny_model("qwen3_5_moe"), tmp_path / "recipe.json", tmp_path / "chart.svg"
    text = shutil.copy(PROSE, tmp_path / "calibration.txt")
    command = ("plan", source, "--calibration", text, "--probe-tokens", 128)
    plan = run_json(*command, "--target-bpw", 5, "-o", recipe, "--chart", chart)
    report = run_json("quantize", source, "--recipe", recipe, "-o", tmp_path / "model")
    assert report["bytes"] == plan["bytes"]
    assert 0.98 * 5 <= report["bits_per_weight"] <= 5
    assert np.isfinite(mlx_logits(tmp_path / "model", [5, 6, 7])).all()
    assert "routed_experts down_proj" in ElementTree.parse(chart).getroot().itertext()
    assert run_json(*command, "--target-bpw", 4)["measurements_cached"]
    assert "choose from" in run(*command, "--target-size", "1kB", status=1).stderr
