"""Data sets as the hub publishes them give the tokens of the same records in plain JSONL."""

import json
import shutil
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from served_models import real_template

TEXTS = [{"text": f"The keeper trims wick {i}, and the lamp é burns until morning. " * 3} for i in range(12)]
TASKS = [{"question": f"Is {i} odd?", "choices": ["no", "yes"], "answer": i % 2, "subject": "sums"} for i in range(6)]


def tool_chat(name, **arguments):
    properties = {key: {"type": "string"} for key in arguments}
    tool = {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": [*turns, {"role": "tool", "content": "Done."}], "tools": [tool]}


CHATS = [tool_chat("weather", city="Oslo"), tool_chat("add", a="1", b="2")]
OFFERS = [tool_chat("f", **{key: ""}) | {"messages": CHATS[0]["messages"][:1]} for key in ("input", "content")]


@pytest.fixture
def model(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real_template("qwen2_5"))
    return folder


@pytest.fixture
def tokens_of(run_json, model, tmp_path):
    """The hash of the tokens of a file, or of records as JSONL."""

    def score(data):
        if isinstance(data, list):
            (tmp_path / "plain.jsonl").write_text("".join(json.dumps(record) + "\n" for record in data))
            data = tmp_path / "plain.jsonl"
        flags = ["--teacher", model, "--text", data, "--context", 16]
        return run_json("eval", model, *flags, env={"BITSMITH_PYTHON": sys.executable})["token_sha256"]

    return score


def write_parquet(records, path):
    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=5, compression="zstd")


def write_arrow(records, path):
    datasets.Dataset.from_list(records).save_to_disk(path.with_name("saved"))
    next(path.with_name("saved").glob("*.arrow")).rename(path)


def export_jsonl(records, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in pa.Table.from_pylist(records).to_pylist()))


@pytest.mark.parametrize("records", [TEXTS, CHATS, OFFERS], ids=["texts", "chats with calls", "tools alone"])
@pytest.mark.parametrize("write", [write_parquet, write_arrow, export_jsonl])
def test_a_table_gives_its_records_without_the_nulls(tokens_of, tmp_path, write, records):
    write(records, tmp_path / "train-00000")
    assert tokens_of(tmp_path / "train-00000") == tokens_of(records)


@pytest.mark.parametrize("repeats", [1, 4000], ids=["small", "larger than a record may be"])
def test_every_list_of_an_object_is_read(run_json, tokens_of, tmp_path, repeats):
    lists = {
        "language": [record["text"] for record in TEXTS[:2]],
        "source": TEXTS[2:3],
        "more": {"history": TEXTS[3:] * repeats},
    }
    (tmp_path / "set.json").write_text(json.dumps({"version": 2, "tags": ["en", "lamps"]} | lists))
    assert tokens_of(tmp_path / "set.json") == tokens_of(TEXTS[:3] + TEXTS[3:] * repeats)


def test_columns_side_by_side_are_records(tokens_of, tmp_path):
    records = [{"prompt": record["text"], "response": "Yes."} for record in TEXTS]
    (tmp_path / "set.json").write_text(json.dumps(datasets.Dataset.from_list(records).to_dict()))
    assert tokens_of(tmp_path / "set.json") == tokens_of(records)


def test_tasks_may_be_parquet(run_json, model, tmp_path):
    write_parquet(TASKS, tmp_path / "a.parquet")
    export_jsonl(TASKS, tmp_path / "a.jsonl")
    flags = ["--teacher", model, "--max-tokens", 32, "--context", 32, "--tasks"]
    env = {"BITSMITH_PYTHON": sys.executable}
    table, lines = (run_json("eval", model, *flags, tmp_path / name, env=env) for name in ("a.parquet", "a.jsonl"))
    assert table["tasks"][0]["items"] == len(TASKS)
    assert table["tasks"][0] | {"path": ""} == lines["tasks"][0] | {"path": ""}


def test_without_pyarrow_the_error_gives_the_command(run, model, tmp_path):
    write_parquet(TEXTS, tmp_path / "a.parquet")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    flags = ["--teacher", model, "--text", tmp_path / "a.parquet"]
    for python in tmp_path / "bare/bin/python", tmp_path / "absent":
        assert (
            "-m pip install 'pyarrow"
            in run("eval", model, *flags, env={"BITSMITH_PYTHON": str(python)}, status=1).stderr
        )


def test_a_cut_parquet_file_is_refused(run, model, tmp_path):
    write_parquet(TEXTS, tmp_path / "a.parquet")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    flags = ["--teacher", model, "--text", tmp_path / "a.parquet"]
    assert "fetch it again" in run("eval", model, *flags, env={"BITSMITH_PYTHON": sys.executable}, status=1).stderr
