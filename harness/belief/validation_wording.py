"""A validation, for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.belief.wording import data_lines
from twinrig.files.columns import aligned
from twinrig.files.units import show


def describe_validation(validation: Mapping[str, Any]) -> str:
    verdict = "PASS" if validation["passed"] else "FAIL"
    lines = [f"{verdict} validation of {validation['name']}, form {validation['form']} ({validation['source']})"]
    lines += [*(f"  because   {reason}" for reason in validation["reasons"]), *data_lines(validation)]
    for signal, found in validation["signals"].items():
        lines += ["", *_signal_lines(signal, found, validation)]
    verification = validation["verification"]
    parts = {f"step size for {signal}": item for signal, item in verification["step_size"].items()}
    parts |= {item["name"]: item for item in verification["closed_forms"]}
    checked = ", ".join(name + ("" if item["passed"] else " (FAILED)") for name, item in parts.items())
    lines += ["", f"  verified  {checked}", *(f"  note      {warning}" for warning in validation["warnings"])]
    return "\n".join(lines)


def _signal_lines(signal: str, found: Mapping[str, Any], validation: Mapping[str, Any]) -> Iterator[str]:
    def of(key: str, source: Mapping[str, Any] = found) -> str:
        return show(float("nan") if source[key] is None else source[key], found["unit"])

    limits, whiteness, beyond = validation["tolerances"]["signals"][signal], found["whiteness"], found["extrapolation"]
    how = f"restarted every {found['horizon_s']:g} s" if found["horizon_s"] else "running free"
    default = " (by default, from the fit's)" if signal in validation["tolerances"]["defaulted"] else ""
    yield f"  {signal}, {how}"
    yield f"    error     RMS {of('rmse')}, 99% within {of('p99')}, largest {of('max')}"
    yield f"    allowed   {', '.join(f'{key} {of(key, limits)}' for key in limits)}{default}"
    yield from [f"    free run  RMS {of('free_run_rmse')}"] if found["horizon_s"] else []
    yield f"    95% band  holds {found['coverage']:.1%} of the samples, and is typically ±{of('band')}"
    colour = "white" if whiteness["is_white"] else "not white"
    yield f"    errors    {colour}, autocorrelation {whiteness['autocorrelation']:.2f}"
    where = [f"{k} {beyond[k][0]:.4g} to {show(beyond[k][1], validation[f'{k}_unit'])}" for k in beyond if k != "share"]
    yield f"    beyond    {beyond['share']:.1%} of the samples lie beyond the fitted data" + (
        f": {', '.join(where)}" if where else ""
    )
    rows = [
        [
            f"{row['velocity'][0]:.3g} to {row['velocity'][1]:.3g}",
            f"{row['share']:.0%}",
            of("rmse", row),
            of("bias", row),
        ]
        for row in found["regions"]
    ]
    yield from aligned([[f"at {validation['velocity_unit']}", "samples", "RMS error", "bias"], *rows], indent=4)
