"""Run tests with other versions of the dependencies than the newest.

    python scripts/other_versions.py oldest VENV [pytest's arguments]
    python scripts/other_versions.py transformers [pytest's arguments]

`oldest` installs every lower bound in pyproject.toml into VENV. `transformers` lays each of the
sets below over the environment that runs it, whose torch it reuses.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
LINTERS = ("import-linter", "mypy", "ruff", "types-")
SUITES = ("models/test_*", "attention/test_*", "integrations/test_trainer_*")


def lower_bounds() -> dict[str, str]:
    """The pin of each dependency and extra, by name."""
    extras = [line for extra, lines in EXTRAS.items() if extra != "dev" for line in lines]
    bounds = [line.partition(",")[0] for line in (*PROJECT["dependencies"], *extras)]
    return {bound.partition(">=")[0]: bound.replace(">=", "==") for bound in bounds}


def overlays() -> dict[str, list[str]]:
    oldest = ("transformers", "tokenizers", "huggingface-hub", "accelerate", "trl", "peft")
    return {
        # LLaMA-Factory's set, with the HTTP client of huggingface-hub 1.
        "5.6": [*(lower_bounds()[name] for name in (*oldest, "datasets")), "httpx<1", "httpcore<2"],
        # Axolotl's.
        "5.20.1": ["transformers==5.20.1", "trl==1.14.1", "accelerate==1.15.0"],
    }


def install(python: Path, requirements: list[str], folder: Path, *flags: str) -> None:
    """Run pip, unless `folder` has a note that these requirements are installed."""
    note, wanted = folder / "installed-requirements", "\n".join(requirements)
    if note.exists() and note.read_text() == wanted:
        return
    if "--target" in flags:  # pip removes nothing from one
        shutil.rmtree(folder, ignore_errors=True)
    command = [str(python), "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*command, *flags, *requirements], check=True)
    note.write_text(wanted)


def test_oldest(venv: Path, arguments: list[str]) -> int:
    python = venv / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    tools = [line for line in EXTRAS["dev"] if not line.startswith(("vlmpack", *LINTERS))]
    # Test tools may be older here, where the newest would not go with the pins.
    names = [re.split("[<>=]", line)[0] for line in tools]
    install(python, [*lower_bounds().values(), *names, "--editable", str(ROOT)], venv)
    return subprocess.run([python, "-m", "pytest", *arguments], cwd=ROOT).returncode


def test_transformers(arguments: list[str]) -> int:
    """The sets run side by side, each in one process."""
    files = [str(path) for suite in SUITES for path in sorted(ROOT.glob(f"tests/{suite}.py"))]
    # pytest would load the plug-in of the huggingface_hub that the overlay hides.
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:huggingface_hub"]
    runs = []
    for version, requirements in overlays().items():
        folder = Path(sys.prefix, "overlays", version)
        install(Path(sys.executable), requirements, folder, "--no-deps", "--target", str(folder))
        how = os.environ | {"PYTHONPATH": str(folder)}
        check = f"import transformers as t; assert t.__version__.startswith({version!r})"
        subprocess.run([sys.executable, "-c", check], env=how, check=True)
        with (folder / "log").open("w") as log:
            command = [*pytest, "-p", "no:cacheprovider", *files, *arguments]
            run = subprocess.Popen(command, cwd=ROOT, env=how, stdout=log, stderr=log)
        runs.append((version, folder / "log", run))
    for version, path, run in runs:
        run.wait()
        print(f"transformers {version}", path.read_text(), sep="\n", flush=True)
    return int(any(run.returncode for *_, run in runs))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["oldest", venv, *rest]:
            sys.exit(test_oldest(Path(venv).absolute(), rest))
        case ["transformers", *rest]:
            sys.exit(test_transformers(rest))
        case _:
            sys.exit(__doc__)
