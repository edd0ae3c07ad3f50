"""Checks of the manual that run none of its commands."""

import re
import runpy
from urllib.parse import unquote

import pytest
from docs.manual import Command
from docs.recipes import ADDED, MAKE, RECIPES, RUN_ELSEWHERE

from docs import manual, usage
from support.lab import ROOT

# What a shell block may run beside the three programs. None of it changes the computer.
HELPERS = {"cd", "cp", "echo", "mkdir", "printf", "python"}


@pytest.mark.parametrize("page", manual.PAGES)
def test_each_command_has_a_runner(page):
    commands = [command for command in usage.commands_of(page) if command.text not in MAKE | RUN_ELSEWHERE]
    assert not commands or page in RECIPES, "give the page a recipe in tests/docs/recipes.py"
    assert not [command.text for command in commands if command.program == "make"], "add it to MAKE"
    assert not manual.hidden_commands(page), "put it at the start of a line, in a `sh` block"
    if page == "README.md":
        assert commands == manual.blocks(page)[1], "test_new_user.py runs only its second block"
    elif page == "CONTRIBUTING.md":
        assert not commands, "test_new_user.py runs only its make commands"
    elif page == "docs/release.md":
        assert commands == manual.block_commands(page), "the demo runs only its blocks"
    else:
        assert {command.program for command in commands} <= {*manual.PROGRAMS, *HELPERS}


def test_the_recipes_name_only_what_there_is():
    written = {command.text for page in manual.PAGES for command in usage.commands_of(page)}
    assert not {*ADDED, *MAKE, *RUN_ELSEWHERE} - written
    for test in filter(None, [*RUN_ELSEWHERE.values(), *(recipe.run_by for recipe in RECIPES.values())]):
        path, name = test.split("::")
        assert f"def {name}(" in (ROOT / path).read_text()


@pytest.mark.parametrize("page", manual.PAGES)
def test_commands_and_flags_exist(page):
    """Tables give a subcommand without `twinrig`."""
    written = [*manual.block_commands(page), *manual.inline_code(page)]
    commands = [command for command in written if command.program in manual.PROGRAMS]
    commands += [Command(f"twinrig {command.text}") for command in written if command.program in usage.SUBCOMMANDS]
    assert not {command.text: words for command in commands if (words := usage.unknown_words(command))}


@pytest.mark.parametrize(
    ("text", "unknown", "is_whole"),
    [
        ("twinrig run lossy-link --set 'a=1 A'", [], True),
        ("twinrig run lossy-link --sed 3", ["--sed"], True),
        ("twinrig stop RIG [--clear]", ["--clear"], False),
        ("twinrig halt", ["halt"], True),
        ("twinrig doctor", [], False),
        ("twinrig list", [], True),
        ("pytest --rigg sim", ["--rigg"], True),
        ("make tests", ["tests"], True),
    ],
)
def test_a_wrong_command_is_noticed(text, unknown, is_whole):
    assert (usage.unknown_words(Command(text)), usage.is_whole(Command(text))) == (unknown, is_whole)


def test_every_subcommand_is_in_the_table():
    table = (ROOT / "docs" / "running.md").read_text().partition("## Commands")[2].partition("\n## ")[0]
    assert not usage.SUBCOMMANDS.keys() - set(re.findall(r"`(\w+)", table))


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_lead_somewhere(page):
    for link in (unquote(link) for link in manual.links(page) if "://" not in link):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(str(target.relative_to(ROOT))), link


def test_the_readme_or_the_index_links_to_every_page():
    linked = {*manual.links("README.md"), *(f"docs/{link}" for link in manual.links("docs/index.md"))}
    assert not {*manual.PAGES, *manual.GENERATED_PAGES} - {"README.md", *linked}


def test_the_reference_pages_match_the_schemas():
    pages = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]()
    stored = {page.rpartition("/")[2]: (ROOT / page).read_text(encoding="utf-8") for page in manual.GENERATED_PAGES}
    assert stored == pages, "run `make reference`"


@pytest.mark.parametrize("page", manual.GENERATED_PAGES)
def test_every_key_and_option_has_a_description(page):
    assert not re.findall(r"^\| (`.*?`) .*\|  \|$", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE)


def test_the_first_screen_has_the_demo_and_its_picture():
    screen = "\n".join((ROOT / "README.md").read_text().splitlines()[:20])
    assert "\nmake demo" in screen
    assert (ROOT / re.search(r"!\[.*\]\((.*)\)", screen)[1]).read_bytes().startswith(b"\x89PNG")
