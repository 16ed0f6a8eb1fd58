"""From sample sizes to rows, steps and ranks. Imports no torch and touches no file."""

from vlmpack.planning.epoch.plan import Place, Plan
from vlmpack.planning.epoch.planner import Planner
from vlmpack.planning.left_out import LeftOut
from vlmpack.planning.packing.optimal import Store
from vlmpack.planning.packing.packers import pack
from vlmpack.planning.packing.window import PackedWindow, WindowPacker
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import STRATEGIES, CostWeights, PlanSettings
from vlmpack.planning.sizes import Sizes
from vlmpack.planning.stats.suggest import Suggestion, suggest_budgets
from vlmpack.planning.stats.summary import PlanSummary, summarize

__all__ = [
    "STRATEGIES",
    "CostWeights",
    "LeftOut",
    "PackedWindow",
    "Place",
    "Plan",
    "PlanSettings",
    "PlanSummary",
    "Planner",
    "Rows",
    "Sizes",
    "Store",
    "Suggestion",
    "WindowPacker",
    "pack",
    "suggest_budgets",
    "summarize",
]
