"""Vector signals: a signal of a group of axes, or an array. They are written out as scalars before a run is built."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from twinrig.config.expressions import MAX_CHARACTERS, MAX_EXPANDED_CHARACTERS, names_in, tokens_of
from twinrig.config.messages import suggest
from twinrig.config.motion import unit_for
from twinrig.loop.arrays import elements, port_of, sizes_of
from twinrig.loop.axis import SETPOINT, original_signal
from twinrig.util.errors import ConfigError

# For each function that reduces a vector: the form of the result, the form of a member, and the text between members.
_REDUCTIONS = {
    "min": ("min({members})", "{0}", ",\n"),
    "max": ("max({members})", "{0}", ",\n"),
    "sum": ("({members})", "({0})", "\n+ "),
    "mean": ("(({members}) / {count})", "({0})", "\n+ "),
    "norm": ("sqrt({members})", "({0}) * ({0})", "\n+ "),
    "all": ("({members})", "({0})", "\nand "),
    "any": ("({members})", "({0})", "\nor "),
}


@dataclass(frozen=True)
class Vectors:
    """The vectors of a rig and a scenario, and the rig's named poses."""

    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    arrays: Mapping[str, int] = field(default_factory=dict)  # the size of each, such as `plant.gyro`; 0 for a scalar
    joints: Mapping[str, str] = field(default_factory=dict)  # each axis's joint in the plant's model
    keyframes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # each has the axes' positions
    linear: Collection[str] = ()  # the linear axes

    def with_signals(self, signals: Iterable[str]) -> "Vectors":
        """Add the arrays that these scalar signals are the elements of."""
        return replace(self, arrays={**self.arrays, **sizes_of(signals)})

    def axes(self, name: str) -> list[str]:
        """Return the members of a group. Any other name stands for itself."""
        return list(self.groups.get(name, [name]))

    def scalars(self, name: str) -> list[str]:
        """Return the signals that a name stands for, in order. Raises ConfigError for an index beyond the end."""
        vector, _, index = name.rstrip("]").partition("[")
        if not (members := self._members(vector)) or (index and not index.isdecimal()):
            return [name]
        if index and int(index) >= len(members):
            raise ConfigError(f"names {name}, but {vector} has {len(members)} elements, counted from 0.")
        return [members[int(index)]] if index else members

    def command_unit(self, axis: str, field: str) -> str:
        """Return the unit of a field of the axis's command."""
        return unit_for(SETPOINT[field], axis in self.linear)

    def check_plant_signal(self, name: str) -> None:
        """Raise ConfigError if the name has the form of a plant's signal, but is none."""
        prefix = "plant.seen." if name.startswith("plant.seen.") else "plant."
        known = [prefix + array.removeprefix("plant.") for array in self.arrays if array.startswith("plant.")]
        if name.startswith(prefix) and known and port_of(name) not in known:
            raise ConfigError(f"names {name}, which is not a signal of the plant. {suggest(port_of(name), known)}")

    def condition(self, text: str, quantifier: str = "all") -> str:
        """Write out a condition, which must hold for `all` members of its vectors, or for `any`. Raises ConfigError."""
        members = self._for_each_member(self._reduced(text))
        return _joined(quantifier, members)[1:-1] if len(members) > 1 else members[0]

    def value(self, text: str) -> str:
        """Write out an expression that must be one number. Raises ConfigError."""
        first, *others = self._for_each_member(self._reduced(text))
        if others:
            raise ConfigError(
                f"is a vector, but one number is needed. Write max({text}), min, sum, mean or norm, or name one member."
            )
        return first

    def _members(self, name: str) -> list[str]:
        owner, dot, rest = name.partition(".")
        if dot and owner in self.groups:
            return [f"{axis}.{rest}" for axis in self.groups[owner]]
        return elements(name, self.arrays.get(original_signal(name), 0))

    def _reduced(self, text: str) -> str:
        """Write out each reduction of a vector, the innermost first."""
        if len(text) > MAX_CHARACTERS or not any(self.scalars(name) != [name] for name in names_in(text)):
            return text
        calls, parts = [], [""]  # of each open bracket: its function, if it may be a reduction; and its text so far
        for before, token in itertools.pairwise([None, *tokens_of(text)]):
            assert token
            if token["symbol"] == "(":
                calls.append(before["name"] if before and before["name"] in _REDUCTIONS else "")
                parts.append("")
            elif token["symbol"] == ")" and calls:
                function, inner = calls.pop(), parts.pop()
                if function and (members := self._for_each_member(inner)) != [inner]:
                    parts[-1] = re.sub(r"\w+$", "", parts[-1]) + _joined(function, members)
                else:
                    parts[-1] += f"{' ' * parts[-1].endswith(('and', 'or', 'not'))}({inner})"
            else:
                if token["symbol"] == "," and calls:  # with several arguments, `min` and `max` act on each member
                    calls[-1] = ""
                parts[-1] += token[0]
        return "(".join(parts)

    def _for_each_member(self, text: str) -> list[str]:
        tokens = tokens_of(text)
        scalars = {token["name"]: self.scalars(token["name"]) for token in tokens if token["name"]}
        sizes = {len(members): name for name, members in scalars.items() if len(members) > 1}
        if len(sizes) > 1:
            listed = " and ".join(f"{name} ({size})" for size, name in sizes.items())
            raise ConfigError(f"combines vectors of different sizes: {listed}. Reduce one, as in max(...).")

        def of_member(token: re.Match[str], index: int) -> str:
            members = scalars.get(token["name"])
            return token[0].replace(token["name"], members[index % len(members)]) if members else token[0]

        return ["".join(of_member(token, index) for token in tokens) for index in range(max(sizes, default=1))]


def _joined(function: str, members: Sequence[str]) -> str:
    whole, form, between = _REDUCTIONS[function]
    if sum(map(len, members)) > MAX_EXPANDED_CHARACTERS:
        raise ConfigError(f"has over {MAX_EXPANDED_CHARACTERS} characters with its vectors written out. Split it.")
    return whole.format(members=between.join(map(form.format, members)), count=len(members))
