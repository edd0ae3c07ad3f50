"""Builds `plan.json` and `identities.json`: what a run is to do, and the code and computer that do it."""

import dataclasses
import itertools
import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

from twinrig.config.expressions import names_in, quantities_in
from twinrig.config.units import Quantity, display_units_in, quantities_among
from twinrig.graph.build import RunGraph, judged_expressions
from twinrig.graph.external.modes import external_of
from twinrig.graph.faults.wiring import PlacedFault
from twinrig.graph.pipeline import GraphIndex
from twinrig.graph.reduction import reduction_of
from twinrig.loop.arrays import port_of
from twinrig.loop.axis import MEASURED, seen_signal
from twinrig.loop.layout import TIMING_COLUMNS
from twinrig.record.plan import RunPlan, WithExpressions
from twinrig.runner.executors.ports import controller_links
from twinrig.runner.options import Options
from twinrig.runner.policy_plan import policy_use_of
from twinrig.schema.overrides import named_files_digest
from twinrig.schema.rig import Rig, is_rig_override
from twinrig.schema.waveform import Waveform
from twinrig.sdk.fault import InjectionPoint, LinkFault
from twinrig.sdk.fingerprint import HASH_VERSION, Fingerprint, canonical, identify

_MAX_POLICY_QUANTITIES = 100  # a waveform can have a million points
_WINDOW_KEYS = ("start", "duration", "every")
_PACKAGES = ("twinrig", "numba", "numpy", "python-can", "pyserial", "pyarrow")
# Keys of an axis that may differ between two runs on the same equipment: its address, its safeguards, and models of it.
_NOT_EQUIPMENT_KEYS = frozenset(
    {"link", "ecu_link", "node", "serial_number", "role", "snapshot", "truth", "origin", "feedback_rate"}
    | {"limits", "stop", "watchdog", "watchdog_waiver", "twin", "emulator", "gateway_allows", "adjustable", "joint"}
)


def _buses(rig: Rig, parts: GraphIndex) -> dict[str, dict[str, Any]]:
    """Describe each link that has a port: its axes, twinrig's peer on it, and the directions that others send."""
    buses = {}
    for name in (name for name, link in parts.links.items() if link.port):
        external = [axis for axis in parts.external_axes if parts.axes[axis].controller_link == name]
        is_far = bool(external) or name in controller_links(rig, parts)
        received = ["command", "feedback"] if parts.links[name].is_observed else ["command" if is_far else "feedback"]
        buses[name] = {
            "axes": external or [axis for axis, keys in parts.axes.items() if keys.link == name],
            "side": "controller" if is_far else "drive",
            "heard": received,
            "may_stamp": rig.realtime and rig.links[name].datagrams,
        }
    return buses


