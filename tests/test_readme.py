"""What the README shows is what happens."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server_process import ServerProcess

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_the_plan_is_real_output():
    command, _, shown = blocks("console")[0].partition("\n")
    assert python("-m", "tonnage", *command.split()[2:], cwd=ROOT) == shown


def test_the_doctor_explains_the_example():
    (command,) = re.findall(r"`(tonnage doctor .*?)`", README)
    assert "tonnage serve" in python("-m", "tonnage", *command.split()[1:], cwd=ROOT)


@pytest.mark.slow
def test_the_client_gets_an_answer():
    with ServerProcess("HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        assert "Paris" in python("-c", blocks("python")[0].replace(":8000", f":{server.client().port}"))


@pytest.mark.slow
def test_the_script_runs():
    assert "Paris" in python("-c", blocks("python")[1])


def test_every_source_file_that_the_manual_names_exists():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    paths = set(re.findall(r"`([\w/]+/\w+\.(?:py|cpp|h))`", manual))
    assert len(paths) > 30
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "src/tonnage" / path).exists())] == []


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    index = README.partition("## Manual")[2]
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in index] == []
