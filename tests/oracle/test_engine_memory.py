"""A server that is short of memory: no request fails because of another."""

import contextlib
import json
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client says so of plain completions
]

# A token's keys and values take 0.4 MB, and next to no arithmetic.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    run("synth", folder / "config.json", "-o", folder / "model", "--format", "mlx")
    return folder / "model"


@contextlib.contextmanager
def serving(program, model, limit_kb="unlimited"):
    """Yields the process id, and a function that gives a prompt's answer or the error."""
    command = [program, "serve", "--model", model, "--port", "0", "--threads", "1", "--prefill-step-size", "64"]
    with subprocess.Popen(
        ["sh", "-c", f'ulimit -v {limit_kb}; exec "$@"', "sh", *command], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            client = openai.OpenAI(
                base_url=re.search(r"http://\S+/v1", server.stderr.readline())[0], api_key="none", max_retries=0
            )

            def complete(prompt, max_tokens=2):
                try:
                    answer = client.completions.create(
                        model="m", prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}
                    )
                except openai.APIStatusError as error:
                    return error
                return answer.choices[0].text

            yield server.pid, complete
        finally:
            server.kill()


def test_requests_take_turns_under_a_limit(program, model):
    prompts = [[5 + index] * 200 for index in range(6)]
    with serving(program, model, 450_000) as (_, complete), ThreadPoolExecutor(7) as pool:
        too_long, *answers = pool.map(complete, [[5] * 4000, *prompts])
        assert (too_long.status_code, too_long.code) == (400, "context_length_exceeded")
        assert all(isinstance(answer, str) for answer in answers), answers
        assert complete(prompts[0]) == answers[0]


def test_memory_that_goes_missing_fails_only_the_request_that_needs_it(program, model):
    with serving(program, model) as (pid, complete), ThreadPoolExecutor(2) as pool:
        alone = complete([7, 8, 9], 40)
        in_use = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        resource.prlimit(pid, resource.RLIMIT_AS, (in_use + 80_000_000,) * 2)
        long, short = pool.map(complete, [[5] * 4000, [7, 8, 9]], [2, 40])
        assert "memory ran out" in long.message
        assert short == alone == complete([7, 8, 9], 40)
