"""Check a GPU: run the tests that need one, and measure the targets. It installs nothing and uses no network.

Each part runs in a process of its own, so it gets an empty card and its failure spares the others. After each part,
`report.md` is written again from all the parts in the folder, including those of earlier runs.

Exit status: 0 if no part of this run failed or missed a required target, 1 if one did, 2 without a GPU.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NotRequired, TypedDict
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # a checkout works without being installed

import psutil  # noqa: E402
import torch  # noqa: E402
from gpu_targets import MEASUREMENTS  # noqa: E402

from blockloom.blocks.gpu.runtime import missing_requirement  # noqa: E402
from blockloom.specs import BLOCK_SPECS  # noqa: E402

_KERNELS = ("products", "attention", "scan", "recurrent", "sampling")
_ENGINE, _KINDS = "tests/gpu/test_gpu_engine.py", sorted(BLOCK_SPECS)
TESTS: dict[str, list[str]] = {  # pytest's arguments
    **{name: [f"tests/gpu/test_gpu_{name}.py", "-k", "not TestFullSizes"] for name in _KERNELS},
    **{f"{name}-full": [f"tests/gpu/test_gpu_{name}.py::TestFullSizes"] for name in _KERNELS},
    "engine": [_ENGINE, "-k", "not test_every_kind and not test_weights"],
    "engine-weights": [_ENGINE, "-k", "test_weights"],
    **{f"kind-{kind}": [f"{_ENGINE}::test_every_kind[{kind}]"] for kind in _KINDS},
    **{name: [f"tests/gpu/test_gpu_{name}.py"] for name in ("scheduler", "training", "hybridize")},
}
PARTS = [*TESTS, *MEASUREMENTS]
PACKAGES = ("torch", "triton", "transformers", "numpy", "torch-tensorrt")
TITLE = "# Blockloom's GPU check"
LOG_LINES = 60  # of a part that failed, in the report


class Result(TypedDict):
    status: str  # "passed", "not run", "MISSED" or "FAILED"
    summary: str
    notes: list[str]
    seconds: NotRequired[float]
    when: NotRequired[str]


def run(arguments: list[str], log: Path, seconds: float) -> int | None:
    """The exit status of a Python process, or None if it ran out of time."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file)
    try:
        return process.wait(seconds)
    except psutil.TimeoutExpired:
        return None
    finally:
        if process.is_running():  # its children hold GPU memory too
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def read_tests(path: Path) -> Result:
    """From pytest's JUnit file. Tests that were all skipped have not passed."""
    cases = list(ElementTree.parse(path).iter("testcase"))
    problems = [(case, found) for case in cases for found in case if found.tag in ("failure", "error")]
    failed = len({case for case, _ in problems})
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - failed - skipped
    notes = [f"{case.get('name')}: {' '.join(found.get('message', '').split())[:300]}" for case, found in problems]
    status = "FAILED" if failed else "passed" if passed else "not run"
    return {"status": status, "summary": f"{passed} passed, {failed} failed, {skipped} skipped", "notes": notes}


def run_part(part: str, folder: Path, seconds: float, tiny: bool) -> Result:
    log, output = folder / f"{part}.log", folder / f"{part}.{'xml' if part in TESTS else 'figures.json'}"
    output.unlink(missing_ok=True)
    if part in TESTS:
        if missing := [name for name in ("pytest", "hypothesis") if importlib.util.find_spec(name) is None]:
            return {"status": "not run", "summary": f"needs {' and '.join(missing)}", "notes": []}
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={output}"]
        code = run(["-m", "pytest", *options, *TESTS[part]], log, seconds)
    else:
        code = run(["benchmarks/gpu_targets.py", part, str(output), *(["--tiny"] if tiny else [])], log, seconds)

    if code is not None and output.exists():
        result = read_tests(output) if part in TESTS else json.loads(output.read_text())
        if code == 0 or result["status"] == "FAILED":
            return {"status": result["status"], "summary": result["summary"], "notes": result["notes"]}
    summary = f"stopped after {seconds:.0f} s; run it again" if code is None else f"ended with status {code}"
    return {"status": "FAILED", "summary": summary, "notes": []}


def output_of(*command: str) -> str:
    if not shutil.which(command[0]):
        return "unknown"
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.strip() or "unknown"


def describe_machine() -> list[str]:
    installed = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    cards = output_of("nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader")
    return [
        *(f"GPU, memory, compute capability and driver: {card}" for card in cards.splitlines()),
        f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}, CUDA {torch.version.cuda}",
        ", ".join(f"{name} {installed.get(name, 'missing')}" for name in PACKAGES),
        missing_requirement() or "Triton has all that it needs",
    ]


def write_report(folder: Path, machine: list[str]) -> Path:
    """One page for every part. The paths of the checkout and of the user's home are left out."""
    lines = [TITLE, "", *(f"- {line}" for line in machine), ""]
    lines += ["| Part | Status | Summary | Seconds | When, and at which commit |", "|---|---|---|---:|---|"]
    sections = []
    for part in PARTS:
        if not (folder / f"{part}.json").exists():
            lines.append(f"| {part} | not run | | | |")
            continue
        result = json.loads((folder / f"{part}.json").read_text())
        summary = " ".join(result["summary"].replace("|", "/").split())
        lines.append(f"| {part} | {result['status']} | {summary} | {result['seconds']:.0f} | {result['when']} |")
        details = result["notes"]
        if result["status"] == "FAILED":
            details += ["", *(folder / f"{part}.log").read_text(errors="replace").splitlines()[-LOG_LINES:]]
        if details:
            sections += ["", f"## {part}", "", "```", *details, "```"]
    text = "\n".join([*lines, *sections, ""])
    for path, short in ((ROOT, "."), (Path.home(), "~")):
        text = text.replace(f"{path}{os.sep}", f"{short}{os.sep}")
    (folder / "report.md").write_text(text, encoding="utf-8")
    return folder / "report.md"


def is_free(folder: Path) -> bool:
    """Whether the folder is new or empty, or holds an earlier report, so that no file of the user's is replaced."""
    report = folder / "report.md"
    if report.is_file():
        return report.read_bytes().startswith(TITLE.encode())
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"all by default: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="the folder for the report and logs")
    parser.add_argument("--seconds", type=float, default=570, help="stop a part after this long")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU; misses don't count")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}; the parts are {', '.join(PARTS)}")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU; --tiny tries the script on a CPU")
    folder, machine, failed = options.out.resolve(), describe_machine(), False
    if not is_free(folder):
        parser.error(f"{options.out} holds other files; give --out a new or an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    write_report(folder, machine)

    for part in options.parts or PARTS:
        print(f"{part}: ", end="", flush=True)
        start = time.perf_counter()
        result = run_part(part, folder, options.seconds, options.tiny)
        result["seconds"] = time.perf_counter() - start
        result["when"] = f"{datetime.now():%Y-%m-%d %H:%M}, {output_of('git', 'describe', '--always', '--dirty')}"
        (folder / f"{part}.json").write_text(json.dumps(result, indent=2) + "\n")
        report = write_report(folder, machine)
        failed |= result["status"] in ("FAILED", "MISSED")
        print(f"{result['status']} ({result['summary']})", *result["notes"], sep="\n  ", flush=True)
    print(f"The report is {report}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
