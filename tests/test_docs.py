"""The examples in the docs, run as their readers would run them."""

import re
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import pytest_onnxcompat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def blocks(page, language):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info == language]


def run_transcript(project, page, file):
    """Run a page's test with the command that it shows. Returns the lines shown and printed."""
    [source], [transcript] = blocks(page, "python"), blocks(page, "console")
    (project.path / file).write_text(source)
    command, *shown = transcript.splitlines()
    result = project.run(*command.removeprefix("$ pytest").split(), "--onnx-diagnose=auto")
    return list(map(without_floats, shown)), list(map(without_floats, result.outlines))


def without_floats(line):
    """The last digits depend on the processor."""
    return re.sub(r"(?<![\d.])(\d(\.\d+)?e-\d+|\d+\.\d{4,})", "#", line).rstrip()


def missing(shown, printed):
    """The lines of an excerpt that were not printed, or not in its order."""
    rest = iter(printed)
    return [line for line in shown if line not in rest]


@pytest.mark.slow
def test_getting_started_from_the_first_test_to_the_remedy(project):
    page, statuses = "docs/getting-started.md", []
    for source, transcript in zip(blocks(page, "python"), blocks(page, "console"), strict=True):
        (project.path / source.splitlines()[0].removeprefix("# ")).write_text(source)
        for copied in re.findall(r"^\$ cp (\S+) \.$", transcript, re.MULTILINE):
            shutil.copy(copied, project.path)
        command, *shown = transcript.partition("$ pytest")[2].splitlines()
        result = project.run(*command.split(), "--onnx-diagnose=auto")
        assert missing(map(without_floats, shown), map(without_floats, result.outlines)) == []
        statuses += result.statuses.values()
    assert statuses == ["pass", "fail compare", "pass"]


@pytest.mark.slow
def test_readme_prints_what_it_shows(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shown, printed = run_transcript(project, "README.md", "test_models.py")
    assert missing(shown, printed) == []


@pytest.mark.slow
def test_diagnosis_prints_what_it_shows(project):
    shown, printed = run_transcript(project, "docs/diagnosis.md", "test_thumbnails.py")
    start = printed.index(shown[0])
    assert printed[start : start + len(shown)] == shown


@pytest.mark.slow
def test_other_examples_pass(project):
    sources = {
        page.stem.replace("-", "_"): "\n".join(blocks(page, "python"))
        for page in PAGES
        if page.stem not in ("README", "diagnosis", "getting-started")
    }
    project.pytester.makeconftest(blocks("docs/backends.md", "python")[0])
    project.pytester.makepyfile(**{f"test_{name}": code for name, code in sources.items() if code})
    result = project.run("--onnx-backends=ort")
    assert result.ret == 0
    assert len(result.cells) == sum(code.count("def test_") for code in sources.values())
    assert set(result.statuses.values()) == {"pass", "ran"}


@pytest.mark.slow
def test_opencv_example(project):
    shutil.copytree(ROOT / "docs/examples/opencv", project.path, dirs_exist_ok=True)
    project.tests("""
        def test_wrong_export(onnx_compat):
            quick(onnx_compat, lambda a, b: a // b, (torch.tensor([-7, 7]), torch.tensor([2, 2])))
    """)
    result = project.run("--onnx-backends=opencv")
    assert result.statuses == {
        ("test_cnn", "opencv"): "pass",
        ("test_wrong_export", "opencv"): "fail compare",
    }
    assert result.cells["test_cnn", "opencv"]["runtime"].startswith("opencv")


def test_reference_has_every_public_name(project):
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    options = set(re.findall(r"--onnx-[a-z-]+(?=[=\s])", project.run("--help").stdout.str()))
    assert options == set(re.findall(r"--onnx-[a-z-]+", reference))
    assert [name for name in pytest_onnxcompat.__all__ if f"`{name}`" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(file):
        found = tokens(file)
        headings = [found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open"]
        return [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]

    for link in (child for token in tokens(page) for child in token.children or ()):
        if target := link.attrs.get("href") or link.attrs.get("src"):
            path, _, anchor = target.partition("#")
            file = page.parent / path if path else page
            assert file.exists()
            assert not anchor or anchor in anchors(file)
