"""The report page in Chromium, in offline mode. Each control is compared with an audit."""

import os
import re
import shutil
from functools import cache

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.backtests.samples import BACKTEST, create_audit
from tests.helpers import ROOT, build_synthetic_flights, match_approx
from tests.report.cases import (
    FLIGHT_PREDICTIONS,
    MARKUP_TEXT,
    SPECIAL_LABELS,
    build_label_frame,
    get_case_report,
)
from tests.report.test_diagnosis import build_targets

_COUNT_MARKS_SCRIPT = """chart => [...chart.querySelectorAll(".role-mark > *")]
    .filter(mark => mark.getBBox().width + mark.getBBox().height > 0)
    .filter(mark => !mark.getAttribute("stroke-dasharray"))
    .length"""
_READ_ROWS_SCRIPT = """rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"""
_RUN_AXE_SCRIPT = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .map(({ id, nodes }) => [id, nodes[0].html])"""

FLIGHTS = build_synthetic_flights()
USED_FLIGHTS = FLIGHTS.filter(split="test").drop_nulls("actual")
AUDIT = USED_FLIGHTS.reg.audit(actual="actual", predicted=FLIGHT_PREDICTIONS)


@cache
def get_case_html(name):
    return get_case_report(name).to_html()


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        if os.environ.get("REQUIRE_BROWSER"):
            pytest.fail("REQUIRE_BROWSER is set, but chromium is not on PATH")
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        offline_flags = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]
        yield playwright.chromium.launch(executable_path=path, args=offline_flags)


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a case's page, and fail the test on a script error or a network request."""
    contexts, page_errors = [], []

    def open_page(case="every section", *, html=None, width=1200, fragment="", **options):
        path = tmp_path / "page.html"
        path.write_text(html or get_case_html(case), encoding="utf-8")
        viewport = {"width": width, "height": 800}
        contexts.append(browser.new_context(offline=True, viewport=viewport, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda line: line.type == "error" and page_errors.append(line.text))
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("file:", "data:")) or page_errors.append(request.url)
            ),
        )
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not page_errors


def wait_for_charts(page):
    page.wait_for_selector("body[data-drawn]")
    return page


def assert_charts_rendered(page):
    charts = wait_for_charts(page).locator(".chart:visible").all()
    mark_counts = [chart.evaluate(_COUNT_MARKS_SCRIPT) for chart in charts]
    assert len(mark_counts) >= 4
    assert all(mark_counts), mark_counts
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def read_rows(page, selector):
    return page.locator(f"{selector} tbody tr:visible").evaluate_all(_READ_ROWS_SCRIPT)


def parse_numbers(text):
    return list(map(float, re.findall(r"-?\d+\.?\d*", text.replace(",", "").replace("−", "-"))))


def match_displayed(values):
    """Match `values` to the three digits that the page shows."""
    return match_approx(list(values), 6e-3)


def select_interval(table, metric):
    return table.select(metric, f"{metric}_lo", f"{metric}_hi").row(0)


def download_table(page, selector):
    with page.expect_download() as download:
        page.locator(selector).first.click()
    return pl.read_csv(download.value.path())


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (375, "dark")])
def test_every_section_renders_without_accessibility_violation(open_page, width, scheme):
    if not (axe_path := ROOT / "node_modules/axe-core/axe.min.js").exists():
        pytest.skip("needs `npm ci`")
    page = open_page(width=width, fragment="#segment=0", color_scheme=scheme)
    assert_charts_rendered(page)
    page.evaluate(axe_path.read_text(encoding="utf-8"))
    assert page.evaluate(_RUN_AXE_SCRIPT) == []


@pytest.mark.parametrize("case", ["ten rows", "constant target", "extreme outlier", "long names"])
def test_every_chart_renders_on_narrow_viewport(open_page, case):
    assert_charts_rendered(open_page(case, width=375, fragment="#segment=0"))


