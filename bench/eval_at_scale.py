"""Memory and time of `eval` and `plan` on synthetic weights with the flagship's shapes.

It runs two shallow models and carries the cost of a layer on to the full depth. That leaves out reading from disk.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from process import FLAGSHIP, PROGRAM, Finished, run

# `plan`'s defaults. Beside the probes it runs the teacher, the embedding's probe and each tensor's half layer alone.
PROBES, PROBE_TOKENS, EXTRA_PASSES = 57, 2048, 6


def measure(options: argparse.Namespace, *arguments: object) -> Finished:
    threads = ["--threads", options.threads] if options.threads else []
    return run([options.program, *arguments, *threads])


def show(label: str, cost: Finished) -> Finished:
    print(f"{label}: {cost.seconds:.1f} s, peak {cost.peak_bytes / 1e9:.2f} GB", flush=True)
    return cost


def run_depth(options: argparse.Namespace, layers: int) -> tuple[Finished, Finished]:
    """The costs of `eval`, and of a `plan` on so few tokens that quantizing the probes is all that it does."""
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        teacher, model, text = (Path(folder, name) for name in ("teacher", "model", "text.txt"))
        for output, layout in ((teacher, options.format), (model, "mlx")):
            measure(options, "synth", FLAGSHIP, "-o", output, "--format", layout, "--layers", layers)
        text.write_text("".join(random.Random(0).choices([chr(c) for c in range(32, 127)], k=20 * options.tokens)))

        def evaluate(tokens: int) -> Finished:
            flags = ("--teacher", teacher, "--text", text, "--max-tokens", tokens, "--no-cache")
            return show(f"eval, {layers} layers, {tokens:,} tokens", measure(options, "eval", model, *flags))

        evaluation = evaluate(options.tokens)
        if layers == options.layers[0]:
            few, many = evaluate(options.few_tokens), evaluate(10 * options.few_tokens)
            print(f"Ten times the tokens take {many.seconds / few.seconds:.2f} times as long")
        flags = ("--target-bpw", 5, "--calibration", text, "--probe-tokens", 16, "--no-cache")
        return evaluation, show(f"plan, {layers} layers, 16 tokens", measure(options, "plan", teacher, *flags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=[1, 4])
    parser.add_argument("--format", choices=["bf16", "fp8"], default="bf16", help="the teacher's")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--few-tokens", type=int, default=1024, help="compared with ten times as many")
    parser.add_argument("--work", type=Path, help="where the models go: 2.7 GB, and 2.2 GB for each BF16 layer")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()

    shallow, deep = options.layers
    (shallow_eval, shallow_plan), (deep_eval, deep_plan) = run_depth(options, shallow), run_depth(options, deep)
    depth = json.loads(FLAGSHIP.read_text())["text_config"]["num_hidden_layers"]
    layer = (deep_eval.seconds - shallow_eval.seconds) / (deep - shallow)
    heads = shallow_eval.seconds - shallow * layer
    print(f"Estimated eval, {depth} layers, {options.tokens:,} tokens: {(heads + depth * layer) / 60:.0f} min")

    # `eval` ran two models, and scored half of the tokens. A probe starts half way on average, and scores 7 in 8.
    layer_per_token, head_per_token = layer / 2 / options.tokens, heads / options.tokens
    probing = PROBE_TOKENS * ((PROBES / 2 + EXTRA_PASSES) * depth * layer_per_token + PROBES * head_per_token * 7 / 8)
    quantizing = shallow_plan.seconds + (deep_plan.seconds - shallow_plan.seconds) * (depth - shallow) / (
        deep - shallow
    )
    print(f"Estimated plan, {depth} layers, default settings: {(probing + quantizing) / 60:.0f} min")


if __name__ == "__main__":
    main()
