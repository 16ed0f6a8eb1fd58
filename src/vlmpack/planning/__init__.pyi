from .epoch.plan import Place, Plan
from .epoch.planner import Planner
from .left_out import LeftOut
from .packing.optimal import Store
from .packing.packers import pack
from .packing.window import WindowPacker
from .rows import Rows
from .settings import STRATEGIES, CostWeights, PlanSettings
from .sizes import Sizes
from .stats.suggest import suggest_budgets
from .stats.summary import PlanSummary, summarize

__all__ = [
    "STRATEGIES",
    "CostWeights",
    "LeftOut",
    "Place",
    "Plan",
    "PlanSettings",
    "PlanSummary",
    "Planner",
    "Rows",
    "Sizes",
    "Store",
    "WindowPacker",
    "pack",
    "suggest_budgets",
    "summarize",
]
