"""Each command's duration on a tiny input, which is mostly start-up; and reading large tables."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import (
    GREYREID,
    Result,
    build_result,
    compare_implementations,
    measure_seconds,
    summarize_samples,
)
from greyreid.core.data.readers import read_data

_TINY_OVERRIDES = (
    "model.backbone=resnet18 model.pretrained=false data.size=[64,32] batch.identities=4"
)
_TINY_OVERRIDES += " train.steps=1 train.compile=false tracking.enabled=false"
# In dependency order. {index} is the repetition, for commands that need a new output path.
_COMMANDS = {
    "--help": "--help",
    "recipes": "recipes greyreid",
    "data synth": "data synth data{index} --identities 8",
    "data check": "data check data0",
    "data index": "data index data0 --pattern */{{identity}}_* --out index.csv",
    "train": f"train greyreid --data data0 --out run{{index}} {_TINY_OVERRIDES}",
    "table": "table run0",
    "embed": "embed run0 data0/query --out gallery.npz",
    "eval, of files": "eval --query gallery.npz --gallery gallery.npz",
    "eval, of a model": "eval run0 --data data0",
    "search": "search run0 {image} --gallery gallery.npz",
    "compare": "compare run0 {image} {image}",
    "calibrate": "calibrate run0 --data data0 --far 0.1",
    "report": "report run0 --data data0 --out report.html",
    "export": "export run0 --out model.onnx",
    "import": "import model.onnx --out imported{index}",
    "adapt": "adapt run0 --data data0 --out adapted{index}",
    "link": "link adapted0 --data data0 --out people.csv --html people.html",
    "sweep --print": "sweep greyreid --data data0 --out sweep --space table-14 --print",
    "doctor": "doctor",
}
_REPEAT_COUNT = 3


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as directory:
        image_path = Path(directory, "image.jpg")
        image_path.symlink_to(next(data_directory.glob("query/*")))
        for name in list(_COMMANDS)[:2] if quick else _COMMANDS:
            samples = []
            for index in range(_REPEAT_COUNT):
                arguments = _COMMANDS[name].format(index=index, image=image_path.name).split()
                samples.append(_time_python(["-m", "greyreid.launch", *arguments], directory))
            yield build_result(f"greyreid {name}", {GREYREID: summarize_samples(samples)})
        if not quick:
            samples = [
                _time_python(["-c", "import torch"], directory) for _ in range(_REPEAT_COUNT)
            ]
            yield build_result("python -c 'import torch'", {GREYREID: summarize_samples(samples)})

        for row_count in [1000] if quick else [100_000, 1_000_000]:
            table_path = Path(directory, "table.csv")
            _write_table(table_path, row_count)
            read_table = partial(read_data, table_path, quiet=True)
            yield compare_implementations(
                f"indexing {row_count:,} rows", {GREYREID: read_table}, None, _REPEAT_COUNT
            )


def _time_python(arguments: list[str], directory: str) -> float:
    command = [sys.executable, *arguments]
    return measure_seconds(
        partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
    )


def _write_table(path: Path, row_count: int) -> None:
    rows = (
        f"crops/{i // 20}/{i}.jpg,person {i // 20},{i % 7},{i // 5}\n" for i in range(row_count)
    )
    path.write_text("path,identity,camera,track\n" + "".join(rows))