def test_sentences_and_tables_follow_model_and_metric(open_page):
    page = open_page()
    for model, metric in [("gbm", "mae"), ("gbm", "rmse"), ("gbm_mae", "bias"), ("ridge", "rmse")]:
        page.select_option("#model", model)
        page.select_option("#metric", metric)
        is_model = pl.col("predicted") == model
        overall = AUDIT.evaluate(metrics={metric, "mae"}, ci=0.95).filter(is_model)
        (row,) = page.locator("#models tr[aria-current]:visible").evaluate_all(_READ_ROWS_SCRIPT)
        assert row[0].endswith(model)
        assert parse_numbers(row[1]) == match_displayed(select_interval(overall, metric))
        tile = page.locator(".tiles:visible div", has_text="Average miss").locator(".value")
        assert parse_numbers(tile.inner_text()) == match_displayed(overall["mae"])
        assert f"Judged by {metric}".lower() in page.inner_text("#summary").lower()
        found = AUDIT.worst_segments(["dest", "distance"], metric=metric, k=5).filter(is_model)
        shown = read_rows(page, "#worst-segments")
        assert [row[0] for row in shown] == found["segment"].to_list()
        assert [parse_numbers(row[2])[0] for row in shown] == match_displayed(found["value"])
        weeks = AUDIT.over_time("1w", metrics=metric).filter(is_model)
        page.locator("#over-time details.table:visible").evaluate("table => table.open = true")
        shown = read_rows(page, "#over-time")
        assert [parse_numbers(row[2])[0] for row in shown] == match_displayed(weeks[metric])


def test_backtest_section_follows_controls(open_page):
    page, audit = open_page("backtest", width=375, fragment="#model=b&metric=rmse"), create_audit()
    assert_charts_rendered(page)
    ranking, worst = (read_rows(page, f"#backtest div.table:visible >> nth={i} >>") for i in (0, 1))
    assert [float(row[3]) for row in ranking] == match_displayed(
        audit.rank_models("rmse")["relative_skill"]
    )
    series = audit.evaluate("id").filter(predicted="b").sort("rmse", descending=True)
    assert [row[0] for row in worst] == series["id"].head(10).to_list()
    figure = page.locator("#backtest figure:visible", has_text=f"Series “{series['id'][0]}”")
    labels = figure.locator(".role-mark > [aria-label]").evaluate_all(
        "all => all.map(x => x.ariaLabel)"
    )
    rows = BACKTEST.filter(id=series["id"][0])
    error = ((pl.col("y") - pl.col("b")) ** 2).mean().over("cutoff")
    expected = rows.filter(error == error.max()).sort("ds")["y", "b"].rows()
    assert [parse_numbers(label)[-2:] for label in labels] == list(map(match_displayed, expected))


def test_charts_follow_model_on_fixed_axes(open_page):
    page = wait_for_charts(open_page())
    chart = page.locator("#errors .chart").first

    def read_chart():
        marks = chart.locator(".role-mark > [aria-label]")
        axes = chart.locator(".role-axis-label text").all_text_contents()
        return axes, marks.evaluate_all("marks => marks.map(mark => mark.ariaLabel)")

    axes, marks = read_chart()
    page.select_option("#model", "gbm")
    wait_for_charts(page)
    new_axes, new_marks = read_chart()
    assert new_axes == axes
    assert new_marks != marks
    bins = get_case_report("every section").tables["error_distribution"].filter(predicted="gbm")
    counts = [parse_numbers(label.partition("Rows:")[2])[0] for label in new_marks]
    assert sorted(filter(None, counts)) == sorted(filter(None, bins["rows"]))
    assert sum(counts) == USED_FLIGHTS.height


def read_summary(page):
    return page.locator("#summary > :not(figure):visible").all_inner_texts()


