"""The manual as a site, and its generated pages."""

import re
import tomllib

import pytest
import reference
from build_site import PAGES, ROOT, build, copy_sources


def test_the_site_builds_whole_and_loads_nothing_from_other_hosts(tmp_path):
    copy_sources(tmp_path)
    assert build(tmp_path) == 0
    pages = [page for page in (tmp_path / "site").rglob("*.html") if page.name != "404.html"]
    assert len(pages) == len(PAGES)
    for page in pages:
        text = page.read_text()
        loaded = re.findall(r'<(?:link|script|img|iframe)\b[^>]*\b(?:href|src)="([^"#]+)', text)
        linked = re.findall(r'<a\b[^>]*\bhref="(?!https?:)([^"#]+)', text)
        assert loaded and [path for path in loaded + linked if not (page.parent / path).exists()] == [], page.name
        assert 'class="mermaid"' not in text  # whose script lies on another host


@pytest.mark.parametrize("link", ["absent.md", "commands.md#absent"])
def test_a_broken_link_or_anchor_fails_the_build(tmp_path, link, capfd):
    copy_sources(tmp_path)
    (tmp_path / "pages/docs/limits.md").write_text(f"# Limits\n\n[A link]({link})\n")
    assert build(tmp_path) != 0 and "docs/limits.md:3" in capfd.readouterr().err


def test_every_page_is_in_the_navigation():
    navigation = tomllib.loads((ROOT / "tools/zensical.toml").read_text())["project"]["nav"]
    assert sorted(re.findall(r"[\w/-]+\.md", str(navigation))) == sorted(str(page.relative_to(ROOT)) for page in PAGES)


def test_the_reference_is_that_of_the_code():
    stale = [file.name for file, text in reference.pages().items() if file.read_text() != text]
    assert not stale, "Write these pages again, with: ./run docs"


def test_every_key_and_every_option_has_a_description():
    assert [key for key, description in reference.key_descriptions().items() if not description] == []
    assert re.findall(r".*\|  \|.*", reference.pages()[reference.DOCS / "commands.md"]) == []
