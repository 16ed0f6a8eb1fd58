"""The names, signatures and flags that users' programs rely on."""

import ast
import pkgutil
import re
import runpy
import sys
import tomllib
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from support import pairs
from support.processes import ROOT, python

import vlmpack

SOURCES = sorted((ROOT / "src").rglob("*.py"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# What the manual, the examples or a report's script import.
IN_SUBMODULES = {
    "models": "ImageLayout TiledFamily register_family",
    "models.tiny": "tiny_tokenizer",
    "planning": "PlanSettings Planner",
    "report.audit_plot": "plot_audit",
    "sources.sizes_csv": "read_sizes",
}


@pytest.mark.skipif(not pairs.HAS_TRAINER, reason="DPOTrainer needs TRL 1")
def test_what_the_manual_promised_is_still_there():
    found = runpy.run_path(str(ROOT / "scripts/public_interface.py"))["describe"]()
    lines = Path(__file__).with_name("interface.txt").read_text().splitlines()
    broken = {line for line in lines if not line.startswith("#")} - set(found)
    assert not broken, "If this is meant, edit interface.txt, and say how to upgrade."


@pytest.mark.parametrize("module", IN_SUBMODULES)
def test_names_that_a_release_showed_in_a_submodule_are_still_there(module):
    found = import_module(f"vlmpack.{module}")
    assert [name for name in IN_SUBMODULES[module].split() if not hasattr(found, name)] == []


def test_no_submodule_can_shadow_a_public_name():
    submodules = {module.name for module in pkgutil.iter_modules(vlmpack.__path__)}
    assert {"load", "stream", "verify"} <= set(vlmpack.__all__)
    assert not submodules & set(vlmpack.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Loder"):
        _ = vlmpack.Loder


def test_a_star_import_needs_no_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "datasets", "imagecodecs", "trl", "ray", "s3fs"]))
from vlmpack import *
print(*dir())
"""
    names = set(python("-c", program).stdout.split())
    assert set(vlmpack.__all__) - names == {
        "DPOTrainer",
        "GRPOTrainer",
        "RLOOTrainer",
        "PackingMixin",
        "SFTTrainer",
        "Trainer",
    }


def distribution(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_what_is_imported_is_declared_and_what_is_declared_is_imported():
    modules = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.partition(".")[0])
    providers = packages_distributions()
    brought_by_axolotl = {"axolotl"}  # only Axolotl imports its plugin
    outside = modules - sys.stdlib_module_names - brought_by_axolotl - {"vlmpack"}
    imported = {distribution(providers[module][0]) for module in outside}
    extras = [line for extra, lines in EXTRAS.items() if extra != "dev" for line in lines]
    declared = set(map(distribution, [*PROJECT["dependencies"], *extras]))
    loaded_by_libraries = {"defusedxml", "s3fs", "torchvision"}
    assert imported | loaded_by_libraries == declared


def test_install_hints_name_extras_that_exist_and_never_vlmpack_itself():
    text = "".join(path.read_text() for path in SOURCES)
    assert set(re.findall(r"pip install (\S+?\]\"?)", text)) == {'".[{extra}]"'}
    named_for_a_kind, never_needed = {"audio", "video"}, {"dev", "png"}
    hinted = set(re.findall(r"""extra=["'](\w+)""", text))
    assert hinted == EXTRAS.keys() - named_for_a_kind - never_needed
