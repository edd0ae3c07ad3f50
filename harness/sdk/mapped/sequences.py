"""The enable, disable and clear sequences: their table, the host's progress through it, and the drive's."""

from collections.abc import Sequence
from typing import Annotated

from twinrig.loop.axis import Activity, EncoderInputs, State
from twinrig.loop.block import VALUES_BYTES
from twinrig.loop.jit.primitives import address_of, record_at
from twinrig.loop.jit.structs import Array, Struct
from twinrig.loop.layout import Values
from twinrig.sdk.mapped.keys import DriveMapping, StepConfig
from twinrig.sdk.mapped.slots import CONTROL_COUNT, Parameters, Slot, Slots
from twinrig.sdk.messages.catalogue import SignalRef
from twinrig.sdk.messages.packing import FieldKind, slots_of
from twinrig.sdk.messages.pages import MAX_MASK_BITS, MuxedMessage, PageBuilder
from twinrig.util.errors import ConfigError, ErrorCollector, KeyPath

KEYS = ("enable_sequence", "disable_sequence", "clear_sequence")
_DEFAULT_WAIT_S, _ENABLE_WITHIN_S, _OTHER_WITHIN_S = 0.03, 1.0, 0.1


class Step(Struct):
    """A row of the table of steps."""

    until: float  # the bits of the slot CONDITIONS that it waits for
    wait_s: float
    within_s: float
    page: float  # the index of the page that it sends, or -1
    controls: Annotated[Array[float], "f8", CONTROL_COUNT]


_STEP_BYTES = Step.dtype.itemsize


def wait_s_of(step: StepConfig) -> float:
    return (0.0 if step.until else _DEFAULT_WAIT_S) if step.wait is None else step.wait


def longest_s_of(step: StepConfig, key: str) -> float:
    within_s = step.within or (_ENABLE_WITHIN_S if key == "enable_sequence" else _OTHER_WITHIN_S)
    return max(wait_s_of(step), within_s if step.until else 0.0)


class Sequences:
    """A builder of the table of steps. It adds the signals that the steps set and wait for to the pages."""

    def __init__(self, builder: PageBuilder, mapping: DriveMapping, errors: ErrorCollector) -> None:
        self._builder, self._mapping = builder, mapping
        self._controls: dict[str, SignalRef] = {}
        self._values: dict[KeyPath, dict[str, float]] = {}  # what each step sets
        self.conditions: list[KeyPath] = []  # for each bit of the slot CONDITIONS, the key that it tests
        for key in KEYS:
            for index, step in enumerate(getattr(mapping, key)):
                self._add(step, (key, index), errors)
        for key, other in (KEYS[:2], KEYS[1::-1]):
            if getattr(mapping, other) and not getattr(mapping, key):
                errors.add(f"is missing, and `{other}` needs it. Add it.", key)
        if mapping.clear_sequence and mapping.command.clear:
            errors.add("is given, and so is `command.clear`. Delete one.", "clear_sequence")

    @property
    def sent_messages(self) -> set[str]:
        return {step.send for key in KEYS for step in getattr(self._mapping, key) if step.send}

    @property
    def ends(self) -> dict[str, int]:
        """The index of each sequence's last step."""
        enable, disable, clear = (len(getattr(self._mapping, key)) for key in KEYS)
        return {"last_enable": enable, "last_disable": enable + disable, "last_clear": enable + disable + clear}

    def _add(self, step: StepConfig, where: KeyPath, errors: ErrorCollector) -> None:
        catalogue, self._values[where] = self._builder.catalogue, {}
        for name, text in step.set.items():
            with errors:
                found = catalogue.find(name, *where, "set", name)
                self._values[where][name] = found.raw_value(text, found.where)
                if name not in self._controls:
                    if len(self._controls) == CONTROL_COUNT:
                        raise ConfigError(
                            f"is one signal too many: the sequences can set {CONTROL_COUNT}.", *found.where
                        )
                    self._builder.add(found, True, found.field(FieldKind.NUMBER, Slot.CONTROL + len(self._controls)))
                    self._controls[name] = found
        for name, wanted in step.until.items():
            with errors:
                found = catalogue.find(name, *where, "until", name)
                raw, bit = found.masked_value(wanted.value, wanted.mask, found.where), len(self.conditions)
                if bit == MAX_MASK_BITS:
                    raise ConfigError(f"is one too many: the sequences can wait for {bit} values.", *found.where)
                self._builder.add(
                    found, False, found.field(FieldKind.TEST, Slot.CONDITIONS, raw=raw, mask=wanted.mask, meaning=bit)
                )
                self.conditions.append(found.where)
        if step.send:
            with errors:
                self._builder.use(catalogue.message(step.send, (*where, "send")), True, (*where, "send"))

    def table(self, pages: Sequence[MuxedMessage]) -> list[list[float]]:
        """Return the rows of `Step`. Raises ConfigError if the sequences could leave the drive enabled."""
        idle = {name: found.default_raw for name, found in self._controls.items()}
        for where, values in self._values.items():
            idle |= values if where[0] == "disable_sequence" else {}
        rows, current = [self._row(StepConfig.model_construct(), (), idle, pages)], idle
        for where, values in self._values.items():
            key, index = str(where[0]), int(where[1])
            steps = getattr(self._mapping, key)
            current = (idle if (key, index) == ("clear_sequence", 0) else current) | values
            current = idle if key == "disable_sequence" and index == len(steps) - 1 else current
            rows.append(self._row(steps[index], where, current, pages))
        self._check_only_enabling_enables(rows)
        return rows

    def _row(
        self, step: StepConfig, where: KeyPath, values: dict[str, float], pages: Sequence[MuxedMessage]
    ) -> list[float]:
        until = sum(1 << bit for bit, key in enumerate(self.conditions) if key[:2] == where)
        page = next((index for index, page in enumerate(pages) if page.name == step.send and page.row["is_sent"]), -1)
        controls = [values[name] for name in self._controls]
        longest_s = longest_s_of(step, str(where[0])) if where else 0.0
        return [until, wait_s_of(step), longest_s, page, *controls, *[0.0] * (CONTROL_COUNT - len(controls))]

    def _check_only_enabling_enables(self, rows: list[list[float]]) -> None:
        """Refuse a disable sequence that ends with, and a clear sequence that contains, what enables the drive."""
        if not (last := self.ends["last_enable"]):
            return
        enabling = next((row for row in reversed(rows[1 : last + 1]) if row[3] >= 0), rows[last])[3:]
        sends_its_own = any(
            row[3] >= 0 and row[3:] != enabling for row in rows[last + 1 : self.ends["last_disable"] + 1]
        )
        if rows[0][4:] == rows[last][4:] and not sends_its_own:
            raise ConfigError("undoes nothing that `enable_sequence` does, so the drive would stay enabled.", KEYS[1])
        for index, row in enumerate(rows[self.ends["last_disable"] + 1 :]):
            if row[3:] == enabling:
                raise ConfigError("sends what enables the drive. Clearing errors must never do that.", KEYS[2], index)


