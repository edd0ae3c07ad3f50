"""Runs a policy on the inputs of a recording. Its commands move nothing, so the inputs do not answer them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.run import Run
from twinrig.config.units import show
from twinrig.graph.build import RunGraph
from twinrig.graph.control.components import connect, modes_of, policy_among
from twinrig.graph.external.modes import external_of
from twinrig.graph.faults.wiring import PlacedFault
from twinrig.graph.pipeline import ScenarioBinding, wire_tick
from twinrig.loop.instance import Instance
from twinrig.loop.jit.cache import Progress
from twinrig.loop.layout import Phase, Row, Trip
from twinrig.loop.natives import NativeError
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.runner.compilation import compile_components
from twinrig.runner.executors.policy_host import PolicyHost
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import InjectionPoint
from twinrig.tools.replay.recording import recorded_scenario, refuse_if_external, virtual_rig, window_edges_s
from twinrig.util.errors import FileError

Columns = dict[str, NDArray[np.float64]]
_PROGRESS_ROWS = 4096


@dataclass(frozen=True)
class Outputs:
    """For each running tick of the recording. A command that only the recorded policy gave is 0."""

    values: Columns
    units: dict[str, str]
    failure: str | None  # why the policy stopped; from then on the values are NaN


def run_open_loop(
    run: Run, scenario: Scenario, compiling: Progress | None = None, on_progress: Callable[[float], None] | None = None
) -> Outputs:
    """The scenario's policy, on the recording's clock with its missed ticks and clock faults.

    Raises FileError, or Blocked if a policy in plain Python cannot be started.
    """
    if not run.signals.rows:
        raise FileError(f"{run.path}: was {run.verdict} before its first tick, so it holds no inputs for a policy.")
    original, rig = recorded_scenario(run), virtual_rig(run, None, None)
    refuse_if_external(scenario, "Give --checks instead.")
    if external_of(original):
        raise FileError(f"{run.path}: its controller was outside twinrig, so its inputs are unknown. Use --checks.")
    policy, recorded_policy = (policy_among(connect(source, rig)) for source in (scenario, original))
    for axis in modes_of(scenario, rig, [policy]):
        if not (axis in run.record.plan.axes and run.record.plan.axes[axis].mode):
            raise scenario.document.error(("policy",), f"commands {axis}, which the recording did not drive.")
    units = {policy.outputs[field]: unit for field, unit in policy.design.writes.items()}
    with scenario.document.locating("policy"):
        policy.check_inputs(run.signals.units | units)

    faults = [PlacedFault(f, n, [], None) for n, f in enumerate(original.faults) if f.stage is InjectionPoint.CLOCK]
    windows = {placed.fault.label: window_edges_s(run, placed.fault.label) for placed in faults}
    test = ScenarioBinding(components=[policy], faults=faults, seed=original.keys.seed, recorded_windows=windows)
    program = Program(original.period_ns)
    parts = wire_tick(program, rig, [], test, logs=False)
    read = {policy.design.connect[field] for field in policy.design.reads}
    inputs = {program.set(name, 0.0): _as_read(run, name) for name in sorted(read - {*units, *program.signals})}
    compile_components(RunGraph(scenario, rig, test, program, parts), compiling)
    program.signals.clear()
    instance = program.build(batch=1, phase=Phase.RUNNING, start_tick=0)
    try:
        instance.link_here()
    except NativeError as error:
        raise scenario.document.error(("policy",), f"could not be loaded: {error}") from error
    failures: list[str] = []
    host = (
        PolicyHost(instance, parts.mailboxes[policy.key], policy.design, lambda reason, _: failures.append(reason))
        if policy.design.hosted
        else None
    )
    found = np.full((run.signals.rows, len(units)), np.nan)
    rows, failure = [instance.compiled.rows[name] for name in units], None
    for row, time_s in enumerate(_ticks(instance, run["time"], inputs)):
        if host:
            host.serve()
        if failures or instance[RUN_ROWS[Row.TRIP]] != Trip.NONE:
            failure = f"at {show(time_s, 's')}, {failures[0] if failures else 'the policy raised an error'}"
            break
        found[row] = instance.table[rows, 0]
        if on_progress and row % _PROGRESS_ROWS == 0:
            on_progress(time_s)
    values = dict(zip(units, found.T, strict=True))
    for name in recorded_policy.outputs.values():
        if name not in values and _is_command(run, name):
            values[name], units[name] = np.zeros(run.signals.rows), run.signals.units[name]
    return Outputs(values, units, failure)


def _is_command(run: Run, signal: str) -> bool:
    return signal.partition(".command.")[0] in run.record.plan.axes


def _as_read(run: Run, signal: str) -> NDArray[np.float64]:
    """A row is recorded at the tick's end, so what is written after the policy was read one tick later."""
    owner, _, field = signal.partition(".")
    if owner in run.record.plan.axes and (field.startswith("sent.") or field in ("clamped", "command.age")):
        return np.concatenate([[0.0], run[signal][:-1]])
    return run[signal]


def _ticks(instance: Instance, times_s: NDArray[np.float64], inputs: Columns) -> Iterator[float]:
    """Runs each recorded tick with its inputs, and yields its time. Those that the recording missed are skipped."""
    rows = np.array([instance.compiled.rows[name] for name in inputs], int)
    given = np.array(list(inputs.values())).reshape(len(inputs), len(times_s)).T
    for time_s, values in zip(times_s.tolist(), given, strict=True):
        tick = round(time_s / instance.period_s)
        instance.header.skipped, instance.header.tick = tick - instance.header.tick, tick
        instance.table[rows, 0] = values
        instance.run(1)
        yield time_s


def command_differences(run: Run, outputs: Outputs) -> list[Mapping[str, Any]]:
    """Each command, new minus recorded. The sizes are of the ticks in which both are numbers."""
    differences: list[Mapping[str, Any]] = []
    times_s = run["time"]
    for name in (name for name in outputs.values if _is_command(run, name)):
        new, recorded = outputs.values[name], run[name]
        differs = (new != recorded) & ~(np.isnan(new) & np.isnan(recorded))
        known = np.isfinite(new) & np.isfinite(recorded)
        sizes = np.abs(new[known] - recorded[known])
        differences.append(
            {
                "signal": name,
                "unit": outputs.units[name],
                "ticks": len(new),
                "differing": int(differs.sum()),
                "first_at_s": float(times_s[differs][0]) if differs.any() else None,
                "rms": float(np.sqrt(np.mean(sizes**2))) if known.any() else None,
                "max": float(sizes.max()) if known.any() else None,
                "max_at_s": float(times_s[known][sizes.argmax()]) if known.any() else None,
            }
        )
    return differences
