"""Checks that each module under src/ includes only the modules that CMakeLists.txt lets it import."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MODULE = re.compile(r"^\s*bitsmith_module\((\w+)(?:\s+IMPORTS((?:\s+[a-z_]+)+))?", re.MULTILINE)
INCLUDE = re.compile(r'\s*#\s*include\s+"([^"/]+)/')


def allowed_modules(build_file: str) -> dict[str, set[str]]:
    """Each module with itself, its imports, and theirs. An import must be declared before its user."""
    allowed: dict[str, set[str]] = {}
    for name, imports in MODULE.findall(build_file):
        allowed[name] = {name}.union(*(allowed[other] for other in imports.split()))
    return allowed


def violations(root: Path) -> Iterator[str]:
    allowed = allowed_modules((root / "CMakeLists.txt").read_text(encoding="utf-8"))
    for folder in sorted(path for path in (root / "src").iterdir() if path.is_dir()):
        if folder.name not in allowed:
            yield f"src/{folder.name} is not a module in CMakeLists.txt"
            continue
        for path in sorted(path for path in folder.rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".cuh"}):
            for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
                match = INCLUDE.match(line)
                if match and match[1] not in allowed[folder.name]:
                    yield f"{path.relative_to(root)}:{number}: {folder.name} may not import {match[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1])) or 0)
