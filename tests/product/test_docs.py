"""The manual's examples run, name only flags that exist, and link to what is there."""

import functools
import re

import pytest
from harness import tailrace
from manual import PAGES, Reader, examples, prose

RUNNABLE = [page for page in PAGES if not all(example.is_excused for example in examples(page))]


def name_of(page):
    return page.stem


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    with Reader(tmp_path, monkeypatch) as reader:
        for example in examples(page):
            if not example.is_excused:
                reader.follow(example)


@functools.cache
def flags_of(command):
    result = tailrace(command, "--help")
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"--[a-z][\w-]*", result.stdout))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_have_the_flags_that_examples_give_them(page):
    shell = "\n".join(example.code for example in examples(page) if example.language == "sh")
    for command, arguments in re.findall(r"(?:^|[ (])tailrace ([a-z]+)\b([^|&;#)\n]*)", shell, re.M):
        assert set(re.findall(r" (--[a-z][\w-]*)", arguments)) <= flags_of(command), f"tailrace {command}{arguments}"


def anchors_of(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
