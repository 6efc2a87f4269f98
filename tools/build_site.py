#!/usr/bin/env python
"""Builds the manual as a site in output/site. A link to a page or an anchor that does not exist fails the build."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "datasets" / "README.md"])
_LINK = re.compile(r"\]\(([^)#:]+)")


def copy_sources(folder: Path) -> None:
    """Copies the site's config into `folder`, and the pages with the files that they link to into `folder`/pages.

    They keep their places relative to each other, so the same links work in the clone and on the site. Zensical is not
    pointed at the clone itself, because it would walk through the environment and the data sets.
    """
    linked = {page.parent / path for page in PAGES for path in _LINK.findall(page.read_text(encoding="utf-8"))}
    for file in filter(Path.is_file, {*PAGES, *linked, ROOT / "docs" / "site.css"}):
        target = folder / "pages" / file.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    shutil.copy(ROOT / "tools" / "zensical.toml", folder)


def build(folder: Path) -> int:
    """Builds `folder`/site from what `copy_sources` has put there, and returns Zensical's exit status."""
    return subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=folder).returncode


def main() -> None:
    """Builds the site anew, and says how to read it."""
    with TemporaryDirectory() as scratch:
        copy_sources(Path(scratch))
        if build(Path(scratch)) != 0:
            sys.exit("Error: the site has the faults above.")
        site = ROOT / "output" / "site"
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(Path(scratch, "site"), site)
    print(f"Open {site / 'index.html'}. Its search needs a server: python -m http.server -b localhost -d {site}")


if __name__ == "__main__":
    main()
