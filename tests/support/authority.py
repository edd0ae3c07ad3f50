"""Scenarios under authority, with a manifest that by default permits everything that they do."""

import json

from support.lab import cruise

ASSET = "cart-7"
STOP = {"name": "stop", "when": "wheel.command.velocity == 0 rad/s", "postcondition": "abs(wheel.velocity) <= 1 rad/s"}
CONTEXT = {"travel": "0.025 m/rad", "emergency_stop": "true", "date": "2026-01-12T10:00"}
GRANT = {"rigs": ["sim", "emulated-odrive"], "valid_from": "2026-01-05", "valid_for": "90 d"}
GRANT |= {"maximum_speed_mps": 1.2, "fallback": "braking"}


def _without_none(tree):
    return {key: value for key, value in tree.items() if value is not None}


def pilot(lab, grant=None, context=None, manifest=None, authority=None, **keys):
    """Write a manifest and a scenario that runs under it. A key given as None is left out."""
    keys.setdefault("policy", cruise())
    tree = {"version": 1, "policy_version": "v1", "asset_id": ASSET}
    tree["withdraw_on"] = ["unknown_outcome", "new_residual_mode"]
    tree["authority"] = _without_none(GRANT | {"policy": keys["policy"]} | (grant or {}))
    path = lab.write(
        f"m{len(list(lab.folder.iterdir()))}.json", json.dumps(_without_none(tree | (manifest or {})), indent=1)
    )
    own = {"manifest": path.name, "context": _without_none(CONTEXT | (context or {}))} | (authority or {})
    return lab.scenario(authority=own, **keys)


def reasons_refused(run):
    return {refusal["reason"] for refusal in run.result["authority"]["refusals"]} - {"recovering"}
