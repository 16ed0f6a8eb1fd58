"""Redraw docs/padding.png from the demo's generated data. Run it in the repository's root."""

import vlmpack
from vlmpack.demo.data import demo_records
from vlmpack.models.tiny import tiny_idefics3
from vlmpack.planning import Planner, PlanSettings
from vlmpack.report.rows_plot import plot_rows

records = demo_records(600)
texts = (text for record in records for turn in record["texts"] for text in turn.values())
sizes = vlmpack.load(records, tiny_idefics3(texts)[0]).sizes()
panels = {}
for title, strategy in {"Padded in batches of 8": "pad", "Packed": "optimal"}.items():
    settings = PlanSettings(max_tokens=768, batch_size=8, strategy=strategy)
    panels[title] = sizes, Planner(sizes, settings).plan()
plot_rows(panels, "docs/padding.png")
