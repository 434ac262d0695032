"""The tables that `blockloom bench` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .output import plain, print_table, size

if TYPE_CHECKING:
    from blockloom.bench import Report
    from blockloom.bench.report import Result

_PEAK_MEMORY = "A case's peak memory is the weights, its cache and its activations, without the runtime."


def print_reports(reports: Sequence["Report"]) -> None:
    if len(reports) == 1:
        _print_one(reports[0])
    else:
        _print_designs(reports)
    if any(result.logit_error is None for report in reports for result in report.results):
        print("*: llama-bench prints only times, so its output was not checked against ours.")
    if reports[0].loads:
        _print_loads(reports)
    for report in reports:
        for phase, blocks in (report.breakdown or {}).items():
            print()
            total = sum(blocks.values())
            shares = [(name, f"{spent * 1e3:,.3f}", f"{spent / total:.0%}") for name, spent in blocks.items()]
            print_table(shares, (phase if len(reports) == 1 else f"{report.model}, {phase}", "ms", "share"), [1, 2])


def _print_one(report: "Report") -> None:
    limits = report.limits
    print(plain(f"{report.model} on {report.hardware}\n"))
    held = (
        f"weights {size(report.weight_bytes)}, cache {size(report.cache_bytes)}, runtime {size(report.runtime_bytes)}"
    )
    print_table(
        [
            ("limits", f"{limits.bandwidth / 1e9:,.1f} GB/s, {limits.matmul_rate / 1e9:,.0f} GFLOP/s"),
            (
                "compile time",
                f"{report.compile_seconds:.1f} s" if report.compiled else "none: this run is not compiled",
            ),
            ("first token", f"{report.first_token_seconds:.1f} s after the model was ready"),
            ("peak memory", f"{size(report.peak_bytes)} ({held})"),
        ]
    )
    print()
    rows = [
        (
            r.phase,
            _case(r),
            f"{r.system} ({r.setting})" + (" *" if r.logit_error is None else ""),
            _rate(r.rate),
            f"{r.slowest:,.0f}–{r.fastest:,.0f}",
            f"{r.seconds * 1e3:,.2f}",
            f"{r.share_of_limit:.0%}",
            "" if r.system == "blockloom" else f"{r.speedup:.2f}x",
        )
        for r in report.results
    ]
    print_table(rows, ("phase", "prompts", "system", "tokens/s", "spread", "ms", "of limit", "our lead"), range(3, 8))
    print("\nms: to the first token for prefill, and for each later one for decode.")
    if len(cases := [r for r in report.results if r.phase == "decode" and r.peak_bytes is not None]) > 1:
        print()
        print_table([(_case(r), *_memory(r)) for r in cases], ("prompts", "cache", "peak memory"), [1, 2])
        print(_PEAK_MEMORY)


def _print_designs(reports: Sequence["Report"]) -> None:
    first = reports[0]
    limits = f"{first.limits.bandwidth / 1e9:,.1f} GB/s, {first.limits.matmul_rate / 1e9:,.0f} GFLOP/s"
    print(f"{first.hardware}, {limits}\n")
    designs = [(r.model, r.results[0].setting, size(r.weight_bytes), f"{r.compile_seconds:.1f} s") for r in reports]
    print_table(designs, ("design", "setting", "weights", "compile time"), [2, 3])
    print()
    rows = []
    for case in dict.fromkeys(_case(result) for report in reports for result in report.results):
        base = {r.phase: r.rate for r in first.results if _case(r) == case and r.system == "blockloom"}
        for report in reports:
            own = [result for result in report.results if _case(result) == case]
            for system in dict.fromkeys(result.system for result in own):
                phases = [result for result in own if result.system == system]
                settings = "; ".join(dict.fromkeys(result.setting for result in phases))
                name = report.model if system == "blockloom" else f"{report.model} in {system} ({settings})"
                speeds = [cell for result in phases for cell in _speed(result, base.get(result.phase))]
                rows.append((case, name + " *" * (phases[0].logit_error is None), *speeds, *_memory(phases[0])))
    print_table(rows, ("prompts", "design", "prefill", "", "decode", "", "cache", "peak memory"), range(2, 8))
    print(
        plain(f"\nSpeeds are tokens a second, with half the range of the runs, and as a multiple of {first.model}'s.")
    )
    print(_PEAK_MEMORY)


def _print_loads(reports: Sequence["Report"]) -> None:
    loads = [(load, report.model) for report in reports for load in report.loads]
    rows = [
        (
            f"{load.clients} × {load.context:,}",
            name,
            _rate(load.rate),
            *(f"{seconds * 1e3:,.1f}" for seconds in (*load.first_token.values(), *load.next_token.values())),
        )
        for load, name in sorted(loads, key=lambda pair: (pair[0].context, pair[0].clients))
    ]
    latencies = ("first p50", "p90", "p99", "next p50", "p90", "p99")
    print()
    print_table(rows, ("clients", "design", "tokens/s", *latencies), range(2, 9))
    print("\nPercentiles of the milliseconds to a reply's first token, and from each token to the next.")


def _case(result: "Result") -> str:
    return f"{result.batch_size} × {result.context:,}"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def _speed(result: "Result", base: float | None) -> tuple[str, str]:
    spread = (result.fastest - result.slowest) / 2 / result.rate
    return f"{_rate(result.rate)} ±{spread:.0%}", "" if base is None else f"{result.rate / base:.2f}x"


def _memory(result: "Result") -> list[str]:
    return ["" if count is None else size(count) for count in (result.cache_bytes, result.peak_bytes)]
