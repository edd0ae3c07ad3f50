"""The files that hold a decision, in a folder and in a bundle alike."""

GATE_FILE, REPORT_FILE = "gate.json", "report.html"
