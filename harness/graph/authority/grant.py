"""A manifest's grant, resolved for one scenario and rig before the first tick."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from twinrig.config.document import suggest
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.schema.action import Action
from twinrig.schema.authority import ALERT, BUILT_IN_FALLBACK, EVENTS, AuthorityConfig, Level
from twinrig.schema.manifest import Grant, Manifest
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.component import load_component
from twinrig.sdk.fingerprint import identify

Bounds = dict[str, tuple[float, float]]
_REQUIRED_KEYS = {
    "valid_from": "the date of the evidence, such as 2026-03-31",
    "valid_for": "how long the evidence stays valid, such as 90 d",
    "maximum_speed_mps": "the speed ceiling",
    "fallback": f"{BUILT_IN_FALLBACK}, or the kind of the scenario's fallback",
}


@dataclass(frozen=True)
class ResolvedGrant:
    """The terms of a grant for one run. It can be pickled, for an engine that has to close the run by itself."""

    asset_id: str
    manifest_sha256: str
    levels: dict[str, Level]  # the level that each event of `withdraw_on` lowers authority to
    is_granted_rig: bool
    devices: dict[str, str]
    is_bench: bool
    valid: tuple[datetime, datetime]
    time_zone: str
    date: datetime | None  # a simulated date, never on a bench
    alert: Action | None

    def is_granted_asset(self, serial_numbers: Mapping[str, str | None]) -> bool:
        """Whether the rig and its devices are the granted ones. Off the bench, a missing serial number matches."""
        given = {axis: serial_numbers.get(axis) or ("" if self.is_bench else n) for axis, n in self.devices.items()}
        return self.is_granted_rig and all(
            given[axis].lower() == number.lower() for axis, number in self.devices.items()
        )

    def now(self) -> datetime:
        return self.date or datetime.now(UTC)

    def time_inputs(self, start: datetime) -> dict[str, float]:
        """Return the monitor's time inputs for a run that starts at `start`."""
        local = start.astimezone(UTC if self.time_zone == "UTC" else ZoneInfo(self.time_zone))
        return {
            "day_s": 3600 * local.hour + 60 * local.minute + local.second + local.microsecond / 1e6,
            "valid_from_s": (self.valid[0] - start).total_seconds(),
            "valid_until_s": (self.valid[1] - start).total_seconds(),
        }


def checked_grant(scenario: Scenario) -> tuple[AuthorityConfig, Manifest, Grant]:
    """Return the scenario's authority keys, manifest and grant. Raise FileError if a required key is missing."""
    keys, manifest = scenario.keys.authority, scenario.manifest
    assert keys and manifest
    for key in ("asset_id", "policy_version", "authority"):
        if getattr(manifest.keys, key) is None:
            raise manifest.document.error((key,), "is missing, and a run under authority needs it. Add it.")
    grant = manifest.keys.authority
    assert grant
    for key, meaning in _REQUIRED_KEYS.items():
        if getattr(grant, key) is None:
            raise manifest.document.error(("authority", key), f"is missing, and the monitor needs it. Add {meaning}.")
    if keys.fallback is None and grant.fallback != BUILT_IN_FALLBACK:
        raise scenario.document.error(
            ("authority", "fallback"), f"is missing, and the manifest names the fallback {grant.fallback}. Add it."
        )
    return keys, manifest, grant


def resolve_grant(scenario: Scenario, rig: Rig) -> ResolvedGrant:
    keys, manifest, grant = checked_grant(scenario)
    assert grant.valid_from and grant.expires
    is_bench, events = rig.form == "bench", manifest.keys.withdraw_on
    if is_bench and events and ALERT not in rig.keys.actions:
        raise rig.document.error(
            ("actions", ALERT), "is missing, and a withdrawal of authority must alert a person. Add that action."
        )
    for axis in (axis for axis in grant.devices if axis not in rig.axes):
        problem = f"is not an axis of the rig {rig.name}. {suggest(axis, rig.axes)}"
        raise manifest.document.error(("authority", "devices", axis), problem)
    return ResolvedGrant(
        str(manifest.keys.asset_id),
        manifest.sha256,
        {event: Level.REDUCED if event in grant.reduce_on else Level.WITHDRAWN for event in EVENTS if event in events},
        rig.name in (manifest.keys.asset_id, *grant.rigs),
        dict(grant.devices),
        is_bench,
        (grant.valid_from, grant.expires),
        grant.time_zone,
        None if is_bench else keys.context.date,
        rig.keys.actions.get(ALERT) if events else None,
    )


