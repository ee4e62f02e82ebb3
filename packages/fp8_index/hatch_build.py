# A copy of ci/index_readme.py. Edit that file and run `nox -s sync`.
"""Gives a package index the README, without the relative links that work only in the repository.

With a `Source` under `[project.urls]`, the address of the package's folder, they become absolute. Without one, each
becomes its text and its file's path. Hatchling runs this file when it builds the package.
"""

import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from hatchling.metadata.plugin.interface import MetadataHookInterface

# Code comes first, so that `table[i](x)` is not taken for a link.
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|(!?)\[((?:`[^`]*`|[^\[\]`])*)\]\((?!#|\w+:)([^)\s]+)\)", re.DOTALL)


def without_relative_links(readme: str, folder: str, address: str | None) -> str:
    """`folder` is the README's, from the root of the repository."""

    def rewrite(match: re.Match[str]) -> str:
        picture, text, target = match.groups()
        if target is None:
            return match[0]
        if address is None:
            return f"{text} (`{posixpath.normpath(posixpath.join(folder, target.partition('#')[0]))}`)"
        return f"{picture}[{text}]({urljoin(address.rstrip('/') + '/', target)}{'?raw=true' if picture else ''})"

    return _CODE_OR_LINK.sub(rewrite, readme)


class ReadmeHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        readme = Path(self.root, "README.md").read_text(encoding="utf-8")
        folder, address = f"packages/{metadata['name'].replace('-', '_')}", metadata.get("urls", {}).get("Source")
        metadata["readme"] = {"content-type": "text/markdown", "text": without_relative_links(readme, folder, address)}
