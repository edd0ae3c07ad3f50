"""The release gate, its report and its signed bundle."""

GATE_FILE, REPORT_FILE = "gate.json", "report.html"
