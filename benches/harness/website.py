"""The files of a web page, with style sheets, scripts and images on five hosts."""

import html
import json
import random
import struct
import zlib
from pathlib import Path

from . import corpus
from .remote import DOMAIN, publish

URL = f"https://www.{DOMAIN}/index.html"
SHEETS, SCRIPTS, IMAGES = 4, 14, 40
# With a widget's script, and the script that it loads from another host.
RESOURCES = SHEETS + SCRIPTS + IMAGES + 2
# Counts the resources that took effect.
LOADED = """window.scripts + [...document.images].filter(it => it.naturalWidth).length
    + getComputedStyle(document.body, "::after").content.split("+").length - 1"""


def build(folder: Path) -> None:
    chance = random.Random(6)

    def add(host: str, name: str, content: str | bytes) -> str:
        publish(folder / f"{host}.{DOMAIN}" / name, content)
        return f"https://{host}.{DOMAIN}/{name}"

    def filler(median: int) -> str:
        length = min(int(median * chance.lognormvariate(0, 0.8)), 500_000)
        return corpus.excerpt(corpus.source(), chance, length)

    def script(host: str, name: str, median: int, code: str = "") -> str:
        counted = f"void {json.dumps(filler(median))}; {code}; window.scripts = -~window.scripts"
        return add(host, name, counted)

    marks = " ".join(f'var(--sheet{number}, "")' for number in range(SHEETS))
    tags = ['<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">']
    tags.append(f"<style>body::after {{ content: {marks} }}</style>")
    for number in range(SHEETS):
        rules = f'/* {filler(40_000).replace("*/", "")} */ body {{ --sheet{number}: "+" }}'
        tags.append(f'<link rel="stylesheet" href="{add("static", f"{number}.css", rules)}">')
    scripts = [script("static", f"{number}.js", 80_000) for number in range(SCRIPTS)]
    library = script("cdn", "library.js", 150_000)
    element = f'Object.assign(document.createElement("script"), {{src: "{library}"}})'
    scripts.append(script("widget", "loader.js", 5_000, f"document.head.append({element})"))
    tags += [f'<script defer src="{address}"></script>' for address in scripts]
    for number in range(IMAGES):
        side = int(80 * chance.lognormvariate(0, 0.4))
        tags.append(f"<p>{html.escape(corpus.excerpt(corpus.manual(), chance, 1000))}</p>")
        address = add("images", f"{number}.png", png(chance, side))
        tags.append(f'<img width="{side}" height="{side}" src="{address}">')
    add("www", "index.html", "\n".join(tags))


def png(chance: random.Random, side: int) -> bytes:
    """A square of noise."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    head = chunk(b"IHDR", struct.pack("!2I5B", side, side, 8, 2, 0, 0, 0))
    rows = b"".join(b"\0" + chance.randbytes(3 * side) for _ in range(side))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
