"""The entry point of a child process. It handles one request, and stops its run if the campaign is killed."""

import os
import pickle
import signal
import sys
from collections.abc import Callable

from twinrig.campaign.child.launcher import ChildReply, ChildRequest
from twinrig.campaign.child.process_tree import fork_supervised, terminate_with_parent
from twinrig.util.documents import write_stored
from twinrig.util.errors import Blocked, FileError
from twinrig.util.signals import terminate_on_signals


def _run_scenario(request: ChildRequest) -> ChildReply:
    from twinrig.analysis.summary import summarise
    from twinrig.runner.options import prepare_cases
    from twinrig.runner.session import execute

    if not (graphs := prepare_cases(request.targets[0], request.options, request.case)):
        raise FileError(f"{request.targets[0]}: no longer has the case {request.case}.")
    with terminate_on_signals():
        print(summarise(execute(graphs[0], request.options).wait().evaluation))
    return ChildReply()


def _run_pytest(request: ChildRequest) -> ChildReply:
    from twinrig.campaign.child import pytest_runner

    with terminate_on_signals():  # so that every fixture is torn down, such as one that switches a supply off
        return pytest_runner.collect(request) if request.kind == "collect" else pytest_runner.run_test(request)


def _check_health(request: ChildRequest) -> ChildReply:
    from twinrig.campaign.health import check_health
    from twinrig.schema.rig import load_rig

    with terminate_on_signals():
        health = check_health(load_rig(request.options.rig), request.options.began_ns, request.cool_below_degc)
    return ChildReply(health=health.state, reason=health.reason)


def _stop(request: ChildRequest) -> ChildReply:
    from twinrig.schema.rig import is_rig_override
    from twinrig.tools.stop import load_rig_to_stop, stop_rig

    overrides = list(filter(is_rig_override, request.options.overrides))
    return ChildReply(stop_confirmed=stop_rig(load_rig_to_stop(str(request.options.rig), overrides)[0]).confirmed)


_HANDLERS: dict[str, Callable[[ChildRequest], ChildReply]] = {
    "scenario": _run_scenario,
    "pytest": _run_pytest,
    "collect": _run_pytest,
    "check": _check_health,
    "stop": _stop,
}


def main() -> None:
    request, campaign_pid, descriptors, cores, grace_s = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if request.kind != "stop":  # a stop must finish even if the campaign is killed
        terminate_with_parent(campaign_pid)
        fork_supervised(request.files.reply, grace_s)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        write_stored(request.files.reply, _HANDLERS[request.kind](request).to_json())
    except (FileError, Blocked) as refusal:
        print(refusal)
        write_stored(request.files.reply, ChildReply(refusal=str(refusal)).to_json())
    except KeyboardInterrupt:
        sys.exit("The process was terminated.")


if __name__ == "__main__":
    main()
