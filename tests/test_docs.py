import re

import pytest

from plaingrpo import rewards
from plaingrpo._options import declared

from helpers import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_flags_table_is_the_config():
    rows = re.findall(
        r"^\| `--(\w+)` \| (.*?) \| (.*) \|$", (ROOT / "docs/flags.md").read_text(), re.MULTILINE
    )
    assert [name for name, _, _ in rows] == ["config", *declared()]
    for name, default, meaning in rows[1:]:
        option = declared()[name]
        assert default == ("" if option.default is None else f"`{str(option.default).lower()}`")
        assert option.help in meaning and all(f"`{choice}`" in meaning for choice in option.choices)


def test_every_page_and_reward_is_listed():
    readme, data = (ROOT / "README.md").read_text(), (ROOT / "docs/data.md").read_text()
    assert all(f"(docs/{page.name})" in readme for page in ROOT.glob("docs/*.md"))
    assert all(f"| `{name}`" in data for name in rewards.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
