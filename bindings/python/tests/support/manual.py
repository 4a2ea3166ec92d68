"""The code that the manual shows."""

import re

from support import ROOT


def program(page):
    """A page's Python blocks, one after another."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} shows no Python"
    return "".join(blocks)


def run_here(page):
    """Runs them in this process, and gives the names that they leave."""
    names = {"__name__": "__main__"}
    exec(compile(program(page), f"the blocks of {page}", "exec"), names)
    return names
