"""Settle whether vlmpack is right and fast on this GPU, offline and in under ten minutes.

    python scripts/gpu_check.py [--out FOLDER] [--parts tests training]

The tests check gradients in bfloat16, and the training benchmark prints the manual's table. Both
fail if a kernel that should have run falls back. Nothing needs to be installed from this clone: it
is put on the path. `--device cpu` rehearses the same parts at a tiny size.
"""

import argparse
import os
import re
import subprocess
import sys
import time
import tomllib
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_NEEDED = ("pytest", "pytest-xdist", "accelerate", "datasets", "peft", "trl", "num2words", "timm")
_OPTIONAL = ("flash-linear-attention", "liger-kernel", "flash-attn")


def missing(requirements: list[str]) -> list[str]:
    installed = {each.name.lower().replace("_", "-") for each in distributions() if each.name}
    names = (re.split(r"[^\w.-]", each)[0] for each in requirements)
    return [name for name in names if name.lower().replace("_", "-") not in installed]


def parts(device: str) -> dict[str, tuple[int, list[str]]]:
    """Each part's time limit in seconds, and its arguments for Python."""
    processes = min((os.cpu_count() or 1) - 1, 14)
    tests = f"-n {processes} -k gpu tests/attention tests/models/test_pixels.py"
    training = ""
    if device == "cpu":
        tests = "tests/attention/test_gpu_kernels.py"
        training = "--shrink 16 --batch-size 4 --steps 1 --warm-up 1 --workers 0"
    return {
        "tests": (210, ["-m", "pytest", "-q", *tests.split()]),
        "training": (370, ["benchmarks/gpu.py", "--device", device, *training.split()]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="for each part's log")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=parts("cuda"), default=list(parts("cuda")))
    flags = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if absent := missing([*project["dependencies"], *_NEEDED]):
        parser.error(f"Some packages are missing. Run: pip install {' '.join(absent)}")
    if absent := missing(list(_OPTIONAL)):
        print(f"Not installed, and so not checked: {', '.join(absent)}\n", flush=True)
    import torch

    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here. To rehearse without one, give --device cpu.")
    out = flags.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": path}
    failed = []
    for name in flags.parts:
        status: int | str
        limit, arguments = parts(flags.device)[name]
        start, log = time.monotonic(), out / f"{name}.log"
        with log.open("w") as file:
            options = {"cwd": ROOT, "env": os.environ | offline, "stdout": file, "stderr": file}
            try:
                command = [sys.executable, "-u", *arguments]
                status = subprocess.run(command, timeout=limit, check=False, **options).returncode
            except subprocess.TimeoutExpired:
                status = f"stopped after {limit} s"
        print(*log.read_text().splitlines()[-15:], sep="\n")
        print(f"== {name}: {status or 'passed'}, in {time.monotonic() - start:.0f} s\n", flush=True)
        failed += [name] if status else []
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
