#!/usr/bin/env python3
"""Holds the manual to the product, against the muster that PATH and pkg-config find.

A C example with a main function is built and, unless it needs a GPU, run on four ranks. Any other
is compiled as the body of a function, with the variables of fragment.h in scope. The links
are checked by `make docs`, and the tutorial's commands by tutorial.py.
"""

import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.M | re.S)
EXCERPT = re.compile(r"`(examples/[\w/.]+)`:\n\n```\w+\n(.*?)```", re.S)


def output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def failure_of(*command: str | Path, stdin: str = "") -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    return f"{command[0]} failed\n{result.stdout}{result.stderr}" if result.returncode else ""


def try_example(page: Path, line: int, language: str, code: str, program: Path) -> str:
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", "muster"))
    flags.append("-Wl,-rpath," + output("pkg-config", "--variable=libdir", "muster").strip())
    compiler = ("cc", "-x", "c") if language == "c" else ("c++", "-x", "c++")
    build = (*compiler, "-Wall", "-Wextra", "-Werror", "-", "-o", str(program), *flags)
    source = f'#line {line} "{page}"\n{code}'
    if "int main(" not in code:
        source = f'#include "{HERE}/fragment.h"\nvoid fragment(void) {{\n{source}}}'
        return failure_of(*build, "-Wno-unused", "-fsyntax-only", stdin=source)
    if failure := failure_of(*build, stdin=source):
        return failure
    if '"cuda' in code:
        print(f"skip {page.name}:{line}: built, but running it needs a GPU")
        return ""
    return failure_of("muster", "run", "-n", "4", program)


def check_examples(page: Path) -> Iterator[str]:
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if block[1] in ("c", "cpp"):
            line = text.count("\n", 0, block.start(2)) + 1
            with tempfile.TemporaryDirectory() as folder:
                if failure := try_example(page, line, block[1], block[2], Path(folder, "example")):
                    yield f"{page.name}:{line}: {failure}"


def squeezed(code: str) -> str:
    return " ".join(code.split())


def check_excerpts(page: Path) -> Iterator[str]:
    """Code that follows a line which ends in the name of an example is a part of that example."""
    for path, code in EXCERPT.findall(page.read_text()):
        if squeezed(code) not in squeezed((ROOT / path).read_text()):
            yield f"{page.name}: the code from {path} is not in that file"


def product_texts() -> str:
    sources = [path for folder in ("src", "cli", "python") for path in ROOT.glob(f"{folder}/**/*")]
    texts = [path.read_text() for path in sources if path.suffix in (".c", ".cpp", ".py")]
    return re.sub(r'"\s+f?"', "", "".join(texts)).replace('\\"', '"')  # adjacent literals are one


def check_messages() -> Iterator[str]:
    """The first column quotes messages, with an ellipsis for each part that varies."""
    texts = product_texts()
    cells = re.findall(r"^\| (`.*?) \| ", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    if not cells:
        yield "found no messages in troubleshooting.md"
    for message in re.findall(r"`(.+?)`", " ".join(cells)):
        if not all(part.strip() in texts for part in message.split("…")):
            yield f"troubleshooting.md: no source has the message: {message}"


def check_man_pages() -> Iterator[str]:
    header = (ROOT / "include/muster.h").read_text()
    folder = Path(output("pkg-config", "--variable=libdir", "muster").strip(), "../share/man")
    for before, name in re.findall(r"(?s:(..))\n\w.*?\b(muster_\w+)\(", header):
        link = folder / f"man3/{name}.3"
        if before != "*/":
            yield f"muster.h: {name} has no comment of its own"
        if (
            not link.exists()
            or f"{name}(" not in (folder / link.read_text().split()[1]).read_text()
        ):
            yield f"{name} has no man page; run `make docs`"


def check_mentions(names: list[str], page: str) -> Iterator[str]:
    text = (ROOT / page).read_text().replace("\\-", "-")
    if not names:
        yield f"found no names to look for in {page}"
    yield from (f"{page} lacks {name}" for name in names if not re.search(rf"{name}\b", text))


def check_coverage() -> Iterator[str]:
    settings = (ROOT / "src/base/settings.c").read_text()
    yield from check_mentions(re.findall(r'"(MUSTER_\w+)"', settings), "docs/settings.md")
    for command in re.findall(r"^  ([a-z]+) ", output("muster", "--help"), re.M):
        options = re.findall(r"--[a-z][a-z-]+", output("muster", command, "--help"))
        yield from check_mentions([f"muster {command}", *options], "cli/muster.1")


def main() -> None:
    problems = [*check_coverage(), *check_messages(), *check_man_pages()]
    for page in PAGES:
        problems += [*check_examples(page), *check_excerpts(page)]
    if problems:
        sys.exit("\n".join(problems))
    print(f"The examples of {len(PAGES)} pages work.")


if __name__ == "__main__":
    main()
