"""Real text for loads: this project's own source and manual."""

import random
from collections.abc import Mapping
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@cache
def files(pattern: str) -> dict[str, str]:
    paths = sorted(ROOT.glob(pattern))
    return {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in paths}


def source() -> dict[str, str]:
    return files("src/**/*.rs")


def manual() -> dict[str, str]:
    return files("docs/*.md")


def excerpt(texts: Mapping[str, str], chance: random.Random, length: int) -> str:
    text = "".join(texts.values())
    start = chance.randrange(len(text) - length)
    return text[start : start + length]
