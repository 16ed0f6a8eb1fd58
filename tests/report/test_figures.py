import csv
import json
import re

import numpy as np
import pytest
from support.data import llava_record, write_jsonl, write_llava
from support.processes import python

import vlmpack
from vlmpack.planning import STRATEGIES, Sizes
from vlmpack.report import comparison
from vlmpack.report.page import _percent
from vlmpack.report.row_parts import IMAGE, PADDING, TEXT, row_parts

BUDGETS = ["--max-tokens", 512, "--max-images", 6, "--world-size", 4, "--batch-size", 2]
SHARED_FIGURES = ("packed_rows", "steps", "padding", "gap", "idle_tokens")


def write_sizes(path, count):
    random = np.random.default_rng(0)
    lines = zip(
        random.integers(1, 19, count) * 32,
        random.integers(0, 3, count),
        random.choice(["a", "b", "c"], count),
        strict=True,
    )
    path.write_text("tokens,images,source\n" + "".join("{},{},{}\n".format(*x) for x in lines))
    return path


def test_each_strategy_s_figures_are_those_of_its_own_plan(report, command_line, tmp_path):
    flags = ["--sizes", write_sizes(tmp_path / "s.csv", 300), *BUDGETS, "--no-suggest"]
    figures, page = report(*flags, "--epoch", 2)
    assert page.name == "report.html"
    assert [outcome["strategy"] for outcome in figures["strategies"]] == list(STRATEGIES)
    for outcome in figures["strategies"]:
        choice = ["--strategy", outcome["strategy"], "--epoch", 2, "--json"]
        plan = json.loads(command_line("plan", *flags, *choice)[1])
        assert outcome["estimated_from"] is None
        assert [outcome[name] for name in SHARED_FIGURES] == [plan[n] for n in SHARED_FIGURES]
    assert "≈" not in page.read_text()


def test_every_chart_and_table_accounts_for_every_sample(report, tmp_path):
    path = write_sizes(tmp_path / "s.csv", 300)
    tokens = np.loadtxt(path, int, delimiter=",", skiprows=1, usecols=0)
    kept = tokens[tokens <= 512]
    figures, _ = report("--sizes", path, *BUDGETS)
    for chart in figures["histograms"]:
        assert sum(bar["kept"] for bar in chart["bars"]) == len(kept)
        assert sum(bar["left_out"] for bar in chart["bars"]) == 300 - len(kept) > 0
    for bar in figures["histograms"][0]["bars"]:
        within = (bar["least"] <= tokens) & (tokens <= bar["most"])
        assert bar["kept"] + bar["left_out"] == within.sum()
    for line in figures["coverage"]:
        fitting = tokens[tokens <= line["max_tokens"]]
        assert line["samples_over"] == 300 - len(fitting)
        assert line["share_of_tokens"] == fitting.sum() / tokens.sum()
    assert figures["coverage"][-1]["max_tokens"] == tokens.max()
    assert sum(figures["loads"][0]["by_rank"].values()) == kept.sum()
    assert sum(source["tokens"] for source in figures["sources"]) == kept.sum()
    assert all(tokens[entry["id"]] > 512 for entry in figures["left_out_examples"])
    assert {hint["setting"] for hint in figures["suggestions"]} == {"max_images", "max_tokens"}


def test_of_many_samples_only_the_chosen_plan_is_made_in_full_and_the_page_says_so(
    report, tmp_path, monkeypatch
):
    flags = ["--sizes", write_sizes(tmp_path / "s.csv", 20_000), *BUDGETS, "--no-suggest"]
    exact, _ = report(*flags)
    monkeypatch.setattr(comparison, "PLANNED_IN_FULL", 10_000)
    monkeypatch.setattr(comparison, "DRAWN", 4_000)
    figures, page = report(*flags)
    *estimates, chosen = figures["strategies"]
    assert chosen == exact["strategies"][-1]
    for estimate, truth in zip(estimates, exact["strategies"], strict=False):
        assert estimate["estimated_from"] == 4_000
        assert estimate["steps"] == pytest.approx(truth["steps"], rel=0.02)
        assert estimate["padding"] == pytest.approx(truth["padding"], abs=0.02)
        assert estimate["packed_rows"] >= figures["lower_bound"]
    assert "are estimates, from planning 4,000 of the" in page.read_text()


def test_the_page_stays_small_with_crowded_rows_many_sources_and_millions_left_out(
    report, tmp_path
):
    with (tmp_path / "s.csv").open("w", newline="") as file:
        lines = [(1 + n % 3, f"{n}" + "<" * 500, 10) for n in range(3_000)]
        csv.writer(file).writerows([("tokens", "source", "count"), *lines, (10**6, "x", 2 * 10**6)])
    figures, page = report("--sizes", "s.csv", "--max-tokens", 512, "--world-size", 40)
    assert figures["left_out"] == 2_000_000
    assert sum(source["samples"] for source in figures["sources"]) == 30_000
    assert page.stat().st_size < 500_000
    assert "2,989 others" in page.read_text()


@pytest.mark.parametrize("strategy", ["pad", "optimal"])
@pytest.mark.parametrize("table", ["tokens\n1", "tokens,images\n0,0", "tokens,image_tokens\n8,8"])
def test_the_least_of_tables_has_a_page(report, tmp_path, table, strategy):
    (tmp_path / "s.csv").write_text(table)
    figures, page = report("--sizes", "s.csv", "--max-tokens", 8, "--strategy", strategy)
    assert figures["steps"] == 1
    assert not re.search(r"\b(nan|inf|None)\b", page.read_text())


