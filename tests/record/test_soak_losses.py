"""The soak benchmark's count of lost rows and frames."""

import importlib

from support.lab import ROOT


def test_a_complete_run_has_no_losses(lab, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    losses = importlib.import_module("benchmarks.soak").losses(lab.run())
    assert list(losses.values()) == [0, 0, 0]
