"""Reads the manual's pages: their commands, the files that they show, their links and their anchors."""

import re
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from support.lab import ROOT

_DOCS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))
GENERATED_PAGES = [page for page in _DOCS if page.startswith("docs/reference/")]
PAGES = ["README.md", "CONTRIBUTING.md", *(page for page in _DOCS if page not in GENERATED_PAGES)]
PROGRAMS = ("twinrig", "pytest", "make")
_NAMES_A_PROGRAM = re.compile(rf"(?:^|[=/(|;&:] ?|sudo |-m )((?:{'|'.join(PROGRAMS)})(?: .*|$))")
_PLACEHOLDER = re.compile(r"\[.*|.*\.\.\.\]?|[A-Z][A-Z_]*([=:/][A-Z_]+)?\]?")


@dataclass(frozen=True)
class Command:
    text: str
    exit_codes: tuple[int, ...] = (0,)

    @property
    def program(self):
        return self.text.split()[0]

    @property
    def is_synopsis(self):
        return any(_PLACEHOLDER.fullmatch(word) for word in re.sub(r"'.*?'|\".*?\"", "", self.text).split())


@dataclass(frozen=True)
class ShownFile:
    name: str
    content: str


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _spans(page, *kinds):
    return [span for token in _tokens(page) for span in token.children or [] if span.type in kinds]


def shell_commands(text):
    commands = []
    for line in re.sub(r" *\\\n *", " ", text).splitlines():
        command, _, comment = f" {line}".partition(" # ")
        if command.strip():
            codes = re.search(r"exits with (\d(?: or \d)*)", comment)
            commands.append(Command(command.strip(), tuple(map(int, codes[1].split(" or "))) if codes else (0,)))
    return commands


def blocks(page):
    """In order, each file that the page shows, and the commands of each shell block that runs one of PROGRAMS."""
    found = []
    for token in _tokens(page):
        if title := re.search(r'title="(.+?)"', token.info):
            found.append([ShownFile(title[1], token.content)])
        elif token.info == "sh":
            commands = shell_commands(token.content)
            if any(command.program in PROGRAMS for command in commands):
                found.append(commands)
    return found


def block_commands(page):
    return [step for block in blocks(page) for step in block if isinstance(step, Command)]


def inline_code(page):
    return [Command(span.content) for span in _spans(page, "code_inline") if span.content.strip()]


def hidden_commands(page):
    """Those that no runner would find: in a block of another language, or behind another program."""
    lines = []
    for token in _tokens(page):
        if token.info == "sh":
            lines += [command.text for command in shell_commands(token.content) if command.program not in PROGRAMS]
        elif token.type in ("fence", "code_block"):
            lines += [line.strip() for line in token.content.splitlines()]
    return [Command(found[1]) for line in lines if (found := _NAMES_A_PROGRAM.search(line)) and " " in found[1]]


def links(page):
    return [span.attrs.get("href") or span.attrs["src"] for span in _spans(page, "link_open", "image")]


def anchors(page):
    """As GitHub makes them."""
    tokens, found = _tokens(page), []
    for index in (index for index, token in enumerate(tokens) if token.type == "heading_open"):
        title = "".join(span.content for span in tokens[index + 1].children)
        found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return [f"{name}-{before}" if (before := found[:at].count(name)) else name for at, name in enumerate(found)]
