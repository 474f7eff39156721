"""Writes the registry's table into docs/architecture.md: python -m tests.patch_table"""

import re

from sps_triton.hosts.registry import SEAMS
from tests.launch import ROOT

PAGE = ROOT / "docs" / "architecture.md"
HEAD = "| library | what | how | why | if it changes |\n| --- | --- | --- | --- | --- |\n"


def row(seam):
    what = f"`{seam.owner}`: " + ", ".join(f"`{name}`" for name in seam.names)
    otherwise = seam.otherwise or "An error at binding."
    return f"| {seam.package} | {what} | {seam.how} | {seam.why} | {otherwise} |\n"


def page():
    table = HEAD + "".join(sorted(map(row, SEAMS)))
    text, found = re.subn(re.escape(HEAD) + r"(?:\|.*\n)*", lambda _: table, PAGE.read_text())
    assert found == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
