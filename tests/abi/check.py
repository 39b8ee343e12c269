#!/usr/bin/env python3
"""Fails if the header or the library breaks a program that was built for the last release.

released.txt lists that release's facts: names, types, values and the layout of structs on 64-bit
Linux. Each must still hold. Run this with --release to list today's instead.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

RELEASED = Path(__file__).with_name("released.txt")
# The first two carry their size, and programs only read the third.
MAY_GROW = ("muster_options", "muster_call", "muster_rank_report")
# Edits of the header that this check has to notice.
PLANTED_BREAKS = [
    ("size_t muster_dtype_size(", "int muster_dtype_size("),
    ("    MUSTER_U8,", "    MUSTER_U4, MUSTER_U8,"),
    ("#define MUSTER_NO_COLOR (-1)", "#define MUSTER_NO_COLOR (-2)"),
    ("} muster_transfer;", "int64_t more; } muster_transfer;"),
    ("int *source;", "int in_the_padding; int *source;"),
]
PLANTED_ADDITION = ("} muster_call;", "int64_t more; } muster_call; void muster_more(void);")


def run(*command: str | Path, stdin: str = "") -> str:
    return subprocess.run(
        command, input=stdin, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def show(fact: str, number: str = "") -> str:
    """C that prints the fact, followed by the number's value."""
    return f'printf("{fact} %lld\\n", (long long)({number}));' if number else f'puts("{fact}");'


def show_declaration(node: dict[str, Any]) -> list[str]:
    name, kind, members = node.get("name", ""), node["kind"], node.get("inner", [])
    if not name.startswith("muster_"):
        return []
    if kind in ("FunctionDecl", "TypedefDecl"):
        return [show(f"{name}: {node['type']['qualType']}")]
    if kind == "EnumDecl":
        return [show(f"{m['name']} =", m["name"]) for m in members if "name" in m]
    fields = [
        show(f"{name}.{m['name']}: {m['type']['qualType']} at", f"offsetof({name}, {m['name']})")
        for m in members
        if m["kind"] == "FieldDecl"
    ]
    return fields and [show(f"sizeof {name} =", f"sizeof({name})"), *fields]


def header_facts(header: str) -> list[str]:
    clang = ("clang", "-w", "-x", "c", "-")
    tree = json.loads(run(*clang, "-fsyntax-only", "-Xclang", "-ast-dump=json", stdin=header))
    statements = [line for node in tree["inner"] for line in show_declaration(node)]
    macros = run(*clang, "-E", "-dM", stdin=header)
    for name, body in re.findall(r"^#define (MUSTER_(?!VERSION_)\w+)(.*)", macros, re.M):
        is_number = re.fullmatch(r" \(?-?\d\w*\)?", body)
        statements.append(show(f"{name} =", name) if is_number else show(f"macro {name}"))
    with tempfile.TemporaryDirectory() as folder:
        source = f"{header}\n#include <stdio.h>\nint main(void) {{ {''.join(statements)} }}"
        run(*clang, "-o", f"{folder}/facts", stdin=source)
        return run(f"{folder}/facts").splitlines()


def library_facts(library: Path) -> list[str]:
    soname = re.findall(r"SONAME +(\S+)", run("objdump", "-p", library))
    symbols = run("nm", "--dynamic", "--defined-only", library).split()[2::3]
    return [f"soname {name}" for name in soname] + [f"symbol {name}" for name in symbols]


def find_breaks(released: list[str], facts: list[str]) -> list[str]:
    sizes = {f.split()[1]: int(f.split()[-1]) for f in released if f.startswith("sizeof ")}
    elastic = tuple(f"sizeof {name} " for name in MAY_GROW)
    breaks = [f"no longer: {f}" for f in released if f not in facts and not f.startswith(elastic)]
    for fact in sorted(set(facts) - set(released)):
        struct = fact.split(".")[0]
        # Old programs leave anything in their padding, so a new field must lie beyond it.
        if struct in sizes and (struct not in MAY_GROW or int(fact.split()[-1]) < sizes[struct]):
            breaks.append(f"no room for: {fact}")
    return breaks


def check_the_check(header: str, facts: list[str]) -> None:
    for old, new in PLANTED_BREAKS:
        if not find_breaks(facts, header_facts(header.replace(old, new))):
            sys.exit(f"This check misses a planted break: {new}")
    if find_breaks(facts, header_facts(header.replace(*PLANTED_ADDITION))):
        sys.exit("This check refuses a harmless addition.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", type=Path)
    parser.add_argument("library", type=Path)
    parser.add_argument("--release", action="store_true", help="rewrite released.txt")
    arguments = parser.parse_args()
    header = arguments.header.read_text()
    declared = header_facts(header)
    facts = declared + library_facts(arguments.library)
    if arguments.release:
        RELEASED.write_text("\n".join(facts) + "\n")
    released = RELEASED.read_text().splitlines()
    if breaks := find_breaks(released, facts):
        sys.exit("\n".join([*breaks, "This breaks the released interface; see CONTRIBUTING.md."]))
    check_the_check(header, declared)
    print(f"All {len(released)} released facts hold; {len(set(facts) - set(released))} are new.")


if __name__ == "__main__":
    main()
