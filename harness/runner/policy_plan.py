"""Describes for `plan.json` what a policy's wiring and source code show about its outputs and its use of time."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

from twinrig.graph.build import RunGraph
from twinrig.graph.control.components import BoundComponent
from twinrig.loop.arrays import port_of
from twinrig.loop.block import Block, assigned_fields

_FAULTED_CLOCK_FIELDS = frozenset({"time_s", "dt_s"})
_OUTPUTS_ARGUMENT, _CLOCK_ARGUMENT = 1, 4


def policy_use_of(graph: RunGraph) -> dict[str, Any] | None:
    """Return the fields of `PlannedPolicy`, or None for an external controller or for `steps`."""
    components = graph.binding.components
    if not (policy := next((part for part in components if part.key == "policy"), None)):
        return None
    commands = {field: signal for field, signal in policy.outputs.items() if field in policy.spec.connect}
    on_policy_clock = [part for part in components if part.key not in ("world", "fallback")]
    assigned = _always_assigned(policy)
    skippable = {signal for field, signal in commands.items() if field not in assigned}
    certain_axes = {signal.partition(".")[0] for signal in commands.values() if signal not in skippable}
    return {
        "is_connected": bool(commands) or any(map(graph.is_read, policy.outputs.values())),
        "skippable_commands": sorted(signal for signal in skippable if signal.partition(".")[0] not in certain_axes),
        "reads_time": any(_reads_time(part.spec.block) for part in on_policy_clock)
        or any("policy.time" in part.inputs.values() for part in components),
    }


def _syntax_of(block: Block) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(block.function))).body[0]


def _reads_time(block: Block) -> bool:
    """Whether the function names the time or the period, or passes its clock on."""
    nodes, clock = list(ast.walk(_syntax_of(block))), block.function.__code__.co_varnames[_CLOCK_ARGUMENT]
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == clock}
    fields = [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
    return len(fields) < len(uses) or not _FAULTED_CLOCK_FIELDS.isdisjoint(fields)


def _always_assigned(policy: BoundComponent) -> set[str]:
    """Return the outputs that get a value in every call. Only a user's compiled function, or C, can skip one."""
    spec = policy.spec
    if spec.block.name.endswith(".step_c"):
        return set()
    if spec.hosted or not spec.code or not isinstance(function := _syntax_of(spec.block), ast.FunctionDef):
        return set(spec.writes)
    assigned = _assigned_in(function.body, spec.block.function.__code__.co_varnames[_OUTPUTS_ARGUMENT])
    return {field for field in spec.writes if port_of(field) in assigned}


def _fills_arrays(statement: ast.stmt) -> bool:
    """Whether it is a loop that assigns elements, with no branch that could skip them."""
    nodes = list(ast.walk(statement))
    has_elements = any(isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes)
    return isinstance(statement, ast.For) and has_elements and not any(isinstance(node, ast.If) for node in nodes)


def _assigned_in(statements: Sequence[ast.stmt], record: str) -> set[str]:
    """Return the fields of `record` that the statements assign on every path."""
    assigned: set[str] = set()
    for number, statement in enumerate(statements):
        nodes = list(ast.walk(statement))
        may_return = any(isinstance(node, ast.Return) for node in nodes)
        if isinstance(statement, ast.If):
            rest = statements[number + 1 :] if may_return else ()
            first, second = (_assigned_in([*branch, *rest], record) for branch in (statement.body, statement.orelse))
            assigned |= first & second
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign) or _fills_arrays(statement):
            stores = assigned_fields(nodes)
            assigned |= {node.attr for node in stores if isinstance(node.value, ast.Name) and node.value.id == record}
        if may_return:
            break
    return assigned