def bound_fingerprint(manifest: Manifest, rig: Rig, actual: str) -> str:
    """Return the fingerprint that authority is bound to.

    Off the bench, the manifest may give the keys of an installed policy instead.
    """
    if manifest.keys.policy_fingerprint:
        return manifest.keys.policy_fingerprint
    described = manifest.keys.authority.policy if manifest.keys.authority else None
    if described and rig.form != "bench" and ".py" not in str(described.get("kind")):
        with manifest.document.locating("authority", "policy"):
            policy = load_component(manifest.document, ("authority", "policy"), "policy")
            return identify(policy, policy.block_spec_on(rig.vectors)).fingerprint
    raise manifest.document.error(
        ("policy_fingerprint",), f"is missing, and authority is bound to it. This policy's fingerprint is {actual}."
    )


def command_bounds(manifest: Manifest, rig: Rig, modes: Mapping[str, Mode]) -> dict[str, Bounds]:
    """Return each axis's permitted setpoints, within the rig's limits.

    If the manifest lists any commands, every unlisted one must be 0.
    """
    listed = manifest.keys.authority.commands if manifest.keys.authority else {}
    known = [f"{axis}.{field}" for axis in (*rig.axes, *rig.keys.groups) for field in SETPOINT]
    for name, (low, _) in listed.items():
        if name not in known:
            raise manifest.document.error(("authority", "commands", name), f"is not a command. {suggest(name, known)}")
        with manifest.document.locating("authority", "commands", name):
            owner, _, field = name.partition(".")
            low.to(rig.vectors.command_unit(rig.vectors.axes(owner)[0], field))
    listed = (manifest.keys.authority or Grant()).commands_by_axis(rig.keys.groups)
    bounds = {}
    for axis, mode in modes.items():
        limits = rig.axes[axis].limits
        ranges: Bounds = dict.fromkeys(("kp", "kd"), (0.0, math.inf))
        ranges["position"] = limits.position if mode >= Mode.POSITION else (0.0, 0.0)
        ranges |= {"velocity": (-limits.velocity, limits.velocity), "torque": (-limits.torque, limits.torque)}
        for field, (rig_low, rig_high) in ranges.items() if listed else ():
            ends = [end.value for end in listed.get(f"{axis}.{field}", ())] or [0.0, 0.0]
            ranges[field] = max(rig_low, ends[0]), min(rig_high, ends[1])
        bounds[axis] = ranges
    return bounds


def grants_modes(grant: Grant, rig: Rig, modes: Mapping[str, Mode]) -> bool:
    """Whether the grant lists the outermost command of each axis's mode, or lists no commands at all."""
    outermost = {axis: ("kp", "kd") if mode == Mode.IMPEDANCE else (mode.name.lower(),) for axis, mode in modes.items()}
    listed = grant.commands_by_axis(rig.keys.groups)
    return not listed or all(any(f"{axis}.{field}" in listed for field in fields) for axis, fields in outermost.items())


def describe_grant(manifest: Manifest, grant: Grant) -> dict[str, object]:
    """Return the grant as the run's plan stores it."""
    assert grant.valid_from and grant.expires
    described = grant.model_dump(exclude={"valid_from", "valid_for", "hours", "envelope", "commands", "policy"})
    for key, ranges in (("envelope", grant.envelope), ("commands", grant.commands)):
        described[key] = {name: [end.value for end in ends] for name, ends in ranges.items()}
    return described | {
        "hours": grant.hours and "-".join(f"{end // 3600:02}:{end // 60 % 60:02}" for end in grant.hours),
        "valid_from": grant.valid_from.isoformat(),
        "valid_for_s": grant.valid_for,
        "expires": grant.expires.isoformat(),
        "withdraw_on": manifest.keys.withdraw_on,
    }
