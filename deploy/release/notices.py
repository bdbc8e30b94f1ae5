"""Prints the licences of all that the binary holds besides Postern's own code."""

import json
import platform
import re
import subprocess
from collections import defaultdict
from pathlib import Path

LICENCE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
GLIBC = """A static build holds the GNU C Library {}, under the GNU Lesser General Public
License 2.1 or later. Its source is at https://sourceware.org/glibc, and with the distribution
that the build was made on.
To link Postern with another glibc, build it from its source."""


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def licence_texts(folder: Path) -> list[str]:
    """Crates that bundle a C library keep its licence a few folders down."""
    files = (file for depth in range(4) for file in sorted(folder.glob("*/" * depth + "*")))
    named = (file for file in files if LICENCE_FILE.match(file.name) and file.suffix != ".rs")
    return [file.read_text(errors="replace").strip() for file in named if file.is_file()]


def main() -> None:
    linked = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none").splitlines()
    names = {" v".join(line.replace(" v", " ").split()[:2]) for line in linked[1:]}
    target = f"{platform.machine()}-unknown-linux-gnu"
    metadata = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", target))
    holders = defaultdict(list)
    holders[GLIBC.format(platform.libc_ver()[1])].append("glibc")
    holders[Path("/usr/share/common-licenses/LGPL-2.1").read_text()].append("glibc")
    holders[Path("src/meter/prices/LICENSE").read_text()].append("The built-in prices")
    for licence in sorted(Path("src/admin/console/vendor").glob("*/LICENSE")):
        holders[licence.read_text()].append(licence.parent.name)
    for crate in metadata["packages"]:
        name = f"{crate['name']} v{crate['version']}"
        if name in names:
            for text in licence_texts(Path(crate["manifest_path"]).parent) or [crate["license"]]:
                holders[text].append(name)
    for text, users in holders.items():
        print("=" * 80, ", ".join(users), "=" * 80, text, sep="\n", end="\n\n")


main()
