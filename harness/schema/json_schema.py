"""JSON Schema for scenario and rig files, with every installed kind in it."""

from typing import Any

from twinrig.config.registry import FileKind, Group, plugins
from twinrig.schema.rig import RigConfig
from twinrig.schema.scenario import ScenarioConfig
from twinrig.sdk.component import keys_of

_USERS_OWN = {"type": "object", "required": ["kind"], "properties": {"kind": {"type": "string", "pattern": r"\.py:"}}}


def json_schema(kind: FileKind) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def of(model: Any) -> dict[str, Any]:
        schema: dict[str, Any] = model.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    def any_of(group: Group, key: str, *others: dict[str, Any]) -> dict[str, Any]:
        choices = []
        for name, point in sorted(plugins(group).items()):
            choices.append(of(keys_of(point.load())))
            choices[-1]["properties"][key] = {"const": name}
            if (group, name) == ("links", "bridged"):  # it takes any of python-can's interfaces
                choices[-1]["properties"][key] = {
                    "type": "string",
                    "not": {"enum": sorted(plugins(group).keys() - {name})},
                }
            if group == "drivers":
                choices[-1]["properties"]["twin"] = {"$ref": "#/$defs/twin"}
        return {"anyOf": [*choices, *others]}

    schema = of(ScenarioConfig if kind == "scenario" else RigConfig)
    keys = schema["properties"]
    if kind == "scenario":
        keys["policy"], keys["world"] = any_of("policies", "kind", _USERS_OWN), any_of("worlds", "kind", _USERS_OWN)
        keys["shadow"] = definitions["AuthorityConfig"]["properties"]["fallback"] = {"$ref": "#/properties/policy"}
        keys["extends"], keys["matrix"] = (
            {"type": "string"},
            {"type": "object", "additionalProperties": {"type": "array"}},
        )
        keys["inputs"]["additionalProperties"] = of(plugins("policies")["profile"].load().as_input)
        schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["extends", "name"]}]
        keys["faults"]["items"] = any_of("faults", "kind")
        keys["bus"]["items"] = any_of("buses", "kind")
    else:
        keys["links"]["additionalProperties"] = any_of("links", "interface")
        keys["axes"]["additionalProperties"] = any_of("drivers", "driver")
        keys["sensors"]["additionalProperties"] = any_of("sensors", "kind")
        definitions["twin"] = any_of("twins", "kind", _USERS_OWN, {"type": "object", "required": ["posterior"]})
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"twinrig {kind}"}
    return dict(_without_defaults(schema | header | {"$defs": definitions}))


def _without_defaults(node: Any) -> Any:
    """A model's defaults are bare SI numbers, which an editor must not offer for a file."""
    if isinstance(node, dict):
        return {key: _without_defaults(value) for key, value in node.items() if key != "default"}
    return [_without_defaults(item) for item in node] if isinstance(node, list) else node
