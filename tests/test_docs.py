"""The manual's examples run: each page's blocks in order, in a folder of their own, and its Python in one process.

A comment on the line before a block may say `not run: REASON`, or `file: NAME` to have the block written there.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|file): ([^\n]+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


def program(page):
    lines = []
    for marker, name, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if marker == "file":
            lines.append(f"__import__('pathlib').Path({name!r}).write_text({code!r})")
        elif not marker and language == "sh":
            lines.append(f"__import__('subprocess').run(['bash', '-euc', {code!r}], check=True)")
        elif not marker and language == "python":
            lines.append(code)
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page.stem == "README" else pytest.mark.slow) for page in PAGES if program(page)],
    ids=lambda page: page.stem,
)
def test_examples_run(page, tmp_path):
    for name in ("examples", "tests", "LICENSE"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "page.py").write_text(program(page), encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if "PYTEST_XDIST_WORKER" in environment:
        environment["OMP_NUM_THREADS"] = "1"
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    if "the hub did not serve it" in result.stderr:
        pytest.skip("needs a model from the hub")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
