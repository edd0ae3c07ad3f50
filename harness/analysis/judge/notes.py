"""A run's notes: facts about how the test was run. Anything that means that it did not happen is a reason instead."""

from collections.abc import Iterator

from twinrig.analysis.judge import authority, metrics
from twinrig.config.units import show
from twinrig.record.events import DeviceIdentified, FilesOpened, Note, StoppedOnFailure
from twinrig.record.reader import RunFolder
from twinrig.record.result import RunResult

_MAX_CLAMPS_LISTED = 3


def notes_on(record: RunFolder, result: RunResult) -> Iterator[str]:
    plan = record.plan
    for name, axis in plan.axes.items():
        if axis.watchdog_waiver and axis.mode:
            yield f"the watchdog of {name} was NOT tested. The rig waives that: {axis.watchdog_waiver}"
    for stopped in record.events_of(StoppedOnFailure):
        yield f"`stop_on_fail` ended the run at {show(stopped.time_s, 's')}, because {stopped.failed[0]} had failed"
    for cause, count in result.reduction.not_kept.items() if result.reduction else ():
        yield f"{count} more events are not kept at full rate, beyond `record.max_events`: {cause}"
    clamps = {name: (clamp.ticks, clamp.first_at_s) for name, clamp in result.clamps.items()}
    if len(clamps) > _MAX_CLAMPS_LISTED:
        most = max(clamps, key=clamps.__getitem__)
        clamps = {f"{len(clamps)} axes, most often that of {most}:": clamps[most]}
    for name, (ticks, first_at_s) in clamps.items():
        yield (
            f"the rig's limits or the protocol's range clamped the command of {name} in {ticks} ticks, "
            f"from {show(first_at_s, 's')}"
        )
    for name, link in result.links.items():
        counts = {"garbled": link.garbled, "unsent": link.unsent, "error frames": link.error_frames}
        if errors := [f"{count} {kind}" for kind, count in counts.items() if count]:
            yield f"the link {name} had errors: {', '.join(errors)}"
    if result.control and (idle := [fault.name for fault in result.control.faults if not fault.changed]):
        yield f"these faults changed nothing in the negative control: {', '.join(idle)}"
    if plan.axes and record.is_closed and not record.events_of(DeviceIdentified):
        yield "no device was identified, so the source is given as simulated"
    yield from _notes_on_overrides(record)
    if shortfall := metrics.torque_shortfall(record):
        needed, available = (show(torque_nm, "N*m") for torque_nm in shortfall)
        yield f"the world needed up to {needed}, and the drive has only {available}"
    for event in result.events:
        if event.event == "reboot" and not plan.axes[event.axis].announces_reboot:
            yield f"the reboot of {event.axis} is inferred: its drive announces none, but came back with no error"
    yield from _notes_on_external_controller(record, result)
    if result.authority:
        yield from authority.notes(record, result.authority)
    yield from (note.text for note in record.events_of(Note))


def _notes_on_overrides(record: RunFolder) -> Iterator[str]:
    plan, definition = record.plan, record.plan.definition
    if definition and definition.test_values:
        yield f"the test set {'; '.join(definition.test_values)}"
    if definition and definition.overrides:
        yield f"changed for this run: {'; '.join(definition.overrides)} (a release needs a waiver for that)"
    if plan.rig_overrides and not definition:
        yield f"the rig was changed for this run: {'; '.join(plan.rig_overrides)}"
    for assignment, axes in plan.unused_overrides.items():
        yield f"{assignment} had NO EFFECT on {', '.join(axes)}, which had no emulator in this run"
    if not plan.authority:  # under authority it is a reason
        for event in record.events_of(FilesOpened):
            yield (
                f"the fingerprint of the {event.component} includes {', '.join(event.files)}, which it read once it "
                "had started. List that under its `files:`, so that maps and manifests get the same fingerprint"
            )


def _notes_on_external_controller(record: RunFolder, result: RunResult) -> Iterator[str]:
    plan = record.plan
    for name in plan.axes_with_role("served"):
        yield f"the drive {name} was emulated, so this run is evidence about its controller alone"
    observed = plan.axes_with_role("observed")
    for link, axis in {plan.axes[name].link: plan.axes[name] for name in observed}.items():
        if counters := result.links.get(link or ""):
            note = f"twinrig only listened on {link}: it received {counters.received} frames, and sent {counters.sent}"
            yield note if axis.listen_only else f"{note}; its adapter may have acknowledged them"
    for name in observed:
        yield f"twinrig neither limited nor stopped {name}, which may still be running"
