"""A program that gives each reader oversized input under a memory cap, and prints the errors as JSON."""

import contextlib
import json
import resource
import sys
from pathlib import Path

from support.limits import LIMITS, message_length
from support.sized_inputs import first_case, listed, load_scenario, read_yaml, written
from twinrig.config import expressions, units
from twinrig.schema import scenario
from twinrig.schema.manifest import load_manifest
from twinrig.util import documents

SPARE_MEMORY_BYTES = 256 * 2**20


def _yaml(text):
    return lambda folder: read_yaml(folder, text)


def _alias_chain(first, link):
    return f"a0: &a0 {first}\n" + "".join(f"a{n}: &a{n} {link.replace('#', f'*a{n - 1}')}\n" for n in range(1, 40))


# Far past a limit, where a reader that checked too late would hang or run out of memory.
EXTREME_INPUTS = {
    "alias_bomb": (_yaml(_alias_chain("[x]", "[#, #, #, #, #, #, #, #, #]")), "values once"),
    "merge_bomb": (_yaml(_alias_chain("{x: 1}", "{<<: [#, #, #, #, #, #, #, #, #]}")), "values once"),
    "alias_loop": (_yaml("a: &a [*a]"), "inside its own anchor"),
    "merge_loop": (_yaml("a: &a {<<: *a}"), "inside its own anchor"),
    "brackets": (_yaml("a: " + "[" * 10**6), "nests over"),
    "endless_file": (lambda _: load_manifest("/dev/zero"), "is larger than"),
    "huge_matrix": (lambda folder: first_case(folder, listed("matrix", 40, "k#: [1, 2]")), "1099511627776 cases"),
    "many_errors": (lambda folder: load_scenario(folder, listed("#", 500, "k#: 1").replace("  ", "")), "450 more"),
    "tower_of_powers": (lambda _: units.parse_unit("m**9**9**9"), "is not known"),
    "overflowing_unit": (lambda _: units.parse_unit("Ym^9*Ym^9"), "is not known"),
    "vanishing_unit": (lambda _: units.parse_unit("ym^9*ym^9"), "is not known"),
    "bracketed_unit": (lambda _: units.parse_unit("m)" * 29 + "!"), "is not known"),
    "giant_exponent": (lambda _: expressions.parse_value("1e" + "9" * 900, {}), "is too large"),
    "giant_message": (lambda folder: message_length(folder, 10**12), "has a length"),
    "deep_json": (lambda folder: documents.read_stored(written(folder, "[" * 10**6), "map"), "is not a map"),
}


def _cap_memory():
    """Limit the address space. The libraries are imported first, since they map far more than they use."""
    for module in ("cantools", "chardet", "clevercsv", "fmpy"):
        with contextlib.suppress(ImportError):
            __import__(module)
    scenario.load_scenario("lossy-link")
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SPARE_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def _outcome(folder, attempt, *size):
    folder.mkdir()
    try:
        attempt(folder, *size)
    except Exception as error:
        return type(error).__name__, str(error)
    return "accepted", ""


if __name__ == "__main__":
    _cap_memory()
    root = Path(sys.argv[1])
    outcomes = {name: _outcome(root / name, one.attempt, one.maximum + 1) for name, one in LIMITS.items()}
    outcomes |= {name: _outcome(root / name, attempt) for name, (attempt, _) in EXTREME_INPUTS.items()}
    outcomes["memory_cap"] = _outcome(root / "cap", lambda _: bytearray(2 * SPARE_MEMORY_BYTES))
    print(json.dumps(outcomes))
