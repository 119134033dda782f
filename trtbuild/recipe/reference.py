"""The recipe's JSON Schema and its reference page, both from the typed schema."""

import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from trtbuild.recipe.schema import Recipe
from trtbuild.recipe.validate import section_in

_STEPS: dict[Any, str] = {dict: ".<name>.", list: "[]."}


def json_schema() -> dict[str, Any]:
    """For editors. It takes the short forms that recipes may use, and requires nothing that another file may give."""
    schema = Recipe.model_json_schema()
    sections, text = schema["$defs"], {"type": "string"}

    def also(owner: dict[str, Any], key: str, *forms: dict[str, Any]) -> None:
        field = owner["properties"][key]
        owner["properties"][key] = {"description": field.get("description", ""), "anyOf": [field, *forms]}

    for owner, keys in (
        (schema, ("algorithm", "target")),
        (sections["Override"], ("algorithm", "layers", "op", "tensors")),
    ):
        for key in keys:
            also(owner, key, text)
    for key in ("inputs", "outputs", "softmax", "argmax"):
        also(sections["Edit"], key, text)
    also(sections["Edit"], "topk", {"type": "integer"})
    shape = {"type": "array", "items": {"type": "integer"}}
    also(sections["Input"], "shape", shape, {"type": "array", "items": shape}, {"$ref": "#/$defs/Profile"})
    also(sections["Input"], "image", text)
    also(sections["Target"], "compute_capability", {"type": "number"})
    for key in ("mean", "std"):
        also(sections["Image"], key, {"type": "number"})
    for key in ("inputs", "outputs", "plugins"):
        entries = schema["properties"][key]
        entries["additionalProperties"] = {"anyOf": [entries["additionalProperties"], {"type": "null"}]}
    schema["properties"] |= {
        "extends": {"description": "Recipes that this one builds on.", "type": ["string", "array"]},
        "defaults": {"description": "Hydra's defaults list.", "type": "array"},
        "hydra": {"description": "Hydra's own settings, such as a launcher's.", "type": "object"},
    }
    del schema["required"], sections["Image"]["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "trtbuild recipe"}


def page() -> str:
    """Every key as a row of a Markdown table."""
    introduction = (
        "Generated from the schema by `scripts/write-reference`. [Recipes](recipes.md) says how they compose."
    )
    header = ["# Recipe reference", "", introduction, "", "| key | default | meaning |", "|---|---|---|"]
    return "\n".join([*header, *_rows(Recipe, ""), ""])


def _rows(kind: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        inner, choices = section_in(field.annotation), _choices(field.annotation)
        has_default = not field.is_required() and field.default_factory is None and field.default is not None
        default = f"`{json.dumps(field.default).replace(chr(34), '')}`" if has_default else ""
        options = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        yield f"| `{prefix}{name}` | {default} | {field.description}{options} |"
        if inner and (name != "algorithm" or not prefix):
            step = _STEPS.get(typing.get_origin(field.annotation), ".")
            yield from _rows(inner, f"{prefix}{name}{step}")


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]
