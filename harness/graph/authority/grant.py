"""A manifest's grant as it bears on one scenario and rig: what is known before the first tick."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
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
_NEEDED = {
    "valid_from": "the date of the evidence, such as 2026-03-31",
    "valid_for": "how long the evidence holds, such as 90 d",
    "maximum_speed_mps": "the speed ceiling",
    "fallback": f"{BUILT_IN_FALLBACK}, or the kind of the scenario's fallback",
}


@dataclass(frozen=True)
class ResolvedGrant:
    """It can be pickled, for an engine that has to close a run by itself."""

    asset_id: str
    manifest_sha256: str
    levels: dict[str, Level]  # to which each of `withdraw_on` lowers authority
    is_its_rig: bool
    devices: dict[str, str]
    is_bench: bool
    valid: tuple[datetime, datetime]
    time_zone: str
    date: datetime | None  # that a rehearsal pretends
    alert: Action | None

    def is_the_asset(self, serial_numbers: Mapping[str, str | None]) -> bool:
        """A twin or an emulator that has no serial number may stand in for a device."""
        given = {axis: serial_numbers.get(axis) or ("" if self.is_bench else n) for axis, n in self.devices.items()}
        return self.is_its_rig and all(given[axis].lower() == number.lower() for axis, number in self.devices.items())

    def now(self) -> datetime:
        return self.date or datetime.now(UTC)

    def calendar(self, start: datetime) -> dict[str, float]:
        """The kernel's facts of time, for a run that starts then."""
        local = start.astimezone(UTC if self.time_zone == "UTC" else ZoneInfo(self.time_zone))
        return {
            "day_s": 3600 * local.hour + 60 * local.minute + local.second + local.microsecond / 1e6,
            "valid_from_s": (self.valid[0] - start).total_seconds(),
            "valid_until_s": (self.valid[1] - start).total_seconds(),
        }


def checked_grant(scenario: Scenario) -> tuple[AuthorityConfig, Manifest, Grant]:
    """Raises FileError unless the manifest has all that the kernel cannot do without."""
    keys, manifest = scenario.keys.authority, scenario.manifest
    assert keys and manifest
    for key in ("asset_id", "policy_version", "authority"):
        if getattr(manifest.keys, key) is None:
            raise manifest.document.error((key,), "is missing, and a run under authority needs it. Add it.")
    grant = manifest.keys.authority
    assert grant
    for key, meaning in _NEEDED.items():
        if getattr(grant, key) is None:
            raise manifest.document.error(("authority", key), f"is missing, and the kernel needs it. Add {meaning}.")
    if keys.fallback is None and grant.fallback != BUILT_IN_FALLBACK:
        raise scenario.document.error(
            ("authority", "fallback"), f"is missing, and the manifest names the fallback {grant.fallback}. Add it."
        )
    return keys, manifest, grant


def terms_of(scenario: Scenario, rig: Rig) -> ResolvedGrant:
    keys, manifest, grant = checked_grant(scenario)
    assert grant.valid_from and grant.expires
    is_bench, events = rig.form == "bench", manifest.keys.withdraw_on
    if is_bench and events and ALERT not in rig.keys.actions:
        raise rig.document.error(
            ("actions", ALERT), "is missing, and a withdrawal of authority must reach a person. Add that action."
        )
    for axis in (axis for axis in grant.devices if axis not in rig.axes):
        lacking = f"is not an axis of the rig {rig.name}. {suggest(axis, rig.axes)}"
        raise manifest.document.error(("authority", "devices", axis), lacking)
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


def bound_fingerprint(manifest: Manifest, rig: Rig, found: str) -> str:
    """Return the fingerprint that authority is bound to. A rehearsal may give an installed policy's keys instead."""
    if manifest.keys.policy_fingerprint:
        return manifest.keys.policy_fingerprint
    described = manifest.keys.authority.policy if manifest.keys.authority else None
    if described and rig.form != "bench" and ".py" not in str(described.get("kind")):
        with manifest.document.locating("authority", "policy"):
            return identify(load_component(manifest.document, ("authority", "policy"), "policy")).fingerprint
    raise manifest.document.error(
        ("policy_fingerprint",), f"is missing, and authority is bound to it. That of this policy is {found}."
    )


def command_bounds(manifest: Manifest, rig: Rig, modes: Mapping[str, Mode]) -> dict[str, Bounds]:
    """Within the rig's limits. Where the manifest lists commands, any other must be 0."""
    listed = manifest.keys.authority.commands if manifest.keys.authority else {}
    known = [f"{axis}.{field}" for axis in rig.axes for field in SETPOINT]
    for name, (low, _) in listed.items():
        if name not in known:
            raise manifest.document.error(("authority", "commands", name), f"is no command. {suggest(name, known)}")
        with manifest.document.locating("authority", "commands", name):
            low.to(SETPOINT[name.partition(".")[2]])
    bounds = {}
    for axis, mode in modes.items():
        limits = rig.axes[axis].limits
        own: Bounds = dict.fromkeys(("kp", "kd"), (0.0, math.inf))
        own["position"] = limits.position if mode >= Mode.POSITION else (0.0, 0.0)
        own |= {"velocity": (-limits.velocity, limits.velocity), "torque": (-limits.torque, limits.torque)}
        for field, (least, most) in own.items() if listed else ():
            ends = [end.value for end in listed.get(f"{axis}.{field}", ())] or [0.0, 0.0]
            own[field] = max(least, ends[0]), min(most, ends[1])
        bounds[axis] = own
    return bounds


def grants_modes(grant: Grant, modes: Mapping[str, Mode]) -> bool:
    outermost = {axis: ("kp", "kd") if mode == Mode.IMPEDANCE else (mode.name.lower(),) for axis, mode in modes.items()}
    return not grant.commands or all(
        any(f"{axis}.{field}" in grant.commands for field in fields) for axis, fields in outermost.items()
    )


def describe_grant(manifest: Manifest, grant: Grant) -> dict[str, Any]:
    """As a run folder keeps it."""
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
