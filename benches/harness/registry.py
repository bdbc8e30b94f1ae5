"""The files of an npm registry, for a project with a tree of dependencies."""

import base64
import hashlib
import io
import json
import random
import tarfile
from collections.abc import Mapping
from pathlib import Path

from . import corpus
from .remote import DOMAIN, publish

HOST = f"npm.{DOMAIN}"
# How many packages are at each depth of the tree.
LEVELS = [
    [f"package-{depth}-{number}" for number in range(count)]
    for depth, count in enumerate([10, 50, 70, 45, 20, 5])
]
PACKAGES = [name for level in LEVELS for name in level]


def tarball(members: Mapping[str, str]) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        for path, text in members.items():
            (member := tarfile.TarInfo(f"package/{path}")).size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def ranges(names: list[str]) -> dict[str, str]:
    return dict.fromkeys(names, "^1.0.0")


def build(folder: Path) -> str:
    """Gives the project's package.json."""
    chance = random.Random(5)
    for level, below in zip(LEVELS, [*LEVELS[1:], []], strict=True):
        for number, name in enumerate(level):
            shared = chance.sample(below, min(len(below), chance.randrange(3)))
            add_package(folder, chance, name, below[number :: len(level)] + shared)
    return json.dumps({"dependencies": ranges(LEVELS[0])})


def add_package(folder: Path, chance: random.Random, name: str, needs: list[str]) -> None:
    """Most packages are small, and a few have many files or many versions."""
    versions = {}
    for minor in range(int(chance.lognormvariate(2.5, 1)) + 1):
        version = f"1.{minor}.0"
        path = f"tarballs/{name}-{version}.tgz"
        manifest = {"name": name, "version": version, "dependencies": ranges(needs)}
        dist = {"tarball": f"https://{HOST}/{path}", "integrity": integrity(chance.randbytes(8))}
        versions[version] = manifest | {"dist": dist}
    # Only the newest version is ever downloaded.
    sources = chance.choices(list(corpus.source().values()), k=int(chance.lognormvariate(1, 1)) + 1)
    members = {f"lib/{number}.js": text for number, text in enumerate(sources)}
    packed = tarball(members | {"package.json": json.dumps(manifest)})
    dist["integrity"] = integrity(packed)
    publish(folder / HOST / path, packed)
    packument = {"name": name, "dist-tags": {"latest": version}, "versions": versions}
    publish(folder / HOST / name, json.dumps(packument))


def integrity(content: bytes) -> str:
    return f"sha512-{base64.b64encode(hashlib.sha512(content).digest()).decode()}"
