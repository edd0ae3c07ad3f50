"""The process that carries out one errand of a campaign. It ends, stopping its run, when the campaign dies."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

from twinrig.campaign.child.launcher import Errand
from twinrig.campaign.child.process_tree import end_with, go_on_minded
from twinrig.util.documents import write_stored
from twinrig.util.errors import Blocked, FileError
from twinrig.util.signals import ending_on_signals


def _run_scenario(errand: Errand) -> dict[str, Any]:
    from twinrig.analysis.summary import summarise
    from twinrig.runner.compilation import compile_run
    from twinrig.runner.options import prepare_cases
    from twinrig.runner.session import Session

    if not (assemblies := prepare_cases(errand.targets[0], errand.options, errand.case)):
        raise FileError(f"{errand.targets[0]}: no longer has {errand.case}.")
    compile_run(assemblies[0])
    with ending_on_signals():
        session = Session(assemblies[0], errand.options)
        session.start()
        print(summarise(session.wait().result))
    return {}


def _under_pytest(errand: Errand) -> dict[str, Any]:
    from twinrig.campaign.child import pytest_runner

    with ending_on_signals():  # so that every fixture is torn down, such as one that switches a supply off
        return pytest_runner.collect(errand) if errand.kind == "collect" else pytest_runner.run_node(errand)


def _check(errand: Errand) -> dict[str, Any]:
    from twinrig.campaign.health import check_health
    from twinrig.schema.rig import load_rig

    with ending_on_signals():
        return check_health(load_rig(errand.options.rig), errand.options.began_ns, errand.cool_below_degc).stored()


def _stop(errand: Errand) -> dict[str, Any]:
    from twinrig.schema.rig import is_rig_override
    from twinrig.tools.stop import load_rig_to_stop, stop_rig

    changes = list(filter(is_rig_override, errand.options.overrides))
    report = stop_rig(load_rig_to_stop(str(errand.options.rig), changes)[0])
    return {"confirmed": report.confirmed, "notes": report.notes}


_ERRANDS: dict[str, Callable[[Errand], dict[str, Any]]] = {
    "scenario": _run_scenario,
    "pytest": _under_pytest,
    "collect": _under_pytest,
    "check": _check,
    "stop": _stop,
}


def main() -> None:
    errand, campaign_pid, descriptors, cores, grace_s = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if errand.kind != "stop":
        end_with(campaign_pid)
        go_on_minded(errand.answer, grace_s)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        write_stored(errand.answer, _ERRANDS[errand.kind](errand))
    except (FileError, Blocked) as refusal:
        print(refusal)
        write_stored(errand.answer, {"refusal": str(refusal)})
    except KeyboardInterrupt:
        sys.exit("It was told to end.")


if __name__ == "__main__":
    main()