def plan_of(graph: RunGraph, options: Options) -> RunPlan:
    scenario, rig, parts = graph.scenario, graph.rig, graph.parts
    motion_quantities = _motion_quantities(graph)
    unused = {one: list(axes) for one in rig.document.overrides if (axes := rig.unused_emulators(one))}
    plan = {
        "scenario": scenario.name,
        "rig": rig.name,
        "form": rig.form,
        "realtime": rig.realtime,
        "seed": graph.binding.seed,
        "episode": scenario.keys.episode,
        "case": scenario.case,
        "load": _load_of(graph),
        "labels": dict(options.labels),
        "requirements": scenario.keys.requirements,
        "definition": _definition_of(graph, options),
        "stimuli": [
            {"name": ".".join(path), "ends_s": component.schedule_ends_s}
            for path, component in scenario.components.items()
            if component.schedule_ends_s
        ],
        "unread_inputs": graph.unread_inputs(),
        "unwritten_signals": _unwritten_signals(graph),
        **({"world_reads_twin": True} if _world_reads_twin(graph) else {}),
        "policy_kind": scenario.policy.kind if scenario.policy else "steps",
        **({"procedure": scenario.procedure.planned()} if scenario.procedure else {}),
        "policy_use": policy_use_of(graph),
        **_robot_of(graph),
        "period_s": graph.period_s,
        "duration_s": scenario.keys.duration,
        "signals": TIMING_COLUMNS | graph.program.signals,
        "sampled_signals": graph.program.sampled_signals,
        "axis_names": parts.axis_names,
        "link_names": list(parts.links),
        "buses": _buses(rig, parts),
        "axes": {
            name: {
                "driver": axis.driver,
                "mode": parts.modes[name].name.lower() if name in parts.modes else None,
                "is_twin": axis.link is None,
                **({"role": axis.role, "link": axis.link} if name in parts.external_axes else {}),
                **({"listen_only": rig.links[str(axis.link)].has_listen_only} if axis.role == "observed" else {}),
                "max_ages_s": parts.max_ages_s[name],
                "torque_limit": axis.limits.torque,
                "rest_velocity": axis.stop.rest_velocity,
                **({"travel_m_per_rad": axis.travel_m_per_rad} if axis.is_linear else {}),
                **({"min_measured_speed": least} if (least := axis.min_measured_speed) else {}),
                "extras": list(axis.blocks().extra_signals),
                **({"unreported": list(unreported)} if (unreported := axis.unreported_signals) else {}),
                "announces_reboot": axis.announces_reboot,
                "watchdog_waiver": axis.watchdog_waiver,
            }
            for name, axis in parts.axes.items()
        },
        **({"external": True} if external_of(scenario) else {}),
        "sensors": {name: _planned_sensor(graph.rig, name) for name in parts.sensors},
        "timing": rig.keys.timing.model_dump(),
        "unheeded_faults": graph.unread_faults(),
        **({"open_loop": True} if graph.is_open_loop else {}),
        **_command_variation(graph),
        "rig_overrides": rig.document.overrides,
        **({"unused_overrides": unused} if unused else {}),
        "faults": [_planned_fault(graph, placed) for placed in graph.binding.faults],
        "actions": [{"at_s": action.at, "do": action.do} for action in scenario.keys.actions],
        "expect": [
            {"axis": axis, "event": expected.event, "after_s": expected.after, "by_s": expected.by}
            for axis, expectations in graph.binding.expectations.items()
            for expected in expectations
        ],
        "checks": [_as_written(graph, check.planned(motion_quantities)) for check in scenario.keys.checks],
        "measurements": [_as_written(graph, one.planned(motion_quantities)) for one in scenario.keys.measurements],
        **({"stop_on_fail": True} if scenario.keys.stop_on_fail else {}),
        **({"reduction": reduction.to_json()} if (reduction := reduction_of(graph)) else {}),
        **parts.planned,
    }
    return RunPlan.of(**plan)


def _as_written(graph: RunGraph, planned: WithExpressions) -> WithExpressions:
    originals = graph.scenario.written
    written = {field: originals[text] for field, text in planned if isinstance(text, str) and text in originals}
    return planned.model_copy(update={"written": written}) if written else planned


def _robot_of(graph: RunGraph) -> dict[str, Any]:
    """Return the entries `policy_runtime`, `groups` and `plant`, where they apply."""
    rig, axes = graph.rig, graph.parts.axes
    entries: dict[str, Any] = {
        "policy_runtime": next((part.spec.runtime for part in graph.binding.components if part.key == "policy"), ""),
        "groups": {name: members for name, members in rig.keys.groups.items() if set(members) <= axes.keys()},
    }
    if rig.plant and axes.keys() & set(rig.joints):
        inputs = [name for part in graph.binding.components if part.key == "policy" for name in part.inputs.values()]
        entries["plant"] = {
            "kind": rig.plant.component.kind,
            "joints": rig.vectors.joints,
            "is_simulated": any(map(rig.is_in_plant, axes)),
            "real_joints": {name: rig.coupled_to(name) or "virtual" for name in rig.plant.real},
            "policy_reads": sorted({port_of(name) for name in inputs if name.startswith("plant.")}),
        }
    return {key: entry for key, entry in entries.items() if entry}


def _motion_quantities(graph: RunGraph) -> list[Quantity]:
    """Return the first angle, speed and torque that the checks, the policy or else the rig's limits give."""
    tree, axes = graph.scenario.document.tree, graph.rig.document.tree.get("axes", {})
    written = itertools.chain(
        (quantity for text in judged_expressions(graph.scenario) for quantity in quantities_in(text)),
        itertools.islice(quantities_among([tree.get("policy") or tree["steps"]]), _MAX_POLICY_QUANTITIES),
        quantities_among(axes[name].get("limits") for name in graph.parts.axes),
    )
    first: dict[str, Quantity] = {}
    for quantity in written:
        first.setdefault(str(quantity.dimension), quantity)
    units = (axis.unit(unit) for axis in graph.parts.axes.values() for unit in ("rad", "rad/s", "N*m"))
    return [first[unit] for unit in dict.fromkeys(units) if unit in first]


