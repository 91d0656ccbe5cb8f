"""Renews the README's picture from a JSON report: python -m benchmarks.picture report.json"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_onnxcompat.report.html import to_html
from pytest_onnxcompat.report.json_report import read_report

PICTURE = Path(__file__).parents[1] / "docs/report.png"
WIDTH, TALLEST = 1280, 1600


def photograph(report, view, picture):
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder, "report.html")
        file.write_text(to_html(read_report(report)), "utf-8")
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_viewport_size({"width": WIDTH, "height": TALLEST})
        page.goto(f"{file.as_uri()}#{view.removeprefix('#')}")
        failures = page.locator(".model .fail")
        if failures.count() and not page.locator(".panel").count():
            failures.first.click()
        page.mouse.move(0, 0)
        page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
        matrix = page.locator("#matrix").bounding_box()
        height = min(TALLEST, matrix["y"] + matrix["height"] + 16)
        page.screenshot(path=picture, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--view", default="", help="what follows # in the page's address")
    parser.add_argument("--output", type=Path, default=PICTURE)
    options = parser.parse_args()
    photograph(options.report, options.view, options.output)
