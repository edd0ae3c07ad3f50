"""The terminal summaries of `calibrate`, `validate`, `track` and `suggest`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from twinrig.config.units import show
from twinrig.record.analyses.posterior import ParameterEstimate, PosteriorDocument, RecordingInfo, describe_model
from twinrig.record.analyses.suggestion import SuggestionDocument
from twinrig.record.analyses.track import Alarm, CredibleInterval, TrackDocument, TrackedParameter
from twinrig.record.analyses.validation import SignalResult, ValidationDocument, Verification
from twinrig.schema.posterior import posterior_notes
from twinrig.util.tables import aligned

_STRONG_CORRELATION = 0.8
_NOTABLE_EXTRAPOLATION = 0.25
_RANKS_SHOWN, _REJECTIONS_SHOWN = 8, 3


def _labelled(label: str, texts: Iterable[str]) -> list[str]:
    return [f"  {label:<12}{text}" for text in texts]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", *aligned([header, *rows]), ""]


def _interval(interval: ParameterEstimate | CredibleInterval) -> str:
    return f"{interval.low:.4g} to {interval.high:.4g}"


def _data_lines(recordings: Sequence[RecordingInfo]) -> Iterator[str]:
    for info in recordings:
        yield from _labelled("data", [f"{info.name}: {info.duration_s:.4g} s, {info.source}, {info.date[:10]}"])
        yield from _labelled("", info.notes)


def describe_posterior(posterior: PosteriorDocument) -> str:
    diagnostics, correlations = posterior.diagnostics, posterior.correlations
    lines = [f"Calibration of {posterior.name}, {describe_model(posterior.form)} ({posterior.source})"]
    lines += _data_lines(posterior.recordings)
    lines += _table(
        ["parameter", "median", "95% credible interval"],
        [[name, show(value.median, value.unit), _interval(value)] for name, value in posterior.parameters.items()],
    )
    fits = [
        f"{signal}: RMS error {show(fit.rmse, fit.unit)}, "
        f"model discrepancy {show(posterior.discrepancy[signal].rms, fit.unit)}, "
        f"{fit.samples} samples ({fit.independent_samples:.0f} effectively independent)"
        for signal, fit in posterior.fit.items()
    ]
    lines += _labelled("fit", fits)
    state = "converged" if diagnostics.converged else "NOT CONVERGED, so do not trust the intervals"
    mixing = f"R-hat {diagnostics.rhat:.3f}, effective sample size {diagnostics.effective_sample_size:.0f}"
    lines += _labelled("sampler", [f"{state}: {mixing}"])
    lines += _labelled("WARNING", (f"{name} is at a bound of its prior; see the note" for name in posterior.at_bounds))
    correlated = [
        f"{first} and {second} ({value:+.2f})"
        for (row, first), (column, second) in itertools.combinations(enumerate(correlations.names), 2)
        if abs(value := correlations.matrix[row][column] or 0.0) >= _STRONG_CORRELATION
    ]
    lines += _labelled("correlated", correlated)
    if scores := ", ".join(f"{score.form} {score.relative_error:.2f}" for score in posterior.forms):
        lines += _labelled("models", [f"relative error on held-out data: {scores}"])
    return "\n".join(lines + _labelled("note", posterior_notes(posterior)))


def describe_validation(validation: ValidationDocument) -> str:
    verdict = "PASS" if validation.passed else "FAIL"
    lines = [f"{verdict} validation of {validation.name}, {describe_model(validation.form)} ({validation.source})"]
    lines += [*_labelled("because", validation.reasons), *_data_lines(validation.recordings)]
    for signal, result in validation.signals.items():
        lines += ["", *_signal_lines(signal, result, validation)]
    lines += ["", f"  {_describe_self_checks(validation.verification)}"]
    return "\n".join(lines + _labelled("note", validation.warnings))


def _describe_self_checks(verification: Verification) -> str:
    checks = {f"step size for {signal}": check.passed for signal, check in verification.step_size.items()}
    checks |= {check.name: check.passed for check in verification.closed_forms}
    failed = ", ".join(name for name, passed in checks.items() if not passed)
    return f"Model self-checks FAILED: {failed}" if failed else "Model self-checks passed"


def _signal_lines(signal: str, result: SignalResult, validation: ValidationDocument) -> Iterator[str]:
    def shown(value: float) -> str:
        return show(value, result.unit)

    tolerances, whiteness, extrapolation = validation.tolerances, result.whiteness, result.extrapolation
    method = f"predicted up to {result.horizon_s:g} s ahead" if result.horizon_s else "free-run simulation"
    limits = ", ".join(f"{statistic} {shown(limit)}" for statistic, limit in tolerances.signals[signal].items())
    yield f"  {signal}, {method}"
    yield f"    error          RMS {shown(result.rmse)}, 99% within {shown(result.p99)}, largest {shown(result.max)}"
    yield f"    tolerance      {limits}{' (default, derived from the fit)' if signal in tolerances.defaulted else ''}"
    if result.horizon_s:
        yield f"    free run       RMS {shown(result.free_run_rmse)}"
    yield f"    95% band       covers {result.coverage:.1%} of the samples, typically ±{shown(result.band_half_width)}"
    colour = "white" if whiteness.is_white else "not white"
    yield f"    residuals      {colour}, autocorrelation {whiteness.autocorrelation:.2f}"
    outside = f"{extrapolation.share:.1%} of the samples are outside the calibrated range of velocity and torque"
    yield f"    extrapolation  {outside}"
    if (velocity := extrapolation.velocity) and (torque := extrapolation.torque):
        velocities = f"{velocity[0]:.4g} to {show(velocity[1], validation.velocity_unit)}"
        torques = f"{torque[0]:.4g} to {show(torque[1], validation.torque_unit)}"
        yield f"                   those samples span {velocities} and {torques}, in combinations that were not fitted"
    rows = [
        ["{:.4g} to {:.4g}".format(*region.velocity), f"{region.share:.0%}", shown(region.rmse), shown(region.bias)]
        for region in result.regions
    ]
    yield from aligned([[f"velocity ({validation.velocity_unit})", "samples", "RMS error", "bias"], *rows], indent=4)


def describe_alarm(alarm: Alarm) -> str:
    return (
        f"{alarm.kind} at {alarm.recording_time_s:.2f} s of {alarm.recording}: no parameter values explain "
        f"{alarm.signal}, whose residual is {alarm.statistic:.2f} times the alarm threshold"
    )


def describe_track(track: TrackDocument) -> str:
    state = "ALARM" if track.alarms else "DRIFT" if track.drifted else "QUIET"
    lines = [f"{state} track of {track.name}, {describe_model(track.form)} ({track.source})"]
    lines += _labelled("alarm", map(describe_alarm, track.alarms))
    lines += _labelled("data", (f"{info.name}: {info.duration_s:.4g} s, {info.source}" for info in track.recordings))
    lines += _table(
        ["parameter", "final estimate", "95% interval", "calibrated interval", ""],
        [
            [name, show(value.median, value.unit), _interval(value), _interval(value.calibrated), _drift(value)]
            for name, value in track.parameters.items()
        ],
    )
    rate = f"set for false alarms in {100 * track.false_alarm_rate:g}% of runs"
    lines += _labelled("residual", [f"at most {track.statistic:.2f} times the alarm threshold, which is {rate}"])
    notes = []
    if track.extrapolation >= _NOTABLE_EXTRAPOLATION:
        share = f"{track.extrapolation:.0%}"
        notes.append(f"{share} of the data is outside the calibrated range, where the threshold is higher.")
    if track.alarms:
        notes.append("The model no longer fits the data, so do not trust these values.")
    elif track.drifted:
        notes.append("The model still fits, but its parameters have drifted. Calibrate again.")
    return "\n".join(lines + _labelled("note", notes))


def _drift(parameter: TrackedParameter) -> str:
    if parameter.drifted_since_s is not None:
        return f"drifted, since {parameter.drifted_since_s:.2f} s"
    return f"outside for {parameter.outside_s:.3g} s, then returned" if parameter.outside_s else ""


def describe_suggestion(suggestion: SuggestionDocument) -> str:
    where = f"{suggestion.axis} of {suggestion.rig}"
    lines = [f"Excitations for {suggestion.name} on {where}, {suggestion.duration_s:g} s each (simulated)", ""]
    rows = [
        [row.title, f"{row.gain_bits:.1f} bits", f"{row.velocity_share:.0%}", f"{row.torque_share:.0%}"]
        for row in suggestion.ranking[:_RANKS_SHOWN]
    ]
    lines += aligned([["excitation", "information gain", "of speed limit", "of torque limit"], *rows])
    if rest := suggestion.ranking[_RANKS_SHOWN:]:
        lines.append(f"  and {len(rest)} more, down to {rest[-1].gain_bits:.1f} bits")
    titles_by_reason: dict[str, list[str]] = {}
    for rejected in suggestion.ruled_out:
        titles_by_reason.setdefault(rejected.reason, []).append(rejected.title)
    for reason, titles in titles_by_reason.items():
        lines += ["", f"  ruled out {reason}:", *(f"    {title}" for title in titles[:_REJECTIONS_SHOWN])]
        if hidden := titles[_REJECTIONS_SHOWN:]:
            lines.append(f"    and {len(hidden)} more")
    lines += _table(
        ["parameter", "standard deviation now", "expected after", "narrower by"],
        [
            [name, show(value.sd, value.unit), show(value.expected_sd, value.unit), f"{value.narrowing:.1f} times"]
            for name, value in suggestion.parameters.items()
        ],
    )
    return "\n".join(lines + _labelled("note", suggestion.notes)).rstrip()
