"""Run the GPU tests and benchmarks offline, with random weights and generated data.

    python scripts/gpu_check.py [--out FOLDER]

Nothing needs to be installed from this clone: it is put on the path. Each part has a time limit,
and they add up to under ten minutes. `--device cpu` rehearses the same parts at a small size.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def write_questions(path: Path) -> None:
    """The demo's charts and shapes, with each question about them as a sample of its own."""
    sys.path.insert(0, str(ROOT / "src"))
    import pyarrow as pa
    import pyarrow.parquet as pq

    from vlmpack.demo.data import demo_records

    scenes = [record for record in demo_records(200) if len(record["images"]) == 1]
    records = [scene | {"texts": [pair]} for scene in scenes for pair in scene["texts"]]
    pq.write_table(pa.Table.from_pylist(records), path)


def parts(device: str, data: Path) -> dict[str, tuple[int, list[str]]]:
    """Each part's time limit in seconds, and its arguments for Python."""
    attention = "--layers 4 --heads 16 --dtype bfloat16 --vocabulary 151936 --tokens 2048 8192"
    training = "--samples 256 --shrink 2 --max-tokens 4096 --batch-sizes 1 32"
    if device == "cpu":
        attention = "--tokens 1024"
        training = "--samples 12 --shrink 16 --batch-sizes 2"
    cases = ["--labels", "0.06", "--cases", "dense mask", "per-sample", "label logits"]
    qwen = ["--model", "qwen", "--offline", str(data)]
    tests = ["tests/attention/test_gpu.py", "tests/models/test_pixels.py", "-k", "gpu"]
    return {
        "tests": (270, ["-m", "pytest", "-q", *tests]),
        "attention": (
            110,
            ["benchmarks/attention.py", "--device", device, *attention.split(), *cases],
        ),
        "training": (200, ["benchmarks/training.py", *qwen, "--device", device, *training.split()]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="for each part's log")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    flags = parser.parse_args()
    import torch

    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here. To rehearse without one, give --device cpu.")
    out = flags.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    write_questions(data := out / "questions.parquet")
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": path}
    failed = []
    for name, (limit, arguments) in parts(flags.device, data).items():
        status: int | str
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
