"""Install vlmpack beside a framework, check that nothing there changes, and train with both.

    python scripts/try_framework.py NAME [--envs FOLDER]

It needs uv on PATH. The framework gets an environment of its own, resolved without vlmpack. Large
packages such as torch are linked from the running environment where the versions are equal.
pip then adds vlmpack, and `tests/frameworks/NAME_trial.py` runs there, on the CPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
LARGE = ("torch", "triton", "nvidia-", "cuda-")
REPORTED = ("torch", "transformers", "accelerate", "peft", "trl", "datasets", "numpy", "pillow")
# Several of these frameworks report usage or look for updates unless told not to.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",  # keeps ms-swift away from ModelScope
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Framework:
    requirements: tuple[str, ...]
    python: str = THIS_PYTHON
    trains: bool = True


FRAMEWORKS = {
    "axolotl": Framework(("axolotl==0.21.0",), python="3.12"),
    "deepspeed": Framework(("deepspeed==0.20.3", "pytest")),
    "fsdp": Framework(("accelerate", "pytest")),
    "lightning": Framework(("lightning==2.6.6", "pytest")),
    "llamafactory": Framework(("llamafactory==0.9.5",)),
    "nanovlm": Framework(("torchvision", "einops", "pytest")),
    "ray": Framework(("ray[train]==2.61.0", "torch", "pytest")),
    "swift": Framework(("ms-swift==4.6.0", "qwen-vl-utils", "torchvision")),
    "unsloth": Framework(("unsloth==2026.10.9",), trains=False),  # it needs a GPU
}


def run(*command: str | Path, given: str | None = None) -> str:
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}Failed: {' '.join(map(str, command))}")
    return done.stdout


def make_environment(framework: Framework, folder: Path) -> None:
    """Install the framework alone. `pins.txt` is written last, so it marks a whole environment."""
    run("uv", "venv", "--quiet", "--seed", "--clear", "--python", framework.python, folder)
    python = ("--quiet", "--python", str(folder / "bin/python"))
    here = {d.name.lower().replace("_", "-"): d for d in metadata.distributions()}
    large = {f"{name}=={d.version}": d for name, d in here.items() if name.startswith(LARGE)}
    pins = folder / "resolving.txt"
    pins.write_text("\n".join(large))  # uv prefers the versions in its output file
    wanted = "\n".join(framework.requirements)
    run("uv", "pip", "compile", *python, "--no-annotate", "-o", pins, "-", given=wanted)
    packages = next(folder.glob("lib/python*/site-packages"))
    for pin in large.keys() & pins.read_text().splitlines():
        if framework.python == THIS_PYTHON or "py3-none" in (large[pin].read_text("WHEEL") or ""):
            link(large[pin], packages)
    run("uv", "pip", "install", *python, "-r", pins)
    pins.rename(folder / "pins.txt")


def link(distribution: metadata.Distribution, packages: Path) -> None:
    for file in distribution.files or ():
        source, target = Path(str(file.locate())), packages / file
        if ".." not in file.parts and source.exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.stat().st_dev == packages.stat().st_dev:
                target.hardlink_to(source)
            else:
                shutil.copy2(source, target)


def installed(python: Path) -> dict[str, str]:
    listed = json.loads(run("uv", "pip", "list", "--quiet", "--format", "json", "-p", python))
    return {package["name"]: package["version"] for package in listed}


def add_vlmpack(folder: Path) -> dict[str, str]:
    """Install the working tree with pip, which must only add. Gives the versions now there."""
    python = folder / "bin/python"
    lines = (folder / "pins.txt").read_text().splitlines()
    before = dict(line.split("==") for line in lines if not line.startswith("#"))
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", f"{ROOT}[trainer]")
    after = installed(python)
    if changed := [name for name in before if after.get(name) != before[name]]:
        told = ", ".join(f"{name} {before[name]} to {after.get(name)}" for name in changed)
        sys.exit(f"Installing vlmpack changed {told}. Delete {folder} before trying again.")
    run(python, "-m", "pip", "check")
    added = sorted(after.keys() - before.keys() - {"pip", "setuptools", "wheel"})
    print(f"None of its {len(before)} packages changed. Added: {', '.join(added)}.")
    return after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=FRAMEWORKS)
    parser.add_argument("--envs", type=Path, default=ROOT / ".envs", help="kept for the next run")
    flags = parser.parse_args()
    if not shutil.which("uv"):
        parser.error("uv is not on PATH. Run: pip install uv")
    os.environ.update(QUIET)
    os.environ.pop("PYTHONPATH", None)
    framework, folder = FRAMEWORKS[flags.name], flags.envs.resolve() / flags.name
    if not (folder / "pins.txt").exists():
        print(f"Installing {' '.join(framework.requirements)} in {folder}", flush=True)
        make_environment(framework, folder)
    versions = add_vlmpack(folder)
    print(", ".join(f"{name} {versions[name]}" for name in REPORTED if name in versions))
    if not framework.trains:
        return
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = str(ROOT / "tests")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.stdout.flush()
    with tempfile.TemporaryDirectory(prefix="vlmpack-trial-") as scratch:
        os.environ["VLMPACK_CACHE"] = f"{scratch}/cache"
        command = [folder / "bin/python", "-m", f"frameworks.{flags.name}_trial"]
        sys.exit(subprocess.run(command, cwd=scratch).returncode)


if __name__ == "__main__":
    main()