def _definition_of(graph: RunGraph, options: Options) -> dict[str, Any] | None:
    if not (definition := graph.scenario.definition):
        return None
    return dataclasses.asdict(definition) | {
        "files_sha256": named_files_digest(graph.scenario.document),
        "test": options.test,
        "test_sha256": options.test_sha256,
        "test_values": [*definition.test_values, *filter(is_rig_override, options.test_values)],
        "overrides": [*definition.overrides, *graph.rig.overrides],
    }


def _command_variation(graph: RunGraph) -> dict[str, Any]:
    """Return when a waveform policy's command changes, which the record does not show while a fault pauses it."""
    policy = graph.scenario.components.get(("policy",))
    has_clock_fault = any(one.fault.injection_point is InjectionPoint.CLOCK for one in graph.binding.faults)
    if has_clock_fault and graph.is_open_loop and isinstance(policy, Waveform):
        return {"command_varies_s": policy.varying_spans_s}
    return {}


def _planned_fault(graph: RunGraph, placed: PlacedFault) -> dict[str, Any]:
    fault, written = placed.fault, graph.scenario.faults[placed.number]
    as_written = graph.scenario.document.tree["faults"][placed.number]
    levels = fault.levels(graph.rig, placed.axes)
    swept = [path[2] for path in graph.scenario.swept if path[:2] == ("faults", placed.number) and len(path) > 2]
    return {
        "name": written.label,
        "kind": written.kind,
        "family": written.family,
        "axes": placed.axes,
        "window_s": (fault.start, fault.start + fault.duration) if fault.is_timed else None,
        "triggered_for_s": fault.duration if fault.when else None,
        "takes_effect_after_s": fault.takes_effect_after_s,
        "is_baseline": not fault.is_limit and any(level == harmless for level, harmless, _ in levels.values()),
        "is_swept": any(key in levels for key in swept),
        **({"is_duration_swept": True} if "duration" in swept and "duration" in levels else {}),
        "stage": fault.injection_point.value,
        "replaces_value": fault.replaces_value,
        "repeats_frames": fault.repeats_frames,
        "display_units": display_units_in(value for key, value in as_written.items() if key not in _WINDOW_KEYS),
        "limits_torque": fault.limits_torque,
        "trips_drive": fault.trips_drive,
        "read_through": graph.signals_carrying(placed) if fault.changes_values else None,
        "read_by_checks_alone": graph.is_read_by_checks_alone(placed),
        "acts_on_commands": isinstance(fault, LinkFault) and fault.direction == "command",
        **({"read_by_policy_alone": True} if _is_read_by_policy_alone(graph, placed) else {}),
        **({"setpoint": fault.changed_setpoint} if fault.changed_setpoint else {}),
        **({"counts_members": True} if placed.members else {}),
    }


def _is_read_by_policy_alone(graph: RunGraph, placed: PlacedFault) -> bool:
    """Whether a fault on feedback can move the rig only through the commands that the policy sends."""
    scenario, carrying = graph.scenario, set(graph.signals_carrying(placed) or ())
    policies = [part for part in graph.binding.components if part.key == "policy"]
    others = [part for part in graph.binding.components if part.key not in ("policy", "shadow")]
    sources = [one.signal for bus in scenario.buses for cyclic in bus.cyclic_messages for one in cyclic.sources]
    read_elsewhere = {name for text in scenario.formulas + sources for name in names_in(text)}
    read_elsewhere.update(signal for part in others for signal in part.inputs.values())
    outputs = {signal for part in policies for signal in part.outputs.values()}
    is_read = any(carrying.intersection(part.inputs.values()) for part in policies)
    return is_read and not scenario.keys.authority and read_elsewhere.isdisjoint(carrying | outputs)


def _unwritten_signals(graph: RunGraph) -> list[str]:
    """Return the setpoints of twinrig's own axes that no component writes and that their modes do not use."""
    written = {signal for part in graph.binding.components for signal in part.outputs.values()}
    written.update(graph.scenario.procedure.commanded_signals if graph.scenario.procedure else ())
    unwritten = []
    for name, mode in graph.parts.modes.items():
        for field in ("position", "velocity", "torque") if name not in graph.parts.external_axes else ():
            if field != mode.name.lower() and not written & {f"{name}.command.{field}", f"{name}.proposed.{field}"}:
                unwritten += [f"{name}.command.{field}", f"{name}.sent.{field}"]
    return unwritten