def test_url_restores_state_after_back_and_reload(open_page):
    page = open_page("ten rows")
    first_summary, first_model = read_summary(page), page.input_value("#model")
    other_model = {"p": "base", "base": "p"}[first_model]
    page.select_option("#model", other_model)
    page.select_option("#metric", "rmse")
    page.click("nav >> text=Errors")
    summary = read_summary(page)
    page.reload()
    assert (page.input_value("#model"), page.input_value("#metric")) == (other_model, "rmse")
    assert read_summary(page) == summary != first_summary
    for _ in range(3):
        page.go_back()
    assert (page.input_value("#model"), page.input_value("#metric")) == (first_model, "mae")
    assert read_summary(page) == first_summary
    unknown = open_page("ten rows", fragment="#model=x&metric=y&segment=1e9&sort=z&column=")
    assert read_summary(unknown) == first_summary


def test_explorer_searches_filters_and_sorts(open_page):
    page = open_page(fragment="#model=gbm&metric=rmse")
    expected = AUDIT.evaluate("dest", metrics="rmse", ci=0.95).filter(predicted="gbm")
    page.select_option("#column", "dest")
    for key, order in [("rows", "n"), ("value", "rmse"), ("segment", "dest")]:
        for descending in (key != "segment", key == "segment"):
            page.click(f"[data-sort={key}]")
            table, shown = expected.sort(order, descending=descending), read_rows(page, "#segments")
            assert [row[0].strip() for row in shown] == [f"dest = {x}" for x in table["dest"]]
    page.select_option("#column", "")
    page.fill("#search", "DEST lax")
    (row,) = read_rows(page, "#segments")
    assert parse_numbers(row[1]) == [USED_FLIGHTS.filter(dest="LAX").height]
    interval = select_interval(expected.filter(dest="LAX"), "rmse")
    assert parse_numbers(row[2]) == match_displayed(interval)
    page.fill("#search", "no such label")
    assert page.inner_text("#segment-count") == "No segment matches."


def test_explorer_lists_and_exports_every_label(open_page):
    page = open_page("500 segment values")
    row_count = len(read_rows(page, "#segments"))
    page.click("#show-more")
    assert len(read_rows(page, "#segments")) > row_count
    table = download_table(page, "#export-segments")
    assert (table["segment"].n_unique(), table["n"].sum()) == (500, 20_000)
    assert table["value"].is_sorted(descending=True)


def test_finding_opens_segment_with_models_errors_and_exact_sql(open_page):
    page = open_page(permissions=["clipboard-read"])
    page.locator(".findings:visible >> text=Open the segment").first.click()
    sql = page.inner_text("#segment-sql")
    rows = FLIGHTS.filter(pl.sql_expr(sql))
    assert parse_numbers(page.inner_text("#segment-rows")) == [rows.height]
    assert rows["distance"].min() >= 2000
    errors = {name: rows["actual"] - rows[name] for name in FLIGHT_PREDICTIONS}
    expected = [error.abs().mean() for error in errors.values()]
    shown = read_rows(page, "#segment-models")
    assert [parse_numbers(row[1])[0] for row in shown] == match_displayed(expected)
    assert download_table(page, "#export-models")["value"].to_list() == match_approx(expected, 1e-5)
    box = wait_for_charts(page).locator("#segment-detail .role-mark > [aria-label]").first
    quantiles = [errors["ridge"].quantile(level) for level in (0.05, 0.95)]
    numbers = parse_numbers(box.get_attribute("aria-label"))
    assert all(pytest.approx(quantile, rel=0.03) in numbers for quantile in quantiles)
    page.click("#copy-sql")
    assert page.evaluate("navigator.clipboard.readText()") == sql
    page.click("#close-segment")
    assert page.locator("#segment-detail").is_hidden()


