"""The process that carries out one errand of a campaign. It ends, stopping its run, when the campaign dies."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

from twinrig.campaign.child.launcher import ChildRequest
from twinrig.campaign.child.process_tree import end_with, go_on_minded
from twinrig.util.documents import write_stored
from twinrig.util.errors import Blocked, FileError
from twinrig.util.signals import terminate_on_signals


def _run_scenario(request: ChildRequest) -> dict[str, Any]:
    from twinrig.analysis.summary import summarise
    from twinrig.runner.options import prepare_cases
    from twinrig.runner.session import execute

    if not (graphs := prepare_cases(request.targets[0], request.options, request.case)):
        raise FileError(f"{request.targets[0]}: no longer has {request.case}.")
    with terminate_on_signals():
        print(summarise(execute(graphs[0], request.options).wait().evaluation))
    return {}


def _under_pytest(request: ChildRequest) -> dict[str, Any]:
    from twinrig.campaign.child import pytest_runner

    with terminate_on_signals():  # so that every fixture is torn down, such as one that switches a supply off
        return pytest_runner.collect(request) if request.kind == "collect" else pytest_runner.run_node(request)


def _check(request: ChildRequest) -> dict[str, Any]:
    from twinrig.campaign.health import check_health
    from twinrig.schema.rig import load_rig

    with terminate_on_signals():
        return check_health(load_rig(request.options.rig), request.options.began_ns, request.cool_below_degc).stored()


def _stop(request: ChildRequest) -> dict[str, Any]:
    from twinrig.schema.rig import is_rig_override
    from twinrig.tools.stop import load_rig_to_stop, stop_rig

    changes = list(filter(is_rig_override, request.options.overrides))
    report = stop_rig(load_rig_to_stop(str(request.options.rig), changes)[0])
    return {"confirmed": report.confirmed, "notes": report.notes}


_ERRANDS: dict[str, Callable[[ChildRequest], dict[str, Any]]] = {
    "scenario": _run_scenario,
    "pytest": _under_pytest,
    "collect": _under_pytest,
    "check": _check,
    "stop": _stop,
}


def main() -> None:
    request, campaign_pid, descriptors, cores, grace_s = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if request.kind != "stop":
        end_with(campaign_pid)
        go_on_minded(request.answer, grace_s)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        write_stored(request.answer, _ERRANDS[request.kind](request))
    except (FileError, Blocked) as refusal:
        print(refusal)
        write_stored(request.answer, {"refusal": str(refusal)})
    except KeyboardInterrupt:
        sys.exit("It was told to end.")


if __name__ == "__main__":
    main()
