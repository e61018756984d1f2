"""What every command promises: help, exit statuses, clean output, and results that do not depend on threads."""

import re
import shlex
import subprocess

import pytest

COMMANDS = "bench chat convert dequantize eval generate logits plan quantize report serve synth tokenize"


def assert_one_line_error(result, *parts):
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert all(str(part) in result.stderr for part in parts), result.stderr


@pytest.mark.parametrize("command", COMMANDS.split())
def test_help_has_an_example_with_real_flags(run, command):
    assert re.search(rf"^\s+{command}\s", run("--help").stdout, re.MULTILINE)
    flags, example = run(command, "--help").stdout.split("Example:")
    assert example.strip().startswith(f"bitsmith {command} ")
    for word in [*shlex.split(example), "--threads"]:
        assert not word.startswith("-") or re.search(rf"[\s,]{word}\b", flags), word


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", "--help"),
        ("squash", "squash"),
        ("quantize SOURCE", "--output"),
        ("quantize SOURCE -o OUT --bits 7", "--bits"),
        ("quantize SOURCE -o OUT --bits 4 --group-size 48", "--group-size"),
        ("quantize SOURCE -o OUT --method best", "--method"),
        ("quantize SOURCE -o OUT --threads 0", "--threads"),
        ("quantize SOURCE -o OUT --threads -2", "--threads"),
        ("quantize SOURCE -o OUT --fast", "--fast"),
        ("generate --model SOURCE --max-tokens many", "--max-tokens"),
    ],
)
def test_wrong_usage_exits_with_2(run, tiny_model, tmp_path, arguments, named):
    paths = {"SOURCE": tiny_model("llama"), "OUT": tmp_path / "out"}
    assert_one_line_error(run(*(paths.get(word, word) for word in arguments.split()), status=2), named)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exists", [False, True], ids=["mistyped", "empty"])
def test_a_folder_without_a_model_exits_with_1(run, tmp_path, exists):
    folder = tmp_path / "my model"
    if exists:
        folder.mkdir()
    for arguments in (["quantize", "-o", tmp_path / "out"], ["report"], ["generate", "--model"], ["bench", "--model"]):
        assert_one_line_error(run(*arguments, folder, status=1), folder)
    assert not (tmp_path / "out").exists()


def test_json_reports_share_one_shape(run_json, tiny_model, tmp_path):
    source = tiny_model("qwen3_5_moe")
    planned = run_json("quantize", source, "-o", tmp_path / "out", "--dry-run")
    written = run_json("quantize", source, "-o", tmp_path / "out")
    read = run_json("report", tmp_path / "out")
    classes = {"routed_experts", "shared_expert", "deltanet", "attention", "embeddings", "head", "unquantized"}
    for report in (planned, written, read):
        assert report["classes"].keys() == classes
        assert all(report[key] == written[key] for key in ("bytes", "tensors", "bits_per_weight"))
        experts = report["classes"]["routed_experts"]
        assert (experts["bits"], experts["group_size"], experts["parameters"]) == (4, 64, 4 * 12 * 3 * 64 * 128)
        assert ("relative_rms" in experts) == (report is written)


def test_bench_prints_json(run_json, tiny_model):
    result = run_json("bench", "--model", tiny_model("qwen3_5_moe"), "--prompt-tokens", 16, "--decode-tokens", 4)
    rates = ("prefill_tokens_per_second", "decode_tokens_per_second", "decode_bytes_per_token", "peak_memory_bytes")
    assert all(result[key] > 0 for key in rates)
    assert result["kernels"] in ("portable", "avx2", "avx512", "avx512-vnni", "avx512-bf16", "avx512-amx", "neon")


def test_threads_change_no_output(run, tiny_model, tmp_path):
    (tmp_path / "ids.json").write_text(str(list(range(3, 90))))
    results = []
    for threads in (1, 3):
        out = tmp_path / "out"
        run("quantize", tiny_model("qwen3_5_moe", "fp8"), "-o", out, "--overwrite", "--threads", threads)
        files = {path.name: path.read_bytes() for path in out.iterdir()}
        model = ["--model", out, "--threads", threads]
        for kind in ("float", "int8"):
            run("logits", *model, "--ids", tmp_path / "ids.json", "-o", tmp_path / kind, "--activations", kind)
            files[kind] = (tmp_path / kind).read_bytes()
            (tmp_path / kind).unlink()
        files["text"] = run("generate", *model, "--prompt", "Hello", "--temp", 1, "--seed", 5, "-m", 20).stdout
        results.append(files)
    assert [name for name in results[0] if results[0][name] != results[1][name]] == []


def test_installed_program_runs(run, program, tmp_path):
    subprocess.run(["cmake", "--install", program.parent, "--prefix", tmp_path], check=True, capture_output=True)
    version = subprocess.check_output([tmp_path / "bin" / "bitsmith", "--version"], text=True)
    assert re.fullmatch(r"bitsmith \d+\.\d+\.\d+\n", version)
    assert version == run("--version").stdout