def test_every_table_exports_its_rows(open_page):
    page = open_page(fragment="#metric=rmse")
    page.locator("details:visible").evaluate_all("all => all.forEach(each => each.open = true)")
    for block in page.locator(".table:visible").all():
        with page.expect_download() as download:
            block.locator("[data-table]").click()
        assert pl.read_csv(download.value.path()).height == block.locator("tbody tr").count() > 0
        page.wait_for_timeout(110)  # Chromium drops the eleventh download within a second.
    table = download_table(page, "#models [data-table]:visible")
    expected = AUDIT.evaluate(metrics="rmse").sort("rmse")
    assert table["predicted"].to_list() == expected["predicted"].to_list()
    assert table["value"].to_list() == match_approx(expected["rmse"].to_list(), 1e-5)


def test_special_labels_stay_text_in_page_sql_and_csv(open_page):
    page, frame = open_page("special labels"), build_label_frame()
    page.select_option("#column", "g")
    table = download_table(page, "#export-segments")
    assert {*table["segment"]} == {*(f"g = {x}" for x in SPECIAL_LABELS), "g is any other"}
    for segment, where, row_count in table["segment", "where", "n"].rows():
        labels = frame.filter(pl.sql_expr(where))["g"]
        assert len(labels) == row_count
        assert segment == "g is any other" or {*labels} == {segment.removeprefix("g = ")}
    assert {row[0].strip() for row in read_rows(page, "#segments")} == {*table["segment"]}
    assert "secret" not in get_case_html("special labels").partition("<script>")[0]


def test_markup_in_names_renders_as_text_and_exports_no_formula(open_page):
    page = open_page("markup in names", width=375, fragment="#segment=0")
    assert_charts_rendered(page)
    assert page.locator("b").count() == 0
    assert page.title() == page.inner_text("h1") == MARKUP_TEXT
    assert "{{ 7 * 7 }}<!--" in page.inner_text("#summary")
    audit = build_label_frame().reg.audit(actual="y", predicted={"=1+1": "p", "@a": "base"})
    page = open_page(html=audit.report([]).to_html())
    assert {*download_table(page, "#models [data-table]:visible")["predicted"]} == {"'=1+1", "'@a"}


def test_keyboard_and_touch_read_chart_values(open_page):
    page = wait_for_charts(open_page(width=375, has_touch=True))
    chart = page.locator("#over-time .chart:visible").first
    values = AUDIT.over_time("1w", metrics="mae")["mae"]
    chart.focus()
    readouts = []
    for use_chart in (lambda: chart.press("ArrowRight"), lambda: chart.press("End"), chart.tap):
        use_chart()
        readouts.append(page.inner_text(".readout"))
        (value,) = re.findall(r"MAE, min: ([\d.]+)", readouts[-1])
        assert pytest.approx(float(value), rel=6e-3) in values.to_list()
    assert readouts[0] != readouts[1]
    chart.press("Escape")
    assert page.locator(".readout").count() == 0


def test_theme_follows_system_control_and_print(open_page):
    page = open_page("ten rows", color_scheme="dark")

    def is_dark():
        color = page.evaluate("getComputedStyle(document.body).color")
        return sum(parse_numbers(color)[:3]) > 3 * 128

    assert is_dark()
    page.select_option("#theme", "light")
    assert not is_dark()
    page.select_option("#theme", "dark")
    assert is_dark()
    page.emulate_media(media="print")
    assert not is_dark()
    assert page.locator("[data-table]:visible").count() == 0


def test_page_is_readable_without_javascript(open_page):
    page = open_page(java_script_enabled=False)
    assert read_summary(page) == read_summary(open_page())
    assert page.locator("select:visible, button:visible, figure:visible").count() == 0
    assert "dest = LAX" in page.inner_text("#explorer")
    page.click("nav >> text=Errors")
    assert page.url.endswith("#errors")


def test_notebook_representation_renders_and_follows_controls(open_page):
    frame = open_page(html=get_case_report("no actuals")._repr_html_(), width=375).frames[-1]
    assert_charts_rendered(frame)
    frame.select_option("#metric", "rmse")
    assert "Judged by RMSE" in frame.inner_text("#summary")


