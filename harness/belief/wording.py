"""A posterior, for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.files.columns import aligned
from twinrig.files.posterior import posterior_notes
from twinrig.files.units import show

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
