"""Fail if a page of the built site links to a local file that does not exist.

Zensical checks links to pages, anchors and images, but not links to other files, such as a notebook.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit


def iter_broken_links(site_directory: Path) -> Iterator[str]:
    """Yield a message for each relative link under `site_directory` whose target is missing."""
    for page in sorted(site_directory.rglob("index.html")):
        for link in re.findall(r'<a [^>]*?href="([^"]*)"', page.read_text(encoding="utf-8")):
            url = urlsplit(link)
            if not url.scheme and not url.netloc and not (page.parent / unquote(url.path)).exists():
                yield f"{page}: {link} does not exist"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site_directory", type=Path)
    if messages := list(iter_broken_links(parser.parse_args().site_directory)):
        sys.exit("\n".join(messages))


if __name__ == "__main__":
    main()
