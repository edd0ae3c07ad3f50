"""A posterior, for a terminal.

A validation, for a terminal.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.config.units import show
from twinrig.schema.posterior import posterior_notes
from twinrig.util.tables import aligned

_STRONG_CORRELATION = 0.8


def data_lines(document: Mapping[str, Any]) -> Iterator[str]:
    for data in document["data"]:
        yield f"  data      {data['name']}: {data['duration_s']:.4g} s, {data['source']}, {data['date'][:10]}"
        yield from (f"            {note}" for note in data["notes"])


def describe_posterior(posterior: Mapping[str, Any]) -> str:
    diagnostics, names = posterior["diagnostics"], posterior["correlations"]["names"]
    lines = [
        f"Posterior of {posterior['name']}, form {posterior['form']} ({posterior['source']})",
        *data_lines(posterior),
    ]
    rows = [
        [name, show(about["median"], about["unit"]), f"{about['low']:.4g} to {about['high']:.4g}"]
        for name, about in posterior["parameters"].items()
    ]
    lines += ["", *aligned([["parameter", "median", "95% interval"], *rows]), ""]
    for signal, fit in posterior["fit"].items():
        systematic = show(posterior["discrepancy"][signal]["rms"], fit["unit"])
        lines.append(
            f"  fit       {signal}: RMS error {show(fit['rmse'], fit['unit'])}, discrepancy {systematic}; its "
            f"{fit['samples']} samples are worth {fit['independent_samples']:.0f} independent ones"
        )
    state = "converged" if diagnostics["converged"] else "NOT CONVERGED, so do not trust the intervals"
    lines.append(
        f"  sampler   {state}: R-hat {diagnostics['rhat']:.3f}, {diagnostics['effective_draws']:.0f} effective draws"
    )
    strong = [
        f"{first} and {second} ({value:+.2f})"
        for n, (first, row) in enumerate(zip(names, posterior["correlations"]["matrix"], strict=True))
        for second, value in list(zip(names, row, strict=True))[n + 1 :]
        if abs(value or 0) >= _STRONG_CORRELATION
    ]
    lines += [f"  related   {', '.join(strong)}"] if strong else []
    lines += _form_lines(posterior)
    return "\n".join([*lines, *(f"  note      {note}" for note in posterior_notes(posterior))])


def _form_lines(posterior: Mapping[str, Any]) -> list[str]:
    shares = [f"{row['form']} {row['held_out_error']:.2f}" for row in posterior["forms"]]
    return [f"  forms     error on held-out data: {', '.join(shares)}"] if shares else []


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
