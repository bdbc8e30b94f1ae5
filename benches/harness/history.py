"""The prompt of a coding agent in the middle of a task."""

import json
import random
from collections.abc import Iterator

from . import corpus

TOOLS = {
    "read": ["path", "offset", "limit"],
    "edit": ["path", "old", "new"],
    "write": ["path", "content"],
    "shell": ["command", "timeout", "description"],
    "grep": ["pattern", "path", "glob", "context"],
    "glob": ["pattern", "path"],
    "fetch": ["url", "question"],
    "search": ["query", "domains"],
    "plan": ["steps"],
    "delegate": ["task", "description"],
    "ask": ["question", "options"],
    "stop": ["job"],
}
CACHED = {"cache_control": {"type": "ephemeral"}}
# As JavaScript writes it.
compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def agent_prompt(size: int) -> bytes:
    """A request of at least `size` bytes: system text, tools, and then calls and their results."""
    chance = random.Random(4)
    tools = [
        {
            "name": name,
            "description": prose(chance, 1200),
            "input_schema": {
                "type": "object",
                "properties": {
                    field: {"type": "string", "description": prose(chance, 100)} for field in fields
                },
                "required": fields[:1],
            },
        }
        for name, fields in TOOLS.items()
    ]
    messages: list[object] = [{"role": "user", "content": prose(chance, 600)}]
    request = {
        "model": "bench-model",
        "max_tokens": 64000,
        "system": [{"type": "text", "text": prose(chance, 12_000)} | CACHED],
        "tools": tools,
        "messages": messages,
    }
    steps = tool_calls(chance)
    while len(body := compact(request).encode()) < size:
        name, arguments, result = next(steps)
        call = f"toolu_{chance.randbytes(12).hex()}"
        said = {"type": "text", "text": prose(chance, chance.randrange(50, 400))}
        use = {"type": "tool_use", "id": call, "name": name, "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": call, "content": result}
        messages.append({"role": "assistant", "content": [said, use]})
        messages.append({"role": "user", "content": [answer]})
    return body


def prose(chance: random.Random, length: int) -> str:
    return corpus.excerpt(corpus.manual(), chance, length)


def tool_calls(chance: random.Random) -> Iterator[tuple[str, dict[str, str], str]]:
    """Each is a tool, its arguments and its result."""
    while True:
        path, text = chance.choice(list(corpus.source().items()))
        lines = list(enumerate(text.splitlines(), 1))
        yield "read", {"path": path}, "\n".join(f"{at:6}\t{line}" for at, line in lines[:150])
        found = [f"{path}:{at}:{line}" for at, line in lines if "fn " in line]
        yield "grep", {"pattern": r"\bfn\s", "path": path}, "\n".join(found)
        old = text[len(text) // 2 :][:500]
        edit = {"path": path, "old": old, "new": old.replace("let ", "let mut ")}
        yield "edit", edit, f"Updated {path}"
        warnings = [
            f"\x1b[33mwarning\x1b[0m: unused\n --> {path}:{at}\n{at} │ {line}\n"
            for at, line in chance.choices(lines, k=8)
        ]
        yield "shell", {"command": 'cargo check 2>&1 | grep -A2 "warning"'}, "".join(warnings)