def step_at(steps: Values, index: float) -> Step:
    return record_at(address_of(steps) + VALUES_BYTES + int(index) * _STEP_BYTES, Step)


def set_controls(state: Slots, step: Step) -> None:
    for index in range(CONTROL_COUNT):
        slots_of(state)[Slot.CONTROL + index] = step.controls[index]


class HostProgress(Slots):
    step: float
    step_s: float  # when it began
    is_up: float  # 1 once the enable sequence has finished


def next_step(
    inputs: EncoderInputs, activity: float, ends: Parameters, host: HostProgress, now_s: float, steps: Values
) -> float:
    """Return the step that the host is in during this tick."""
    step, row = host.step, step_at(steps, host.step)
    is_met = int(inputs.drive_status_bits) & int(row.until) == row.until and now_s - host.step_s >= row.wait_s
    is_over = is_met or now_s - host.step_s >= row.within_s
    is_enabling, is_disabling = 0 < step <= ends.last_enable, ends.last_enable < step <= ends.last_disable
    if Activity.COMMAND <= activity <= Activity.BRAKE:  # the drive is enabled already, even if by another process
        host.is_up = 1.0
        return ends.last_enable
    if step > ends.last_disable and activity != Activity.DISABLE:  # clearing
        return step if not is_over else step + 1 if step < ends.last_clear else 0.0
    if activity == Activity.ZERO_TORQUE:
        host.is_up = not ends.last_enable or (step == ends.last_enable and (is_met or host.is_up != 0))
        return min(1.0, ends.last_enable) if not is_enabling else min(step + is_met, ends.last_enable)
    if activity <= Activity.POLL and not is_disabling:
        return step
    host.is_up = 0.0
    if activity != Activity.DISABLE and not is_disabling:
        return 0.0
    if inputs.drive_state != State.ENABLED:  # the earlier steps could enable it
        return ends.last_disable
    return min(step + is_over if is_disabling else ends.last_enable + 1, ends.last_disable)


class DriveProgress(Slots):
    progress: float  # the number of steps of the enable sequence that the drive has received


def is_step(state: Slots, step: Step, page: int) -> bool:
    """Whether the received values, and the page that has just arrived, are those of the step."""
    is_equal = step.page < 0 or step.page == page
    for index in range(CONTROL_COUNT):
        is_equal &= slots_of(state)[Slot.CONTROL + index] == step.controls[index]
    return is_equal


def follow_commands(page: int, ends: Parameters, drive: DriveProgress, steps: Values) -> None:
    """Advance or reset a drive's progress through the enable sequence, after it has received a page."""
    reached, following = step_at(steps, drive.progress), step_at(steps, min(drive.progress + 1, ends.last_enable))
    is_undone = False
    for index in range(CONTROL_COUNT):
        value = slots_of(drive)[Slot.CONTROL + index]
        is_undone |= value != reached.controls[index] and value != following.controls[index]
    is_enabling = is_disabling = False
    for index in range(1, int(ends.last_disable) + 1):
        is_enabling |= index <= ends.last_enable and step_at(steps, index).page == page
        is_disabling |= index > ends.last_enable and step_at(steps, index).page == page
    if is_undone or (is_disabling and not is_enabling):
        drive.progress = 0.0
    while drive.progress < ends.last_enable and is_step(drive, step_at(steps, drive.progress + 1), page):
        drive.progress += 1


def join_running(ends: Parameters, drive: DriveProgress, steps: Values) -> None:
    """Take the last step's values as proof that the drive is enabled, for a decoder that may have missed the start."""
    has_messages = False
    for index in range(1, int(ends.last_enable) + 1):
        has_messages |= step_at(steps, index).page >= 0
    if not has_messages and is_step(drive, step_at(steps, ends.last_enable), -1):
        drive.progress = ends.last_enable
