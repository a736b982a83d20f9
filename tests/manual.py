"""Reads the code blocks of a page in the manual."""

import re
import textwrap


def code_blocks(page):
    """The language, the title and the text of each."""
    fence = r'(?ms)^ *```(\w*)(?: title="([^"]*)")?\n(.*?)^ *```$'
    found = re.findall(fence, page.read_text(encoding="utf-8"))
    return [(language, title, textwrap.dedent(text)) for language, title, text in found]
