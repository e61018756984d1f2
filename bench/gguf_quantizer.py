#!/usr/bin/env python3
"""Makes GGUF files with llama.cpp and one importance matrix, for `bitsmith eval` to score beside other builds."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = 512


def run(*words: object) -> None:
    subprocess.run([str(word) for word in words], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder of a Hugging Face model")
    parser.add_argument("out", help="the start of each file's path: OUT-TYPE.gguf is written")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout, for its convert_hf_to_gguf.py")
    parser.add_argument("--programs", type=Path, help="the folder of its programs; by default its build/bin")
    parser.add_argument("--text", type=Path, required=True, help="plain text, with any chats already in the template")
    parser.add_argument("--tokens", type=int, default=16384, help="taken from the start of the text")
    parser.add_argument("--types", nargs="+", default=["Q4_K_S"], help="as llama-quantize names them")
    parser.add_argument(
        "--mix",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "TYPE", "FLAGS"),
        help="also write OUT-NAME.gguf, with these flags of llama-quantize as one argument",
    )
    arguments = parser.parse_args()
    programs = arguments.programs or arguments.llama_cpp / "build" / "bin"

    with tempfile.TemporaryDirectory(dir=Path(arguments.out).parent) as folder:
        exact, importance = Path(folder, "exact.gguf"), Path(folder, "importance.gguf")
        converter = arguments.llama_cpp / "convert_hf_to_gguf.py"
        run(sys.executable, converter, arguments.source, "--outtype", "f16", "--outfile", exact)
        text = ["-f", arguments.text, "--parse-special", "-c", CONTEXT, "--chunks", arguments.tokens // CONTEXT]
        run(programs / "llama-imatrix", "-m", exact, "-o", importance, *text)
        for name, kind, flags in [(kind, kind, "") for kind in arguments.types] + arguments.mix:
            path = f"{arguments.out}-{name}.gguf"
            run(programs / "llama-quantize", "--imatrix", importance, *flags.split(), exact, path, kind)
            print(path)


if __name__ == "__main__":
    main()
