"""scripts/check_imports.py, which CI trusts to catch an include that runs the wrong way."""

import runpy

from conftest import ROOT


def test_reports_only_includes_against_the_direction(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "bitsmith_module(low LIBRARIES fmt::fmt)\n"
        "bitsmith_module(middle IMPORTS low LIBRARIES other)\n"
        "bitsmith_module(high IMPORTS middle)\n"
    )
    for module, included in {"low": "low", "middle": "high", "high": "low", "stray": "low"}.items():
        (tmp_path / "src" / module).mkdir(parents=True)
        (tmp_path / "src" / module / "a.h").write_text(f'#include <sys/file.h>\n#include "{included}/a.h"\n')
    violations = runpy.run_path(str(ROOT / "scripts" / "check_imports.py"))["violations"]
    assert list(violations(tmp_path)) == [
        "src/middle/a.h:2: middle may not import high",
        "src/stray is not a module in CMakeLists.txt",
    ]
