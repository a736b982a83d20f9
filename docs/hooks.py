"""Pages link to one another as files of the repository. These MkDocs hooks make the same links work in the site."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_DOCS = Path(__file__).resolve().parent
_FROM_THE_ROOT = {"overview.md": _DOCS.parent / "README.md", "changelog.md": _DOCS.parent / "CHANGELOG.md"}
# Code comes first, so that nothing inside it is taken for a link.
_LINK = re.compile(r"(`+)(?s:.*?)\1|\[([^\]]*)\]\(([^):#]+)(#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, path in _FROM_THE_ROOT.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    in_site = _DOCS / page.file.src_uri
    source = _FROM_THE_ROOT.get(page.file.src_uri, in_site)
    moved = {path: _DOCS / name for name, path in _FROM_THE_ROOT.items()}

    def relink(link: re.Match[str]) -> str:
        is_code, text, name, anchor = link.groups("")
        if is_code:
            return link[0]
        target = (source.parent / name).resolve()
        target = moved.get(target, target)
        if target.exists() and not target.is_relative_to(_DOCS):
            return text  # Source code is not in the site.
        return f"[{text}]({Path(os.path.relpath(target, in_site.parent)).as_posix()}{anchor})"

    return _LINK.sub(relink, markdown)
