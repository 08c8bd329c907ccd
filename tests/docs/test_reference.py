"""The manual against the source. Settings, metrics and errors are checked beside their tests."""

import argparse
import re
from importlib import import_module

import pytest

import cacheproxy
from cacheproxy._cli import COMMANDS
from tests.support.programs import ROOT

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
MANUAL = "\n".join(PAGES.values())
FLAG = r"(?<![\w-])--[a-z][\w-]*"


def flags_of(command):
    parser = argparse.ArgumentParser()
    import_module(f"cacheproxy._cli.{command}").configure(parser)
    options = re.findall(r"^  (-.*?)(?:  |$)", parser.format_help(), re.MULTILINE)
    return [re.findall(r"(?<![\w-])--?[a-z][\w-]*", option) for option in options]


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    for target in re.findall(r"\]\((?!https?:)(\S+?)\)", PAGES[page]):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(PAGES[path]))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {path for path, _ in links_of(readme)} == {readme}


def test_the_manual_stays_short():
    assert len(MANUAL.split()) < 22_000


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_each_command_and_its_flags(command):
    assert f"cacheproxy {command}" in MANUAL
    named = {"--help", *re.findall(r"(?<![\w-])--?[a-z][\w-]*", MANUAL)}
    assert not [spellings for spellings in flags_of(command) if named.isdisjoint(spellings)]


def test_each_flag_that_the_manual_gives_a_command_exists():
    uses = re.findall(rf"cacheproxy ({'|'.join(COMMANDS)})\b((?:\\\n|[^`\n#|])*)", MANUAL)
    unknown = [
        f"{command} {flag}"
        for command, arguments in uses
        for flag in re.findall(FLAG, arguments.partition(" -- ")[0])
        if not any(flag in spellings for spellings in flags_of(command))
    ]
    assert uses
    assert not unknown


@pytest.mark.parametrize("kind", [cacheproxy.Client, cacheproxy.Job, cacheproxy.Stream])
def test_the_clients_page_has_each_public_member(kind):
    page = PAGES[ROOT / "docs" / "client.md"]
    members = [name for name in vars(kind) if not name.startswith("_")]
    assert members
    assert not [name for name in members if not re.search(rf"[`.]{name}\b", page)]


def test_each_call_on_a_client_in_the_manual_exists():
    calls = set(re.findall(r"\bclient\.(?!md\b|batch\b)(\w+)", MANUAL))
    assert calls
    assert not calls - set(dir(cacheproxy.Client))
