"""Every page, as a reader's browser shows it."""

from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest

from everyrank._lessons import all_lessons

pytestmark = pytest.mark.site

# The theme lets the article scroll inside the page, so all that is around the text is measured.
# A block of code or a table may scroll by itself.
OVERFLOW = """() => {
  let excess = 0;
  for (let box = document.querySelector(".bd-article-container"); box; box = box.parentElement)
    excess = Math.max(excess, box.scrollWidth - box.clientWidth);
  return excess;
}"""


def pages(site):
    found = [path for path in sorted(site.rglob("*.html")) if "_static" not in path.parts]
    assert {path.stem for path in found} > set(all_lessons())
    return found


class Links(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.targets, self.ids = set(), {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.targets |= {value for name, value in attributes if name in ("href", "src")}
        self.ids |= {value for name, value in attributes if name == "id"}


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 1280], ids=["phone", "desktop"])
def test_every_page_loads_cleanly_and_fits(site, new_tab, width, theme):
    tab, too_wide = new_tab(width, color_scheme=theme), {}
    for path in pages(site):
        tab.goto(path.relative_to(site).as_posix())
        assert tab.get_attribute("html", "data-theme") == theme
        tab.evaluate("document.querySelectorAll('article details').forEach(d => d.open = true)")
        if excess := tab.evaluate(OVERFLOW):
            too_wide[path.name] = excess
    assert too_wide == {}


def test_no_link_within_the_site_is_broken(site):
    parsed, broken = {path: Links(path) for path in pages(site)}, []
    for path, links in parsed.items():
        for url in map(urlsplit, links.targets):
            if url.scheme:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            anchors = parsed[target].ids if target in parsed else {""}
            if not target.is_file() or unquote(url.fragment) not in anchors:
                broken.append(f"{path.name}: {url.geturl()}")
    assert broken == []


def test_search_leads_from_an_error_message_to_its_cause(new_tab):
    tab = new_tab()
    tab.goto("search.html?q=address+already+in+use")
    first = tab.locator("#search-results li a").first
    assert "troubleshooting.html" in first.get_attribute("href")


def test_the_landing_page_fits_one_screen(new_tab):
    tab = new_tab(1280, 720)
    tab.goto("index.html")
    cards = tab.locator("article .sd-card")
    assert cards.count() == 4
    for part in [*cards.all(), tab.locator(".sphx-glr-script-out")]:
        box = part.bounding_box()
        assert box["y"] + box["height"] <= 720