def test_bad_and_long_records_are_listed_with_their_place_and_cause(report, tmp_path, tiny_model):
    path = write_llava(tmp_path, 6)
    more = [llava_record("<image>\nLost?", image="gone.jpg"), llava_record("Long?", "red " * 900)]
    path.write_text(path.read_text() + write_jsonl(tmp_path / "more", more).read_text())
    figures, page = report(
        path, "--processor", tiny_model, "--max-tokens", 256, "--on-error", "skip"
    )
    missing, long = figures["left_out_examples"]
    assert (figures["left_out"], missing["id"], long["id"]) == (2, 6, 7)
    assert "gone.jpg" in missing["reason"]
    assert "raise max_tokens" in long["reason"]
    assert all(cause in page.read_text() for cause in figures["left_out_by_cause"])


def test_a_row_is_drawn_as_its_samples_then_padding_and_a_crowded_one_as_totals():
    sizes = Sizes(tokens=np.full(100, 5), image_tokens=np.arange(100) % 2 * 3)
    few = [(IMAGE, 0, 3), (TEXT, 3, 2), (TEXT, 5, 5), (PADDING, 10, 2)]
    assert row_parts(sizes, np.array([1, 0]), 12) == few
    assert row_parts(sizes, np.arange(100), 500) == [(IMAGE, 0, 150), (TEXT, 150, 350)]
    assert row_parts(sizes, np.array([], np.int32), 12) == [(PADDING, 0, 12)]


def test_a_report_on_sizes_imports_no_torch_and_no_matplotlib(tmp_path):
    (tmp_path / "s.csv").write_text("tokens\n5\n7\n")
    script = """
import contextlib, sys, vlmpack.cli
sys.argv = ["vlmpack", "report", "--sizes", "s.csv", "--max-tokens", "12", "--out", "new/r.html"]
with contextlib.suppress(SystemExit):
    vlmpack.cli.main()
assert not {"torch", "transformers", "matplotlib"} & set(sys.modules)
"""
    assert "Saved new/r.html" in python("-c", script, cwd=tmp_path).stderr
    assert (tmp_path / "new/r.html").read_text().lstrip().startswith("<!doctype html>")


def test_a_name_that_is_no_page_s_is_refused_before_anything_is_overwritten(command_line, tmp_path):
    path = write_sizes(tmp_path / "s.csv", 5)
    status, _, errors = command_line("report", "--sizes", path, *BUDGETS, "--out", path)
    assert (status, ".html" in errors) == (2, True)
    assert path.read_text().startswith("tokens")


@pytest.mark.parametrize(("world_size", "warns"), [(8, True), (5, False)])
def test_the_page_warns_where_a_large_step_spreads_rows_thin(report, tmp_path, world_size, warns):
    (tmp_path / "s.csv").write_text("tokens,count\n60,10\n")
    _, page = report("--sizes", "s.csv", "--max-tokens", 120, "--world-size", world_size)
    assert ("rows are spread thin" in page.read_text()) == warns
    assert "No packing within these budgets takes fewer steps" in page.read_text()


def test_an_image_that_cannot_be_decoded_is_named_on_its_sample(report, tmp_path, tiny_model):
    path = write_llava(tmp_path, 1)
    flags = [path, "--processor", tiny_model, "--max-tokens", 256]
    assert "cannot be loaded" not in report(*flags)[1].read_text()
    whole = (tmp_path / "0.jpg").read_bytes()
    (tmp_path / "0.jpg").write_bytes(whole[:-900] + b"\xff\xc4" * 449 + whole[-2:])
    assert re.search(r"cannot be loaded: .*0\.jpg", report(*flags)[1].read_text())


def test_with_shared_prefixes_the_sources_shares_add_up(report, tmp_path, tiny_model):
    write_llava(tmp_path, 1)
    for name in "ab":
        lines = [llava_record(f"<image>{name} {n}?", image="0.jpg") for n in range(5)]
        write_jsonl(tmp_path / f"{name}.jsonl", lines)
    (tmp_path / "mix.yaml").write_text("sources: [{path: a.jsonl, repeat: 3}, b.jsonl]")
    flags = ["mix.yaml", "--processor", tiny_model, "--max-tokens", 400, "--no-suggest"]
    page = report(*flags, "--share-prefix")[1].read_text()
    assert re.findall(r"<td>([\d.]+)%<svg", page) == ["75.0", "75.0", "25.0", "25.0"]
    assert "Try <code>--share" not in report(*flags, "--strategy", "pad")[1].read_text()


def test_the_padding_of_batches_by_length_is_the_loader_s(report, tmp_path, tiny_model):
    path = write_llava(tmp_path, 2)
    texts = write_jsonl(tmp_path / "texts", [llava_record("red " * n) for n in range(1, 9)])
    path.write_text(path.read_text() + texts.read_text())
    flags = ["--processor", tiny_model, "--max-tokens", 300, "--no-suggest"]
    figures, _ = report(path, *flags, "--strategy", "by-length")
    loader = vlmpack.Loader(vlmpack.load(path, tiny_model), 300, strategy="by-length")
    positions = sum(batch["input_ids"].numel() for batch in loader)
    assert figures["padding"] == 1 - figures["tokens"] / positions


def test_the_page_compares_with_padded_batches_which_are_the_whole(report, tmp_path):
    (tmp_path / "s.csv").write_text("tokens,count\n10,4000\n90,4000\n")
    figures, page = report("--sizes", "s.csv", "--max-tokens", 900, "--current-batch-size", 2)
    # Three pairs in four have a long sample, so a sample takes 70 places on average.
    assert figures["padding_now"] == pytest.approx(1 - 50 / 70, abs=0.01)
    assert f"against {figures['padding_now']:.1%} in padded batches of 2" in page.read_text()
    assert '<td>padded batches</td><td class="number">100%' in page.read_text()
    assert _percent(0.1 + 0.2 + 0.7 - 1e-16) == "100%"