def test_group_control_opens_each_group_and_back_returns(open_page):
    audit = build_targets(cases=1000, deaths=10).reg.audit(actual="y", predicted=["a", "b", "c"])
    page = open_page(html=audit.report().to_html())
    models = page.locator("#model option")
    page.select_option("#model", "c")
    page.select_option("#group", "target = cases")
    expect(models).to_have_text(["a", "b"])
    page.go_back()
    expect(page.locator(".findings:visible h2")).to_have_text("Where it fails: c")
    page.click("a[data-group='target = cases']")
    expect(models).to_have_text(["a", "b"])


def test_back_returns_from_a_link_and_navigation_stays_in_view(open_page):
    page = open_page(width=390)
    page.click("nav a[href='#errors']")
    expect(page.locator("#errors > h2")).to_be_in_viewport()
    for selector in ("nav", "#theme"):
        expect(page.locator(selector)).to_be_in_viewport()
    page.go_back()
    expect(page.locator(".headline:visible")).to_be_in_viewport()


def test_table_stays_expanded_for_another_model(open_page):
    page = open_page()
    table = page.locator("#calibration details.table:visible").first
    table.locator("summary").click()
    page.select_option("#model", "gbm")
    expect(table).to_contain_text("“gbm”")
    expect(table).to_have_attribute("open", "")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("hour = 9", ["hour = 9"]),
        ("9", ["hour = 9", "hour = 19"]),
        ("dest=SAN", ["dest = SAN"]),
        ("SAN, LAX", ["dest = LAX", "dest = SAN"]),
    ],
)
def test_search_lists_the_exact_match_first(open_page, query, expected):
    frame = pl.DataFrame({"hour": [9, 19] * 60, "dest": ["SAN", "LAX", "BOS"] * 40})
    frame = frame.with_columns(e=pl.col("hour") + (pl.col("dest") == "LAX"))
    page = open_page(html=frame.reg.audit(error="e").report().to_html())
    page.fill("#search", query)
    labels = page.locator("#segments tbody tr:not(:has(th small:not(:empty))) button")
    assert labels.all_inner_texts()[: len(expected)] == expected


def test_export_has_the_shown_figures_with_whole_digits(open_page):
    frame = pl.DataFrame({"shop": ["a", "b", "c"] * 50, "e": [10_116_191, 1, 2] * 50})
    frame = frame.with_columns(pl.col("e") + pl.row_index() % 2 * 2 - 1)
    page = open_page(html=frame.reg.audit(error="e").report().to_html())
    with page.expect_download() as download:
        page.click("#worst-segments [data-table]:visible")
    table = pl.read_csv(download.value.path())
    assert table["value"][0] == 10_116_191
    assert {"columns", "q_value"}.isdisjoint(table.columns)
    assert re.fullmatch(r"\w[\w-]+\w\.csv", download.value.suggested_filename)


def test_print_has_no_controls_and_keeps_short_tables_whole(open_page):
    page = open_page()
    page.emulate_media(media="print")
    assert page.locator("select:visible, input:visible, .export:visible, nav:visible").count() == 0
    expect(page.locator("#models .table:visible")).to_have_css("break-inside", "avoid")


def test_explorer_scale_fits_the_selected_model(open_page):
    frame = pl.DataFrame({"shop": ["a", "b"] * 50, "good": [1, 2] * 50, "wild": [1, 9000] * 50})
    page = open_page(html=frame.reg.audit(error=["good", "wild"]).report().to_html())
    positions = page.locator("#segments .dot").evaluate_all("all => all.map(x => x.style.left)")
    assert {*positions} == {"0%", "100%"}


def test_copied_sql_keeps_a_no_break_space(open_page):
    frame = pl.DataFrame({"shop": ["a\u00a0b", "c"] * 50, "e": [9, 1] * 50})
    html = frame.reg.audit(error="e").report().to_html()
    page = open_page(html=html, fragment="#segment=0", permissions=["clipboard-read"])
    page.click("#copy-sql")
    assert "a\u00a0b" in page.evaluate("navigator.clipboard.readText()")
