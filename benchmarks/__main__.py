"""Runs each benchmark suite in its own process, so that a failure does not affect the others."""

import argparse
import importlib
import json
import math
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from greyreid.core.runtime.outputs import write_text
from greyreid.core.runtime.versions import get_installed_versions
from greyreid.core.runtime.workers import get_local_cpu_count

SUITES = ("kernels", "loader", "train", "embed", "retrieval", "gallery", "video", "link", "cli")
# With --gpu. The most important come first, in case the timeout expires.
_GPU_SUITES = ("tests", "train", "kernels", "loader", "embed", "retrieval", "ranks")
_GPU_TIMEOUT_SECONDS = 570
# Suites that run pytest on these paths below tests/.
TEST_PATHS_BY_SUITE = {
    "tests": (
        "kernels/test_triplet.py",
        "kernels/test_views.py",
        "kernels/test_grey.py",
        "kernels/test_resnet.py",
        "cluster/training/test_gpu.py",
        "core/methods/test_greyreid_losses.py",
        "core/methods/color/test_sensitive.py",
        "core/methods/color/test_ctgan.py",
        "core/evaluation/test_metrics.py",
        "core/gallery/test_search.py",
        "core/data/loading/test_source.py",
    ),
    "ranks": ("cluster/training/test_ranks.py", "cluster/training/test_launchers.py"),
}
_PACKAGES = (
    "torch",
    "triton",
    "deepspeed",
    "nvidia-dali-cuda130",
    "openvino",
    "onnxruntime",
    "av",
    "opencv-python-headless",
    "numpy",
    "pillow",
    "numkong",
    "faiss-cpu",
    "lancedb",
    "fastreid",
    "torchreid",
    "pytorch-metric-learning",
)
_BENCHMARK_DIRECTORY = Path(__file__).parent
_MAX_PYTEST_WORKERS = 8


def main() -> int:
    arguments = _parse_arguments()
    if arguments.worker:
        _run_worker(arguments.suites[0], arguments.worker, arguments.quick)
        return 0

    from benchmarks.page import format_case

    device_name = _get_device_name()
    report_path = arguments.json
    if report_path is None and not arguments.quick:
        file_stem = re.sub(r"[^a-z0-9]+", "-", device_name.lower())
        report_path = _BENCHMARK_DIRECTORY / "results" / f"{file_stem}.json"
    report: dict[str, Any] = {"suites": {}}
    if report_path and report_path.exists():
        report = json.loads(report_path.read_text())
    report |= {"device": device_name, "versions": get_installed_versions(_PACKAGES)}
    deadline = time.monotonic() + (_GPU_TIMEOUT_SECONDS if arguments.gpu else math.inf)
    suites = arguments.suites or (_GPU_SUITES if arguments.gpu else SUITES)
    outcomes = report["suites"]
    with tempfile.TemporaryDirectory() as work_directory:
        for suite in suites:
            if arguments.resume and suite in outcomes and "error" not in outcomes[suite]:
                continue
            for outcome in _poll_suite(suite, Path(work_directory), arguments.quick, deadline):
                outcomes[suite] = outcome
                if report_path:
                    write_text(report_path, json.dumps(report, indent=1, ensure_ascii=False) + "\n")
            status_line = f"{suite}: {outcome.get('error', 'done')}"
            print(*map(format_case, outcome["cases"]), status_line, sep="\n", flush=True)
    return int(any("error" in outcomes[suite] for suite in suites))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="default: results/<device>.json")
    parser.add_argument("--gpu", action="store_true", help="GPU tests and suites, in 10 minutes")
    parser.add_argument("--resume", action="store_true", help="skip suites that FILE has complete")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, as a smoke test")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if invalid_names := set(arguments.suites) - {*SUITES, *TEST_PATHS_BY_SUITE}:
        parser.error(f"unknown suite {min(invalid_names)}; choose from {', '.join(SUITES)}")
    return arguments


def _poll_suite(
    suite: str, work_directory: Path, quick: bool, deadline: float
) -> Iterator[dict[str, Any]]:
    """Run `suite` in a subprocess. Yield its partial outcome each second, then the final one."""
    results_path = work_directory / f"{suite}.jsonl"
    results_path.touch()
    process = subprocess.Popen(
        [sys.executable, "-m", *_build_module_command(suite, work_directory, quick)],
        cwd=_BENCHMARK_DIRECTORY.parent,
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        while process.returncode is None and time.monotonic() < deadline:
            yield {"cases": _read_results(results_path), "error": "did not finish"}
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    outcome: dict[str, Any] = {"cases": _read_results(results_path)}
    if process.returncode is None:
        outcome["error"] = "timed out"
    elif process.returncode:
        outcome["error"] = f"failed with exit code {process.returncode}"
    yield outcome


def _build_module_command(suite: str, work_directory: Path, quick: bool) -> list[str]:
    """Return the arguments of `python -m` that run `suite`."""
    if suite not in TEST_PATHS_BY_SUITE:
        command = ["benchmarks", suite, "--worker", str(work_directory)]
        return [*command, "--quick"] if quick else command
    test_paths = [f"tests/{path}" for path in TEST_PATHS_BY_SUITE[suite]]
    if quick:
        return ["pytest", "-q", test_paths[0]]
    if suite == "ranks":  # Each of these tests starts several processes.
        return ["pytest", "-q", *test_paths]
    worker_count = min(_MAX_PYTEST_WORKERS, get_local_cpu_count())
    return ["pytest", "-q", *test_paths, "--numprocesses", str(worker_count)]


def _read_results(path: Path) -> list[dict[str, Any]]:
    """Parse the complete lines of `path`, with floats rounded to 7 significant digits."""
    return [
        json.loads(line, parse_float=lambda text: float(f"{float(text):.7g}"))
        for line in path.read_text().split("\n")[:-1]
    ]


def _run_worker(suite: str, work_directory: Path, quick: bool) -> None:
    """Run `suite` in this process, and write each result as a line of JSON."""
    from greyreid.core.data.synthetic.dataset import generate_dataset

    data_directory = work_directory / "data"
    if not data_directory.exists():
        generate_dataset(data_directory, 16 if quick else 160)
    with (work_directory / f"{suite}.jsonl").open("w") as output:
        for case in importlib.import_module(f"benchmarks.{suite}").run_suite(data_directory, quick):
            print(json.dumps(case), file=output, flush=True)


def _get_device_name() -> str:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpu_name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{cpu_name}, {get_local_cpu_count()} cores"


if __name__ == "__main__":
    sys.exit(main())
