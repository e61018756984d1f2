"""Fixtures for tests that run the built program and compare it with libraries that we did not write."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

# MLX would otherwise call a C++ compiler at run time for each fused operation.
os.environ.setdefault("MLX_DISABLE_COMPILE", "1")
# Most tests ask for equal bits, which only the CPU promises. Those of devices and ranks use the fixture `plugin`.
os.environ["BITSMITH_PLUGIN"] = "none"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

ROOT = Path(__file__).resolve().parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps saved measurements out of the user's cache, and earlier runs out of the tests."""
    os.environ["BITSMITH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def program() -> Path:
    """build/bitsmith, or the program that BITSMITH_PROGRAM names."""
    path = Path(os.environ.get("BITSMITH_PROGRAM", ROOT / "build" / "bitsmith")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is not built; run scripts/setup", pytrace=False)
    return path


@pytest.fixture
def plugin(program, monkeypatch) -> Path:
    """Lets the program find the MLX plug-in beside it."""
    path = program.with_name("libbitsmith_mlx.so")
    if not path.is_file():
        pytest.skip(f"{path} is not built; scripts/test builds it")
    monkeypatch.delenv("BITSMITH_PLUGIN")
    return path


@pytest.fixture(scope="session")
def run(program):
    """run("report", folder) checks the exit status and returns the finished process, with text output."""

    def run_program(*arguments, status=0, input=None, env=None, timeout=600):
        command = [str(program), *map(str, arguments)]
        result = subprocess.run(
            command,
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            env=os.environ | (env or {}),
            timeout=timeout,
            check=False,
        )
        allowed = status if isinstance(status, tuple) else (status,)
        assert result.returncode in allowed, f"{' '.join(command)} exited with {result.returncode}:\n{result.stderr}"
        return result

    return run_program


@pytest.fixture(scope="session")
def run_json(run):
    """Like run, with --json added; returns the parsed value."""
    return lambda *arguments, **options: json.loads(run(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="session")
def real_model() -> Path:
    """The folder of a small real model. Skips only if it is not cached and the hub cannot be reached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{REAL_MODEL} is not cached and the hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family) is the folder of a random model with a tokenizer and a chat template. Do not change it.

    family: a key of tiny_models.FAMILIES.
    dtype: bfloat16, float16, float32 or fp8.
    full: with the vision tower and nested config of a Qwen3.5, Gemma or Mistral release, not text-only.
    fused: one tensor for all experts, not one for each.
    Other keywords replace config values.
    """
    import tiny_models

    @functools.cache
    def make(family, dtype, full, fused, overrides):
        folder = tmp_path_factory.mktemp("tiny") / f"{family} {dtype}"
        if fused:
            tiny_models.rewrite(make(family, dtype, full, False, overrides), folder, tiny_models.fuse_experts)
        elif dtype == "fp8":
            tiny_models.rewrite(make(family, "bfloat16", full, False, overrides), folder, tiny_models.encode_fp8)
        else:
            tiny_models.write_model(folder, family, dtype, full, json.loads(overrides))
        return folder

    def folder_of(family, dtype="bfloat16", full=False, fused=False, **overrides):
        return make(family, dtype, full, fused, json.dumps(overrides, sort_keys=True))

    return folder_of


@pytest.fixture
def own_workspace(run, tmp_path, monkeypatch):
    """A working folder as fill_workspace leaves it, with an empty cache."""
    from workspaces import fill_workspace

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BITSMITH_CACHE", str(tmp_path / "cache"))
    fill_workspace(run)


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    """The variables that preload file_faults.c."""
    from workspaces import fault_environment

    return fault_environment(tmp_path_factory.mktemp("faults"))


FIGURES: dict[str, list[float]] = {}


@pytest.fixture(scope="session")
def figure():
    """figure(name, value) returns the value, and lists the largest under each name after the run."""

    def record(name, value):
        FIGURES.setdefault(name, []).append(value)
        return value

    return record


def pytest_terminal_summary(terminalreporter):
    for name, values in FIGURES.items():
        worst = f" (largest of {len(values)})" if len(values) > 1 else ""
        terminalreporter.write_line(f"{name}: {max(values):.4g}{worst}")