def _world_reads_twin(graph: RunGraph) -> bool:
    """Whether the world takes the motion of some drive from its twin alone."""
    read = [signal for part in graph.binding.components if part.key == "world" for signal in part.inputs.values()]
    for name in (name for name, axis in graph.parts.axes.items() if axis.link):
        own = [signal.removeprefix(f"{name}.") for signal in read if signal.startswith(f"{name}.")]
        if any(signal.startswith(("twin.", "ahead.")) for signal in own) and not MEASURED.keys() & set(own):
            return True
    return False


def _load_of(graph: RunGraph) -> str:
    """Return the kind of load. A world loads a real shaft only through a second motor."""
    if any(graph.rig.axes[name].shaft for name in graph.parts.modes):
        return "dynamometer"
    is_modelled = graph.scenario.keys.world is not None or any(map(graph.rig.is_in_plant, graph.parts.axes))
    return "physical" if graph.rig.form == "bench" and not is_modelled else "virtual"


def identities_of(graph: RunGraph) -> dict[str, Any]:
    components = graph.binding.components
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {name: version(name) for name in _PACKAGES},
        "git": git_state(graph.scenario.document.path.resolve().parent),
        "hash_version": HASH_VERSION,
        **{key: value for part in components for key, value in hashes_of(part.key, part.identity).items()},
        **(hashes_of("plant", identify(plant.component, plant.model.spec)) if (plant := graph.rig.plant) else {}),
        "twins": {
            name: {"fingerprint": identify(twin).fingerprint, "posterior": graph.rig.posterior_hash(name)}
            for name, twin in graph.rig.twins.items()
            if name in graph.parts.axes
        },
        **equipment_of(graph),
    }


def hashes_of(component: str, identity: Fingerprint) -> dict[str, Any]:
    """Return a component's entries in `identities.json`."""
    files = sorted(identity.files.items(), key=lambda pair: (pair[0] != identity.main, pair))
    return {
        f"{component}_hash": identity.code_hash,
        f"{component}_fingerprint": identity.fingerprint,
        f"{component}_files": [
            {"path": os.path.relpath(path, identity.main.parent if identity.main else path.parent), "sha256": digest}
            for path, digest in files
        ],
    }


def equipment_of(graph: RunGraph) -> dict[str, Any]:
    """Return the axes that the policy commands, the keys that say what each axis is, and the world's settings."""
    settings = {
        name: {
            key: canonical(value)
            for key, value in axis.as_written
            if key not in _NOT_EQUIPMENT_KEYS and (key != "lead" or value)
        }
        for name, axis in graph.parts.axes.items()
    }
    outputs = [
        dataclasses.replace(part, routes={}).outputs for part in graph.binding.components if part.key == "policy"
    ]
    commanded = {signal.partition(".command.")[0] for own in outputs for signal in own.values()}
    equipment = {"axes": settings, "policy_axes": [name for name in settings if name in commanded]}
    equipment["limits"] = {
        name: {"velocity": axis.limits.velocity, "torque": axis.trip_torque} for name, axis in graph.parts.axes.items()
    }
    world = next((part for part in graph.binding.components if part.key == "world"), None)
    if world is None:
        return equipment
    values = {f"world.{name}": canonical(float(value)) for name, value in world.spec.parameters.items()}
    values["rate"] = canonical(1 / graph.period_s)
    return equipment | {"world_settings": {"connect": world.inputs, "values": values}}


def git_state(folder: Path) -> dict[str, Any] | None:
    """Return the commit of the repository that holds the folder, and whether it has changes."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": lines[0].split()[-1].decode(), "modified": any(not line.startswith(b"#") for line in lines)}


def _planned_sensor(rig: Rig, name: str) -> dict[str, Any]:
    signals = (one for signal in rig.suppliers for one in (signal, seen_signal(signal)))
    supplies = {signal: one.signal for signal in signals if (one := rig.supplier_of(signal)) and one.sensor == name}
    return {"max_age_s": rig.sensors[name].max_age, "supplies": supplies, "is_served": rig.is_served(name)}
