"""Times each feature from the command line, Python and the server, beside the tool that it replaces.

It needs the tests' Python libraries, and the bitsmith package on PYTHONPATH. A ratio is the peer's time over ours.
Features whose peer is not given are left out.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import interface_cases as cases

# Each with the argument that names its peer, if it needs one.
FEATURES = {
    cases.tokenizing: None,
    cases.templates: None,
    cases.converting: None,
    cases.merging: None,
    cases.evaluating: "llama_cpp",
    cases.generating: "llama_cpp",
    cases.calibrating: "compressor_python",
}


def seconds_of(action: Callable[[], object]) -> float:
    """A quick action is repeated, so that the clock's grain does not count."""
    start, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - start < 0.1:
        action()
        calls += 1
    return (time.perf_counter() - start) / calls


def table_row(case: cases.Case, rounds: int) -> str:
    pairs = [(seconds_of(case.ours), seconds_of(case.peer)) for _ in range(rounds)]
    ours, peer = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(theirs / own for own, theirs in pairs)
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}" if rounds > 1 else "One round"
    return f"| {case.name} | {ours:.3g} | {peer:.3g} | {statistics.median(ratios):.2f} | {spread} |"


def main() -> None:
    names = [feature.__name__ for feature in FEATURES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small_model", type=Path, help="the folder of a Hugging Face model with a chat template")
    parser.add_argument("large_model", type=Path, help="another, to convert and to merge into")
    parser.add_argument("--text", type=Path, required=True, help="100 kB or more")
    parser.add_argument("--work", type=Path, help="where to make a temporary folder")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout, for its convert_hf_to_gguf.py")
    parser.add_argument("--programs", type=Path, help="the folder of its programs; by default its build/bin")
    parser.add_argument("--compressor-python", type=Path, help="a Python that has llmcompressor")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[variable] = str(options.threads)
    programs = options.programs or Path(options.llama_cpp or "", "build", "bin")

    table = sys.stdout
    print("| Measure; its peer | Our seconds | The peer's | Ratio | Range |\n| --- | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory(dir=options.work) as work, contextlib.redirect_stdout(sys.stderr):
        given = (options.small_model, options.large_model, options.text, Path(work), options.threads)
        inputs = cases.Inputs(*given, options.llama_cpp, programs, options.compressor_python)
        for feature, peer in FEATURES.items():
            if feature.__name__ in options.only and (peer is None or getattr(options, peer)):
                for case in feature(inputs):
                    print(table_row(case, options.rounds), file=table, flush=True)


if __name__ == "__main__":
    main()
