"""The HTML report in a real browser."""

import dataclasses
import runpy
import shutil
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch

from pytest_onnxcompat.core.result import (
    Cause,
    Diagnosis,
    Goal,
    GoalState,
    Interface,
    Latency,
    LayerError,
    Metric,
    OutputResult,
    Remedy,
    TensorInfo,
)
from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.report.html import to_html
from tests.harness import open_resources
from tests.helpers import TS, failed_cell, make_cell, module, shard
from tests.report.samples import (
    CODE,
    LONG_OPERATOR,
    drifting,
    large_suite,
    many_releases,
    merged,
    overflowing,
    result,
)

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium")]
MARKUP = "</script><img src=x onerror=alert(1)><!--"


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on(
        "request", lambda request: request.is_navigation_request() or trouble.append(request.url)
    )

    def show(cells, address="", width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        (tmp_path / "page.html").write_text(to_html(cells), "utf-8")
        page.goto((tmp_path / "page.html").as_uri() + address)
        return page

    yield show
    page.close()
    assert trouble == []


def labels(page):
    return page.locator("#matrix tbody > tr > th[scope=row]").all_text_contents()


def headings(page):
    return page.locator("#matrix > thead th").all_text_contents()[1:]


def view(page):
    # `page.url` learns of a change through an event, which may come after the key's press returns.
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def controls(page):
    ticked = page.locator("input:checked").evaluate_all("boxes => boxes.map(box => box.value)")
    return page.input_value("#search"), page.input_value("#backend"), ticked


def is_in_sight(locator):
    """Whether both of its ends are in the window, with nothing over them."""
    return locator.evaluate("""found => {
        const { left, right, top, height } = found.getBoundingClientRect();
        const y = top + Math.min(height / 2, 10);
        return [left + 3, right - 3].every(x => found.contains(document.elementFromPoint(x, y)));
    }""")


def test_failures_first_filters_and_details_by_keyboard(show):
    wrong = failed_cell(f"t.py::z{MARKUP}", stage="compare", message=MARKUP, operator=MARKUP)
    output = OutputResult(MARKUP, "example", 0.5, 0.4, 4000.0, 1, 4, ("00", "09"))
    wrong = dataclasses.replace(wrong, outputs=(output,), seconds={"run": 1.5})
    page = show(
        [make_cell("t.py::a"), wrong, make_cell("t.py::a", "tvm", "built", cannot_run=MARKUP)]
    )
    assert labels(page) == [f"z{MARKUP}", "a"]
    page.locator("input[name=status]").last.focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    details = page.locator(".details")
    for text in (MARKUP, "4e+03", "1 of 4", "run 1.50 s"):
        assert text in details.inner_text()
    pixels = "c => [0, 1].map(x => c.getContext('2d').getImageData(x, 1, 1, 1).data[1])"
    within, beyond = details.locator("canvas").evaluate(pixels)
    assert within == 255 > 100 > beyond
    assert page.locator("img").count() == 0
    page.keyboard.press("Escape")
    assert details.count() == 0
    assert MARKUP in page.locator("#blockers").inner_text()
    page.locator("input[value=pass]").check()
    assert labels(page) == ["a"]
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light


def test_arrows_move_between_cells_and_tab_leaves_the_table(show):
    page = show([*shard("a", 3), *shard("b", 2)])
    page.locator("#key summary").focus()
    for key in ("Tab", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert view(page) == {"model": "test_all.py::test_model[1]", "on": "b 1.0 torch 2.13.0"}
    for key in ("Tab", "Enter"):  # the panel's own button closes it
        page.keyboard.press(key)
    assert (view(page), page.locator(".details").count()) == ({}, 0)
    assert page.locator(".chip:focus").count() == 1
    page.keyboard.press("Tab")
    assert page.locator("#matrix :focus").count() == 0
    page.keyboard.type("/[2]")
    assert labels(page) == ["test_model[2]"]


def test_ten_thousand_cells(show):
    starred = make_cell("t.py::star", "a", unchecked=("a branch",), runtime="a")
    cells = [cell for backend in "abcd" for cell in shard(backend, 2500)]
    page = show([*cells, dataclasses.replace(starred, runtime_version="1.0")])
    assert len(labels(page)) == 200
    assert page.inner_text("#unseen") == "2301 more models, with 200 fail, 1 pass*."
    page.locator("#more").click()
    assert (len(labels(page)), labels(page)[250]) == (400, "star")
    page.locator("#search").fill("test_model")
    assert page.inner_text("#shown") == "10000 cells in 2500 of 2501 models."
    page.locator("#search").fill("[2499]")
    assert labels(page) == ["test_model[2499]"]
    page.goto(page.url.partition("#")[0] + "#model=test_all.py::test_model[299]&on=c")
    assert is_in_sight(page.locator(".panel h2", has_text="test_model[299] on c"))


@pytest.mark.parametrize("width", [1280, 1920])
def test_every_column_is_in_sight_on_a_desktop(show, width):
    page = show(large_suite(), width=width)
    page.locator(".model").last.scroll_into_view_if_needed()
    assert [is_in_sight(th) for th in page.locator("#matrix > thead th").all()] == [True] * 7
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(("width", "more_columns"), [(390, 0), (1280, 0), (1280, 8)])
def test_names_headings_and_details_stay_in_sight(show, width, more_columns):
    cells = large_suite()
    cells += [dataclasses.replace(cells[0], backend=f"b{n}") for n in range(more_columns)]
    page = show(cells, width=width)
    row = page.locator(".model", has_text=LONG_OPERATOR).last
    row.locator("button").last.click()
    last_heading = page.locator("#matrix > thead th").last
    for part in (row.locator("th"), row.locator("button").last, last_heading):
        assert is_in_sight(part)
    assert is_in_sight(page.locator(".panel pre"))
    assert page.locator(".panel").evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    page.keyboard.press("End")
    assert is_in_sight(last_heading)
    assert is_in_sight(page.locator(".model > th").last)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [390, 1280])
def test_view_survives_reload_and_back(show, width):
    page = show(large_suite(), width=width)
    page.select_option("#backend", "tvm")
    page.check("input[value=fail]")
    assert (headings(page), len(labels(page))) == (["tvm 0.27.0"], 16)
    assert page.inner_text("label.fail").strip() == "16 fail"
    assert page.inner_text("#shown") == "16 cells (fail) in 16 of 182 models."
    page.locator("#search").press_sequentially("bert")
    page.locator(".model button").first.click()
    model = "tests/test_zoo.py::test_bert[size49-dynamo]"
    filters = {"find": "bert", "backend": "tvm", "status": "fail"}
    assert view(page) == {**filters, "model": model, "on": "tvm 0.27.0 torch 2.13.0"}
    page.reload()
    assert (controls(page), len(labels(page))) == (("bert", "tvm", ["fail"]), 2)
    assert is_in_sight(page.locator(".panel h2", has_text=model))
    page.go_back()
    assert (view(page), page.locator(".panel").count()) == (filters, 0)
    page.go_back()  # over the whole word
    assert (controls(page), len(labels(page))) == (("", "tvm", ["fail"]), 16)
    page.goto("about:blank")
    page.go_back()
    assert (controls(page), len(labels(page))) == (("", "tvm", ["fail"]), 16)
    page.click("#clear")
    assert (controls(page), len(labels(page)), view(page)) == (("", "", []), 182, {})


@pytest.mark.parametrize("width", [390, 1280])
def test_links_to_the_blocking_operators_and_from_them(show, width):
    page = show(large_suite(), "#status=gap", width)
    page.get_by_role("link", name="What would unblock the most").click()
    assert is_in_sight(page.locator("#operators h2"))
    assert view(page) == {"status": "gap", "section": "operators"}
    resize = page.locator("#blockers tr", has_text="Resize")
    assert resize.inner_text().split() == ["Resize", "tvm", "8"]
    resize.locator("a").click()
    assert (controls(page), len(labels(page))) == (("op:Resize", "", []), 8)
    assert is_in_sight(page.locator("#search"))
    page.go_back()
    assert controls(page) == ("", "", ["gap"])
    assert is_in_sight(page.locator("#operators h2"))


def test_search_goes_by_words(show):
    page = show(
        [
            make_cell("t.py::bert"),
            failed_cell("t.py::bert", "tvm", message="cannot import"),
            failed_cell("t.py::unet", "tvm", message="cannot import", operator="GatherND"),
        ]
    )
    for words, expected in {
        " bert": ["bert"],
        "BERT  tvm": ["bert"],
        "import tvm": ["bert", "unet"],
        "ort": ["bert"],
        "gather": ["unet"],
        "op:gather": [],
    }.items():
        page.fill("#search", words)
        assert labels(page) == expected, words


def test_links_name_a_backend_or_one_of_its_versions(show):
    assert headings(show(large_suite(), "#backend=ort")) == ["ort 1.20.1", "ort 1.32.0"]
    assert headings(show(large_suite(), "#backend=ort+1.20.1")) == ["ort 1.20.1"]
    page = show(large_suite(), "#backend=gone&model=%3Cb%3E%&on=tvm")
    assert "the backend gone and <b>% on tvm" in page.inner_text("#stale")
    assert len(labels(page)) == len({cell.model for cell in large_suite()})


def test_stars_have_their_own_filter_colour_and_key(show):
    page = show(large_suite())
    colour = "chip => getComputedStyle(chip).backgroundColor"
    chips = (page.locator(f".model .{style}").first for style in ("starred", "pass", "gap"))
    assert len({chip.evaluate(colour) for chip in chips}) == 3
    page.get_by_label("14 pass*").check()
    page.reload()
    assert len(labels(page)) == 3
    page.locator(".model .starred").first.click()
    assert "Unchecked: the branch at model.py:41" in page.inner_text(".panel")
    page.click("#key summary")
    assert {"pass*", "gap", "built", "ran", "3e-07"} <= set(page.inner_text("#key").split())


def test_metrics_transform_and_latency(show):
    page = show(large_suite(), "#find=size13-&backend=openvino")
    assert page.inner_text(".model .tag") == "int8"
    page.get_by_role("button", name="pass top-1 96% 2.0 ms, 3.5x").click()
    text = " ".join(page.inner_text(".panel").split())
    for part in ("transform int8", "top-1 y 96.2% 95%", "cosine y 0.9991", "2.0 ms 3.0 ms 7.0 ms"):
        assert part in text
    assert "latency" not in show([make_cell()]).locator("main").text_content().lower()


def test_plots_of_steps_and_layers(show):
    cell = dataclasses.replace(failed_cell("m"), outputs=drifting(), diagnosis=overflowing())
    page = show([cell], "#model=m&on=ort", 390)
    steps, layers = page.locator(".plotted").all()
    assert "First over the limit at step 201" in steps.inner_text()
    rises = steps.locator("path").evaluate_all("all => all.map(path => path.getBBox().height)")
    assert len(rises) == 4
    assert rises[-1] > 2 * rises[0] > 0  # the worst is drawn last, over the others
    assert layers.locator(".kept circle").count() == 3
    assert layers.locator("tr", has_text="float32").count() == 3
    assert "step=300 (worst of 300 steps, 100 over the limit)" in page.inner_text("tr.over")
    assert page.locator(".panel").evaluate("panel => panel.scrollWidth <= panel.clientWidth")


def test_plots_take_any_name_and_errors_that_are_zero_or_not_finite(show):
    errors = {"example": 0.0, "step=1": 0.0, "step=3": None}
    cell = dataclasses.replace(
        failed_cell("m"),
        outputs=tuple(result(error, probe, MARKUP) for probe, error in errors.items()),
        diagnosis=Diagnosis(layers=(LayerError(MARKUP, MARKUP, MARKUP, 0.0),), keep=(MARKUP,)),
        metrics=(Metric(MARKUP, MARKUP, 0.5, 0.9),),
        transform=MARKUP,
    )
    page = show([cell], "#model=m&on=ort")
    assert {"0", "inf/NaN"} <= set(page.locator(".plot text").all_text_contents())
    assert (page.inner_text(".legend"), page.locator("img").count()) == (MARKUP, 0)


def focused(page):
    return page.evaluate("""() => {
        const { row, column } = places.get(document.activeElement);
        return `${row.label} ${column.name}`;
    }""")


@pytest.mark.parametrize(("width", "address"), [(1280, ""), (390, ""), (390, "#status=fail")])
def test_arrows_reach_every_cell_of_a_merged_report(show, width, address):
    cells = [cell for cell in merged(8) if cell.status == "fail" or not address]
    page = show(merged(8), address, width)
    page.locator("#key summary").focus()
    while not page.locator(".chip:focus").count():
        page.keyboard.press("Tab")
    reached = set()
    for _ in labels(page):
        for key in ["ArrowLeft"] * 2 + ["ArrowRight"] * 2:
            reached.add(focused(page))
            page.keyboard.press(key)
        reached.add(focused(page))
        assert is_in_sight(page.locator(".chip:focus"))
        page.keyboard.press("ArrowDown")
    assert reached == {f"{cell.model[6:]} {cell.backend}" for cell in cells}


def test_arrows_return_to_their_column_and_pass_the_last_drawn_row(show):
    page = show([*shard("a", 202), *(c for c in shard("b", 202) if "[10]" not in c.model)])
    page.locator(".model button").nth(1).focus()
    visited = []
    for key in ("ArrowDown", "ArrowDown", "End", "ArrowDown"):
        page.keyboard.press(key)
        visited.append(focused(page).removeprefix("test_model"))
    assert visited == ["[10] a", "[20] b", "[198] b", "[199] b"]


def test_on_a_phone_a_filter_shows_its_matches_and_no_other_cell(show):
    page = show(merged(8), width=390)
    assert page.locator(".model > th").first.get_attribute("data-red").endswith("trt")
    page.check("input[value=fail]")
    chips = page.locator(".model .chip:visible, .model .absent:visible").all()
    texts = [chip.inner_text() for chip in chips]
    assert [(text[:3], "FAIL load" in text) for text in texts] == [("trt", True), ("tvm", True)] * 2
    assert all(map(is_in_sight, chips))
    chips[1].click()
    assert is_in_sight(page.locator(".panel h2", has_text="on tvm"))
    page.set_viewport_size({"width": 1280, "height": 800})
    page.locator("#matrix:not(.listed) .panel").wait_for()
    assert len(headings(page)) == 4  # the fifth has no cell in these rows


@pytest.mark.parametrize("width", [390, 1280])
def test_a_new_filter_starts_at_the_top_and_back_returns(show, width):
    page = show(merged(260), width=width)
    page.click("#more")
    place = "[scrollY, scroller.scrollTop, scroller.scrollLeft]"
    page.locator(".model").nth(230).locator("button").last.scroll_into_view_if_needed()
    before = page.evaluate(place)
    page.locator("input[value=pass]").evaluate("box => box.click()")
    assert page.evaluate(place)[1:] == [0, 0]
    page.go_back()
    assert (page.evaluate(place), max(before) > 5000) == (before, True)


def test_search_reads_findings_and_not_advice(show):
    diagnosed = Diagnosis("backend", op_type="If", module="decoder.gate")
    page = show(
        [
            failed_cell("t.py::test_classifier", stage="compare", message="3 of 4 differ"),
            dataclasses.replace(failed_cell("t.py::test_branch"), diagnosis=diagnosed),
            failed_cell("t.py::test_known", status="gap"),
            make_cell("t.py::test_own_half"),
            make_cell("t.py::test_grown_half"),
            make_cell("t.py::test_export", "own"),
            make_cell("t.py::test_old", "ort==1.17.3"),
        ]
    )
    assert "(If)" in page.inner_text(".model:has-text('test_branch') button")
    for words, expected in {
        "gap": ["test_known"],
        "If": ["test_branch"],
        "decoder.gate": ["test_branch"],
        "differ": ["test_classifier"],
        "own half": ["test_own_half"],
        "own": ["test_export", "test_own_half"],
        "ort old": ["test_old"],
        "ort export": [],
        "(if) \\ [": [],
    }.items():
        page.fill("#search", words)
        assert labels(page) == expected, words


def test_error_pictures_have_a_scale_and_show_in_the_dark(show):
    output = OutputResult("y", "example", 0.5, 0.4, 4000.0, 2, 3, ("019",))
    page = show([dataclasses.replace(failed_cell("m"), outputs=(output,))], "#model=m&on=ort")
    assert {"within the limit", "100x"} < set(page.locator(".scale span").all_text_contents())
    page.emulate_media(color_scheme="dark")
    brightness = """x => Math.max(...document.querySelector("canvas").getContext("2d")
        .getImageData(x, 0, 1, 1).data.slice(0, 3))"""
    page.wait_for_function(f"() => ({brightness})(0) < 60")
    assert 180 < page.evaluate(brightness, 1) < page.evaluate(brightness, 2)


def test_fixed_and_ran_cells_and_their_latency(show):
    mended = make_cell("t.py::mended", status="fixed", message="the gap 'no LSTM' did not occur")
    own = make_cell("t.py::own", status="ran", latency=Latency(4.2e-4, 1.5, None))
    page = show([make_cell("t.py::fine", latency=Latency(2e-3, 3e-3, 1e-3)), own, mended])
    assert labels(page) == ["mended", "own", "fine"]
    chips = [" ".join(text.split()) for text in page.locator(".model .chip").all_inner_texts()]
    assert chips == ["! FIXED", "\N{CHECK MARK} ran 420 us", "\N{CHECK MARK} pass 2.0 ms, 0.5x"]
    colour = "chip => getComputedStyle(chip).color"
    fixed, ran, passed = (chip.evaluate(colour) for chip in page.locator(".model .chip").all())
    assert fixed != ran == passed
    page.get_by_label("1 fixed").check()
    page.click(".model .chip")
    assert (labels(page), "'no LSTM' did not occur" in page.inner_text(".panel")) == (
        ["mended"],
        True,
    )
    page.click("#clear")
    page.get_by_label("1 ran").check()
    page.click(".model .chip")
    assert page.locator(".panel td").all_text_contents() == ["420 us", "1.5 s", ""]
    assert "the speed-up over eager torch" in page.text_content("#key")


def test_an_output_says_what_judged_it(show, check):
    def flipped(x):
        return -x.tanh() if torch.jit.is_tracing() else x.tanh(), x.sin()

    tolerances = [Tolerance(min_cosine=0.99, axis=-1, min_agreement=0.9, output="output_0")]
    cell = check(flipped, torch.randn(8, 8), exporter=TS, tolerances=tolerances, auto_probes=False)
    cell = dataclasses.replace(
        cell, model="m", metrics=(*cell.metrics, Metric("headroom", None, 9))
    )
    page = show([cell], "#model=m&on=ort")
    outputs = page.locator("section", has=page.get_by_text("judged by"))
    assert outputs.locator("td:last-child").all_text_contents() == [
        "top-1 and cosine",
        "elements: 0 of 64 over the limit",
    ]
    assert outputs.locator(".over td:first-child").all_text_contents() == ["output_0"]
    assert "A probe is" in outputs.inner_text()
    for place in (".panel", "#key"):
        terms = page.locator(f"{place} dt").all_text_contents()
        assert {"top-1", "cosine", "headroom"} <= set(terms)


def test_remedies_and_goals(show):
    remedies = (
        Remedy("opset=23", False),
        Remedy("exporter=other", True, what="rewrite it", has_code=True),
        Remedy(f"exporter={MARKUP}", True, "5 more nodes", "decompose it", True, True, error=6e-7),
    )
    goals = (
        *(Goal(f"size {n}") for n in range(50)),
        Goal("length at 513", GoalState.RULED_OUT, MARKUP),
        Goal("the branch at m.py:4", GoalState.UNMET, "no probe took it"),
    )
    cell = dataclasses.replace(
        failed_cell("t.py::m"), remedies=remedies, goals=goals, diagnosis=Diagnosis(artifacts="at")
    )
    page = show([cell], "#model=t.py::m&on=ort", 390)
    best, other = (" ".join(text.split()) for text in page.locator(".remedy").all_inner_texts())
    for part in ("decompose it: passes on ort (6e-07)", "5 more nodes", MARKUP, "at/remedy.py"):
        assert part in best
    assert other == "Also works: rewrite it: passes on ort"  # its code was not kept
    text = page.inner_text(".panel")
    assert [text.count(part) for part in ("decompose it", "opset=23", "if known:")] == [1, 1, 1]
    summaries = page.locator(".goals summary")
    assert summaries.all_text_contents() == ["1 unmet", "1 ruled out", "50 met"]
    assert (f"length at 513: {MARKUP}" in text, "size 7" in text) == (True, False)
    summaries.last.click()
    assert "size 39\nand 10 more" in page.inner_text(".goals")
    assert page.locator(".panel").evaluate("panel => panel.scrollWidth <= panel.clientWidth")


def copied(page, button):
    """What pressing this button puts on the clipboard."""
    button.click()
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("textarea").last.press("ControlOrMeta+V")
    return page.locator("textarea").last.input_value()


def test_each_line_of_a_remedy_says_where_it_goes(show):
    change = "@torch.no_grad()\nmodel.float()\nexporter=export\nopset=18"
    remedy = Remedy(change, True, None, "mend it", True, True, code=CODE + f"# {MARKUP}\n")
    page = show([dataclasses.replace(failed_cell("t.py::m"), remedies=(remedy,))])
    page.get_by_role("button", name="remedy").click()
    assert [copied(page, button) for button in page.locator(".copy").all()] == [
        "from remedy import export",
        *change.split("\n", 2),
        remedy.code,
    ]
    assert len(set(page.locator(".remedy p:has(+ .code)").all_text_contents())) == 5


def ranking(page, name):
    return [row.split("\t") for row in page.locator(f"#{name} tr").all_inner_texts()[1:]]


def test_remedies_and_operators_are_ranked_by_models_on_the_chosen_backend(show):
    page = show(many_releases())
    static = ["give the backend static_shapes=True", "tvm", " 16"]  # on both of its releases
    assert ranking(page, "remedies") == [static, ["do not optimise", "ort", " 5"]]
    assert [name for name, *_ in ranking(page, "blockers")] == ["Expand", "Pow", "ScatterElements"]
    page.select_option("#backend", "tvm")
    assert ranking(page, "remedies") == [static]
    assert ranking(page, "blockers") == [["Expand", "tvm", " 16"], ["ScatterElements", "tvm", " 4"]]
    page.click("#remedies a")
    assert (page.input_value("#backend"), len(labels(page))) == ("tvm", 16)
    page.click("#clear")
    for words, count in {"remedy": 21, "remedy:": 21, "optimise": 5, "remedy:give": 16}.items():
        page.fill("#search", words)
        assert len(labels(page)) == count, words


def test_eleven_columns_fit_with_releases_in_order_and_no_figure_cut(show):
    page = show(many_releases())
    ort = ["ort==1.9.0 ", "ort==1.17.3 ", "ort 1.20.1", "ort 1.32.0"]
    skipped = ["openvino not available", "ort-cuda not available"]
    assert (headings(page)[:4], headings(page)[-2:]) == (ort, skipped)
    assert [is_in_sight(th) for th in page.locator("#matrix > thead th").all()] == [True] * 12
    is_cut = "all => all.some(e => e.scrollWidth > e.clientWidth)"
    assert not page.locator(".model .chip > *").evaluate_all(is_cut)
    lines = "all => all.map(e => e.getClientRects().length)"
    assert set(page.get_by_text("5e-06", exact=True).evaluate_all(lines)) == {1}
    page.select_option("#backend", label="ort, all 4 columns")
    assert (headings(page), page.inner_text("label.fail").strip()) == (ort, "10 fail")
    page.select_option("#backend", label="ort 1.32.0")
    assert (headings(page), page.input_value("#backend")) == (ort[3:], view(page)["backend"])
    page.select_option("#backend", "")
    page.fill("#search", "op:Expand")
    assert len(headings(page)) == 7  # the others have no result in these rows


def test_a_link_opens_its_cell_whichever_other_columns_there_are(show):
    def on(backend, version, torch="2.13.0"):
        environment = dataclasses.replace(make_cell().environment, packages={"torch": torch})
        return make_cell("t.py::m", backend, runtime_version=version, environment=environment)

    own, others = on("ort", "1.20.1"), [on("ort", "1.32.0"), on("ort==1.17.3", "1.17.3")]
    reports = [[own], [own, *others], [own, on("ort", "1.20.1", "2.14.0"), *others]]
    for written in reports:
        page = show(written, "#")
        page.reload()
        page.locator(".model button").nth(int(written != [own])).click()
        link = "#" + urlsplit(page.evaluate("location.href")).fragment
        for read in reports:
            show(read, link).reload()
            title = page.inner_text(".panel h2")
            assert ("1.20.1" in title, "2.14" in title, page.is_visible("#stale")) == (1, 0, 0)
    show(others, link).reload()
    assert ("1.32.0" in page.inner_text(".panel h2"), page.is_visible("#stale")) == (True, True)


def test_search_finds_what_a_failure_says_of_itself(show):
    found = Diagnosis("exporter", module="norm", module_class="RmsNorm")
    late = dataclasses.replace(failed_cell("t.py::late", stage="run"), cause=Cause.MISMATCH)
    changed = make_cell("t.py::changed", warnings=("the opset went from 18 to 20",))
    diagnosed = dataclasses.replace(failed_cell("t.py::norm"), diagnosis=found)
    page = show([diagnosed, late, changed])
    for words, expected in {
        "late on ort 1.32.0: mismatch at stage run": ["late"],
        "mismatch": ["late"],
        "the exporter": ["norm"],
        "RmsNorm": ["norm"],
        "not diagnosed": ["late"],
        "opset went": ["changed"],
    }.items():
        page.fill("#search", words)
        assert labels(page) == expected, words


def test_interface_options_and_placement(show):
    tensors = (TensorInfo(MARKUP, "float32", ("batch", 4)),), (TensorInfo("y", "int64", ()),)
    encoder = Interface(*tensors, {"ai.onnx": 18}, 9)
    cell = make_cell(
        "m",
        interface=Interface(*tensors, {"ai.onnx": 20}, 10, earlier={"encoder": encoder}),
        options={"static_shapes": True},
        placement={"CUDAExecutionProvider": 40, "CPUExecutionProvider": 2},
    )
    page = show([cell], "#model=m&on=ort")
    assert "static_shapes=True" in page.inner_text(".model button")
    page.get_by_text("Interface").click()
    text = " ".join(page.inner_text(".panel").split())
    for part in (f"{MARKUP} float32[batch,4]", "encoder: IR version 9", "CPUExecutionProvider 2"):
        assert part in text


def test_a_remedy_can_be_applied_from_the_page_alone(show, check, tmp_path):
    arguments = {"args": torch.randn(1, 2, 3), "auto_probes": False}
    # The exporter's translation wants a batch and heads.
    model = module(lambda self, x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    with open_resources(diagnose_seconds=300) as resources:  # whose artifacts end with it
        cell = dataclasses.replace(check(model, **arguments, resources=resources), model="t.py::m")
    page = show([cell], "#model=t.py::m&on=ort")
    *imports, keywords, code = (copied(page, b) for b in page.locator(".best .copy").all())
    (tmp_path / "remedy.py").write_text(code)
    assert [part in page.inner_text(".panel") for part in ("/remedy.py", "onnx_gap")] == [0, 1]
    assert [cell.status, imports] == ["fail", ["from remedy import export"]]
    names = runpy.run_path(str(tmp_path / "remedy.py"))
    arguments |= eval(f"dict({keywords})", names)
    assert check(model, **arguments).status == "pass"


def test_a_probe_that_a_metric_leaves_out_is_not_said_to_be_judged_by_it(show, check):
    def tanh(x):
        return x.tanh() * 1.001 if torch.jit.is_tracing() else x.tanh()

    x, tolerances = torch.randn(2, 8), [Tolerance(min_cosine=0.99, axis=-1)]
    cell = check(tanh, x, exporter=TS, tolerances=tolerances, data=[x + 1])
    page = show([dataclasses.replace(cell, model="m")], "#model=m&on=ort")
    rows = page.locator("section", has=page.get_by_text("judged by")).locator("tr:has(td)")
    judged = {row.split("\t")[1]: row.split("\t")[-1] for row in rows.all_inner_texts()}
    assert {probe for probe in judged if judged[probe] == "cosine"} == {"example", "data[0]"}
    assert len(judged) > 2
