"""Reads the OpenAPI document on standard input, and writes a method for each of its operations.

The methods' types come from datamodel-code-generator and openapi-typescript. They are given the
simplified document that this writes to the file named by its argument.
"""

import json
import keyword
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

HERE = Path(__file__).parent
NOTICE = "Generated from the OpenAPI document by clients/build. Do not edit."
JSON, LINES = "application/json", "application/x-ndjson"
# The server checks these, and says better what is wrong.
CHECKS = re.compile(
    "(min|max)(imum|Length|Items|Properties)|exclusive.*|pattern|propertyNames|uniqueItems|not"
)
# For each schema: what it is in a response, and what a Python argument may be.
SCALARS = {
    "Usd": ({"type": "string", "format": "decimal"}, "Decimal | int | str"),
    "UsdInput": ({"type": ["string", "number"]}, "Decimal | int | str"),
    "Time": ({"type": "string", "format": "date-time"}, "datetime | str"),
    "Span": ({"type": ["string", "number"]}, "timedelta | float | str"),
    "SpanOrZero": ({"type": ["string", "number"]}, "timedelta | float | str"),
}
PYTHON_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}


def main() -> None:
    document = json.load(sys.stdin)
    schemas = document["components"]["schemas"]
    schemas |= {name: schema for name, (schema, _) in SCALARS.items()}
    api = Api(schemas)
    document["components"]["schemas"] = {
        name: api.simplify(schema, name) for name, schema in schemas.items()
    }
    Path(sys.argv[1]).write_text(json.dumps(document))
    operations = [
        api.operation(method.upper(), path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    python = python_module(api, operations, document["info"]["version"])
    (HERE / "python/postern/_operations.py").write_text(python)
    (HERE / "typescript/src/operations.ts").write_text(typescript_module(operations))


@dataclass
class Argument:
    name: str
    place: str  # "path", "query" or "body"
    schema: Schema
    required: bool
    description: str


@dataclass
class Operation:
    id: str
    method: str
    path: str
    description: str
    arguments: list[Argument]
    has_body: bool
    # The name of its response's schema, if that is one JSON value.
    result: str | None
    streams: bool

    def within(self, *places: str) -> list[Argument]:
        return [it for it in self.arguments if it.place in places]


@dataclass
class Api:
    schemas: dict[str, Schema]

    def resolve(self, schema: Schema) -> Schema:
        return self.resolve(self.schemas[name_of(schema)]) if "$ref" in schema else schema

    def variants(self, schema: Schema) -> list[Schema]:
        """The plain schemas, but for null, that a value may match."""
        schema = self.resolve(schema)
        if "allOf" in schema:
            found: list[Schema] = [{}]
            for part in schema["allOf"]:
                found = [merge(it, other) for it in found for other in self.variants(part)]
            return found
        if choices := schema.get("oneOf", schema.get("anyOf")):
            found = [it for choice in choices for it in self.variants(choice)]
            return [merge(schema, it) for it in found] if "properties" in schema else found
        return [] if schema.get("type") == "null" else [schema]

    def simplify(self, schema: Schema, name: str) -> Schema:
        """Without `allOf` or checks, and with a name for each variant of a tagged union."""
        if "allOf" in schema:
            variants = self.variants(schema)
            about = {"description": schema["description"]} if "description" in schema else {}
            schema = (variants[0] if len(variants) == 1 else {"oneOf": variants}) | about
        simple = {key: it for key, it in schema.items() if not CHECKS.fullmatch(key)}
        # A newer server may add fields.
        if simple.get("additionalProperties") is False:
            del simple["additionalProperties"]
        for key, it in simple.items():
            if key == "properties":
                simple[key] = {field: self.simplify(it[field], name + camel(field)) for field in it}
            elif key in ("oneOf", "anyOf"):
                simple[key] = [self.simplify(each, camel(tag_of(each)) + name) for each in it]
            elif key in ("items", "additionalProperties") and isinstance(it, dict):
                simple[key] = self.simplify(it, f"{name}Item")
        simple.pop("title", None)
        return simple | {"title": name} if "properties" in simple else simple

    def operation(self, method: str, path: str, operation: Schema) -> Operation:
        arguments = [
            Argument(it["name"], it["in"], it["schema"], it["required"], it.get("description", ""))
            for it in operation.get("parameters", [])
        ]
        # `/sessions/{id}` takes a `session_id`, as a body may have an `id` of its own.
        if owner := re.search(r"(\w+)s/{id}", path):
            [id] = [it for it in arguments if it.name == "id"]
            id.name = f"{owner[1]}_id"
            path = path.replace("{id}", f"{{{id.name}}}")
        if body := operation.get("requestBody"):
            variants = self.variants(body["content"][JSON]["schema"])
            fields = {name: it for each in variants for name, it in each["properties"].items()}
            for name, schema in fields.items():
                required = all(name in each.get("required", []) for each in variants)
                arguments.append(Argument(name, "body", schema, required, description_of(schema)))
        content = min(operation["responses"].items())[1].get("content", {})
        result = name_of(content[JSON]["schema"]) if JSON in content else None
        if result and LINES in content:
            # The stream has a method of its own, which also reconnects.
            arguments = [it for it in arguments if it.name != "follow"]
        if len({it.name for it in arguments}) < len(arguments):
            sys.exit(f"{method} {path} has two arguments of one name")
        description = f"{operation['summary']}.\n\n{operation.get('description', '')}".strip()
        streams = not result and LINES in content
        name = operation["operationId"]
        return Operation(name, method, path, description, arguments, bool(body), result, streams)

    def python_type(self, schema: Schema) -> str:
        """As an argument, where `None` means that it is left out."""
        if "$ref" in schema and name_of(schema) in SCALARS:
            return SCALARS[name_of(schema)][1]
        if "$ref" in schema:
            is_model = any("properties" in it for it in self.variants(schema))
            return (
                f"models.{name_of(schema)}" if is_model else self.python_type(self.resolve(schema))
            )
        if "enum" in schema:
            return f"Literal{[it for it in schema['enum'] if it is not None]}"
        choices = schema.get("oneOf", schema.get("anyOf"))
        if isinstance(schema.get("type"), list):
            choices = [schema | {"type": it} for it in schema["type"]]
        if choices:
            types = [self.python_type(it) for it in choices if it.get("type") != "null"]
            return " | ".join(dict.fromkeys(types))
        match schema["type"]:
            case "array":
                return f"list[{self.python_type(schema['items'])}]"
            case "object":
                return f"Mapping[str, {self.python_type(schema['additionalProperties'])}]"
            case scalar:
                return PYTHON_TYPES[scalar]


def merge(first: Schema, second: Schema) -> Schema:
    return {
        "type": "object",
        "properties": first.get("properties", {}) | second.get("properties", {}),
        "required": first.get("required", []) + second.get("required", []),
    }


def name_of(reference: Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def description_of(schema: Schema) -> str:
    parts = [schema, *schema.get("oneOf", [])]
    return next((it["description"] for it in parts if "description" in it), "")


def tag_of(variant: Schema) -> str:
    """The value of its constant field, or else the name of its first."""
    fields = variant.get("properties", {})
    constants = [it["enum"][0] for it in fields.values() if len(it.get("enum", [])) == 1]
    return str(next(iter([*constants, *fields]), ""))


def camel(text: str) -> str:
    return "".join(word.capitalize() for word in re.split(r"[\W_]", text))


def python_module(api: Api, operations: list[Operation], version: str) -> str:
    plain = "".join(python_method(api, it, is_async=False) for it in operations)
    awaited = "".join(python_method(api, it, is_async=True) for it in operations)
    return f"""# {NOTICE}
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, cast

from . import models
from ._transport import AsyncTransport, Call, Transport

__version__ = "{version}"


class Operations(Transport):{plain}

class AsyncOperations(AsyncTransport):{awaited}"""


def python_method(api: Api, operation: Operation, *, is_async: bool) -> str:
    def variable(argument: Argument) -> str:
        return argument.name + "_" * keyword.iskeyword(argument.name)

    def declare(argument: Argument) -> str:
        default = "" if argument.required else " | None = None"
        return f"{variable(argument)}: {api.python_type(argument.schema)}{default}"

    def values(place: str) -> str:
        return (
            "{" + ", ".join(f"{it.name!r}: {variable(it)}" for it in operation.within(place)) + "}"
        )

    keywords = operation.within("query", "body")
    parameters = ["self", *map(declare, operation.within("path"))]
    parameters += ["*", *map(declare, keywords)] if keywords else []
    notes = [f"{variable(it)}: {it.description}" for it in keywords if it.description]
    documentation = "\n".join([operation.description, "", *notes]).strip()
    body = values("body") if operation.has_body else None
    call = f"Call({operation.method!r}, {operation.path!r}, {values('path')}, {values('query')}, {body})"  # noqa: E501
    if operation.streams:
        define, result = "def", f"{'Async' * is_async}Iterator[dict[str, Any]]"
        statement = f"return self._objects({call})"
    else:
        define = "async " * is_async + "def"
        result = f"models.{operation.result}" if operation.result else "None"
        statement = f"return cast({result}, {'await ' * is_async}self._call({call}, {result}))"
    name = re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", operation.id)
    return f"""
    {define} {name}({", ".join(parameters)}) -> {result}:
        {documentation!r}
        {statement}
"""


def typescript_module(operations: list[Operation]) -> str:
    return f"""// {NOTICE}
import type {{ components, operations }} from "./schema.js";
import {{ type BodyOf, type CallOptions, type QueryOf, Transport }} from "./transport.js";

export class Operations extends Transport {{{"".join(map(typescript_method, operations))}}}
"""


def typescript_method(operation: Operation) -> str:
    ids = [it.name for it in operation.within("path")]
    parameters = [f"{it}: string" for it in ids]
    call = f'method: "{operation.method}", path: "{operation.path}", ids: {{ {", ".join(ids)} }}'
    if fields := operation.within("query", "body"):
        query = [it.name for it in operation.within("query")]
        own = f'operations["{operation.id}"]'
        types = [f"Pick<QueryOf<{own}>, {' | '.join(map(json.dumps, query))}>"] * bool(query)
        types += [f"BodyOf<{own}>"] * operation.has_body
        is_whole_body = operation.has_body and not query
        default = "" if is_whole_body or any(it.required for it in fields) else " = {}"
        parameters.append(f"fields: {' & '.join(types)}{default}")
        call += ", fields" + f", notInBody: {json.dumps(query)}" * operation.has_body
    if operation.streams:
        result, send = "AsyncGenerator<Record<string, unknown>>", "objects"
    else:
        value = f'components["schemas"]["{operation.result}"]' if operation.result else "void"
        result, send = f"Promise<{value}>", "call"
    return f"""
  /** {operation.description.replace("*/", "* /")} */
  {operation.id}({", ".join([*parameters, "options: CallOptions = {}"])}): {result} {{
    return this.{send}({{ {call} }}, options);
  }}
"""


if __name__ == "__main__":
    main()
