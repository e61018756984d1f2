"""Large text files, from end to end: memory does not follow their size, and a pipe serves as a file."""

import json
import re

import pytest

SENTENCE = "The keeper trims the wick, and the lamp burns until morning. "
RECORD = json.dumps({"prompt": SENTENCE * 20, "response": SENTENCE * 20})
LAYOUTS = {
    "one line.txt": lambda count: SENTENCE * 40 * count,
    "lines.jsonl": lambda count: f"{RECORD}\n" * count,
    "array.json": lambda count: f"[{','.join([RECORD] * count)}]",
    "one record.json": lambda count: json.dumps({"text": SENTENCE * 40 * count}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_memory_does_not_follow_the_size_of_the_text(run, tiny_model, tmp_path, name):
    peaks = []
    for count in (1_000, 12_000):
        (tmp_path / name).write_text(LAYOUTS[name](count))
        flags = ("--calibration", tmp_path / name, "--calibration-tokens", 128)
        log = run("quantize", tiny_model("llama"), "-o", tmp_path / str(count), *flags).stderr
        peaks.append(float(re.search(r"peak memory ([\d.]+) ?MB", log)[1]))
    assert (tmp_path / name).stat().st_size > 29e6
    assert peaks[1] < peaks[0] + 15


def test_records_come_through_a_pipe(run_json, tiny_model, tmp_path):
    source, records = tiny_model("llama"), f"{json.dumps({'text': SENTENCE})}\n" * 9
    (tmp_path / "a.jsonl").write_text(records)
    command = ("eval", source, "--teacher", source, "--context", 16, "--text")
    piped = run_json(*command, "/dev/stdin", input=records)
    assert piped["token_sha256"] == run_json(*command, tmp_path / "a.jsonl")["token_sha256"]
