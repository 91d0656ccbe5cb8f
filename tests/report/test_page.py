"""The HTML report in a real browser."""

import dataclasses
import shutil
from urllib.parse import parse_qsl, urlsplit

import pytest

from pytest_onnxcompat.core.result import Diagnosis, LayerError, Metric, OutputResult
from pytest_onnxcompat.report.html import to_html
from tests.helpers import failed_cell, make_cell, shard
from tests.report.samples import LONG_OPERATOR, drifting, large_suite, overflowing, result

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")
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
    return dict(parse_qsl(urlsplit(page.url).fragment))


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
    for key in ("Tab", "ArrowRight", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert view(page) == {"model": "test_all.py::test_model[1]", "on": "b"}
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
    assert view(page) == {**filters, "model": model, "on": "tvm"}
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
    page.get_by_role("link", name="Blocking operators").click()
    assert is_in_sight(page.locator("#operators h2"))
    assert view(page) == {"status": "gap", "section": "operators"}
    resize = page.locator("#blockers tr", has_text="Resize")
    assert resize.inner_text().split() == ["Resize", "tvm", "0.27.0", "8"]
    resize.locator("a").click()
    assert (controls(page), len(labels(page))) == (("op:Resize", "tvm", []), 8)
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
