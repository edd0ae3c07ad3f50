"""Parses a report's text and plots, and opens it in Chromium."""

import base64
import json
import os
import re
import shutil
import subprocess
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest

MARKUP = "</script><i>x</i><sup>y</sup><img src=x onerror=alert(1)>&lt;"
_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
_FLAGS += " disable-sync enable-logging=stderr" + " no-sandbox" * (os.geteuid() == 0)
_INSPECT = """<script>
dispatchEvent(new Event("beforeprint"));
for (const plot of document.querySelectorAll(".plot:not(details *, :has(svg))")) console.log("a plot is not drawn");
for (const part of document.querySelectorAll(".content"))
  if (part.scrollWidth > part.clientWidth) console.log("it is too wide");
for (const link of document.links)
  if (!document.querySelector(link.getAttribute("href"))) console.log(`${link.hash} has no target`);
</script>"""


class Page(HTMLParser):
    """The visible text of a page, and the data of its plots."""

    def __init__(self, source):
        super().__init__()
        self.text, self.drawn, self.tags, self.data, self._script = "", "", set(), [], None
        self._svg_depth = 0
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.text += " " * (tag in ("td", "dd", "div", "li"))
        self._svg_depth += tag == "svg"
        self._script = dict(attributes) if tag in ("script", "style") else None

    def handle_endtag(self, tag):
        self._svg_depth -= tag == "svg"
        self._script = None

    def handle_data(self, data):
        if self._script is None:
            self.text += data
            self.drawn += data * bool(self._svg_depth)
        elif self._script.get("type") == "application/json":
            self.data.append(json.loads(data))

    @classmethod
    def read(cls, path):
        return cls(path.read_text(encoding="utf-8"))

    @property
    def words(self):
        return " ".join(self.text.split())

    def is_in_order(self, *phrases):
        places = [self.words.index(phrase) for phrase in phrases]
        return places == sorted(places)

    def traces(self, **wanted):
        every = [trace for plot in self.data for trace in plot.get("traces", [])]
        return [trace for trace in every if wanted.items() <= trace.items()]

    def line(self, role):
        line = next(line for plot in self.data for line in plot.get("lines", []) if line["role"] == role)
        return [np.frombuffer(base64.b64decode(line[key])) for key in "xy"]


def _chromium(path, *flags):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("there is no Chromium on PATH")
    command = [
        browser,
        *(f"--{flag}" for flag in (*_FLAGS.split(), f"user-data-dir={path.parent / 'profile'}", *flags)),
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)


def in_browser(path, script=""):
    """Return the rendered page and its console messages. Its content security policy logs any request as an error."""
    with path.open("a") as file:
        file.write(f"{_INSPECT}<script>{script}</script>")
    done = _chromium(path, "dump-dom")
    page = Page(done.stdout)
    assert not {"sup", "img"} & page.tags
    return page, re.findall(r'CONSOLE.*?\] "(.*)", source', done.stderr)


def printed_sheets(path):
    """Print the page to PDF, and return the drawing operators of each sheet."""
    _chromium(path, f"print-to-pdf={path.with_suffix('.pdf')}")
    pdf, sheets = path.with_suffix(".pdf").read_bytes(), []
    for number in re.findall(rb"/Contents (\d+) 0 R", pdf):
        stream = re.search(rb"\n%s 0 obj.*?stream\n(.*?)\nendstream" % number, pdf, re.DOTALL)[1]
        sheets.append(zlib.decompress(stream).decode("latin-1"))
    return sheets
