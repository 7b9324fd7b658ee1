"""Short ways to write JSON schemas."""

from typing import Any

Schema = dict[str, Any]

FLAG: Schema = {"type": "boolean"}
NUMBER: Schema = {"type": "number"}
COUNT: Schema = {"type": "integer", "minimum": 0}
OBJECT: Schema = {"type": "object"}


def text(**keywords: object) -> Schema:
    return {"type": "string", **keywords}


def span(kind: str, least: float, greatest: float) -> Schema:
    return {"type": kind, "minimum": least, "maximum": greatest}


def array(items: Schema, most: int | None = None, **keywords: object) -> Schema:
    return {"type": "array", "items": items, **keywords} | ({"maxItems": most} if most else {})


def table(values: Schema, **keywords: object) -> Schema:
    return {"type": "object", "additionalProperties": values, **keywords}


def either(*ways: Schema) -> Schema:
    return {"anyOf": list(ways)}


def nullable(schema: Schema) -> Schema:
    return either(schema, {"type": "null"})


def one_of(*values: str) -> Schema:
    return text(enum=list(values))


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def note(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


def record(optional: dict[str, Schema] | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}
