"""Times `bitsmith build` on one rank and on several, on this machine with one thread each, and compares their files.

Give a source and the flags of `build`. It needs the plug-in. The ranks get the variables that mlx.launch would give
them, since that program polls without a pause and would take a core from them.
"""

import argparse
import filecmp
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from process import PROGRAM, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--port", type=int, default=32323, help="of rank 0; the others take the next ones")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as work:
        one, many, hosts = (Path(work, name) for name in ("one", "many", "hosts.json"))
        hosts.write_text(json.dumps([[f"127.0.0.1:{options.port + rank}"] for rank in range(options.ranks)]))
        build = [options.program, "build", options.source, *flags, "--threads", 1, "--no-cache", "-o"]

        def run_rank(rank: int) -> float:
            return run([*build, many], {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)}).seconds

        with ThreadPoolExecutor(options.ranks) as pool:
            together = max(pool.map(run_rank, range(options.ranks)))
        alone = run([*build, one]).seconds
        names = [path.name for path in one.iterdir()]
        same = filecmp.cmpfiles(one, many, names, shallow=False)[0] == names
    print(f"one rank: {alone:.0f} s; {options.ranks} ranks: {together:.0f} s, {alone / together:.2f} times as fast")
    print("the files are the same" if same else "THE FILES DIFFER")


if __name__ == "__main__":
    main()
