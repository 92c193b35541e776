"""What the manual names must exist, and it must name every option."""

import ast
import re
from pathlib import Path

import pytest
import typer

from kvtransfer_services.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def sources(*folders):
    return [path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py")]


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_files_that_a_newcomer_is_sent_to_exist():
    text = page("architecture") + (ROOT / "CONTRIBUTING.md").read_text()
    roots = ROOT, ROOT / "kvtransfer", ROOT / "services" / "kvtransfer_services"
    named = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert len(named) > 30
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.M))
    assert listed == {path.name for path in ROOT.glob("docs/*.md")}


def test_the_reference_has_every_option_with_its_default():
    commands, described = typer.main.get_command(app).commands, {}
    for names, default, *_ in rows(page("configuration")):
        described |= dict.fromkeys(re.findall(r"--[\w-]+", names), default.strip("`"))
    daemons = [commands[name].params for name in ("router", "prefill", "decode", "store")]
    options = [option for options in daemons for option in options]
    assert described.keys() == {each.opts[0] for each in (*options, *commands["up"].params)}
    for option in options:
        if default := option.default:
            assert described[option.opts[0]].split()[0] == str(default).removesuffix(".0")


def test_every_message_to_troubleshoot_is_one_of_ours():
    nodes = (
        node for text in sources("kvtransfer", "services") for node in ast.walk(ast.parse(text))
    )
    said = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = [cells[0].strip("`") for cells in rows(page("troubleshooting")) if "`" in cells[0]]
    assert len(quoted) > 20 and [message for message in quoted if message not in said] == []


def test_every_failure_from_the_field_has_its_test():
    tests = set(re.findall(r"def test_(\w+)", "\n".join(sources("tests"))))
    _, *scenarios = rows(page("reliability").partition("## Failures from the field")[2])
    assert len(scenarios) == 41
    for _, named in scenarios:
        assert set() < set(re.findall(r"`(\w+)`", named)) <= tests, named
