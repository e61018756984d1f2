"""A folder with a very small model and some text, for tests of what commands do to files."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

CONFIG = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
CALIBRATED = ["--calibration", "text.txt", "--calibration-tokens", 128]


def fill_workspace(run, layers=2):
    """Writes tiny.json, text.txt and the model src into the working folder."""
    Path("tiny.json").write_text(json.dumps(CONFIG))
    shutil.copy(Path(__file__).with_name("prose.txt"), "text.txt")
    run("synth", "tiny.json", "-o", "src", "--layers", layers)


def tree(folder="."):
    """The bytes of every file below a folder, by relative path. Folders and links count too."""
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def start(program, *arguments, env=None):
    command = [str(word) for word in (program, *arguments, "--threads", 1)]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
    )


@contextlib.contextmanager
def paused_calibration(program, *flags, env=None):
    """A run into the new folder out, stopped after its first layer. src needs enough layers to be caught there."""
    saved = Path("out.partial-bitsmith/scratch.saved")
    with start(program, "quantize", "src", "-o", "out", *CALIBRATED, *flags, env=env) as process:
        while not saved.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            yield process
        finally:
            process.kill()


def go_on(process):
    """Lets a paused run end, and returns its exit status and its log."""
    process.send_signal(signal.SIGCONT)
    log = process.stderr.read()
    return process.wait(), log


def fault_environment(folder):
    """Compiles file_faults.c into a folder, and returns the variables that preload it."""
    compiler = shutil.which("cc")
    if sys.platform != "linux" or not compiler:
        pytest.skip("faults are injected through LD_PRELOAD, which needs Linux and a C compiler")
    library = folder / "file_faults.so"
    source = Path(__file__).with_name("file_faults.c")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": sanitizer}
