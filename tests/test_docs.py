import importlib
import inspect
import re

import pytest

from plaingrpo import rewards
from plaingrpo.config import Config
from plaingrpo.config.options import declared

from helpers import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_flags_table_is_the_config():
    rows = re.findall(
        r"^\| `--(\w+)` \| (.*?) \| (.*) \|$", (ROOT / "docs/flags.md").read_text("utf-8"), re.MULTILINE
    )
    assert [name for name, _, _ in rows] == ["config", *declared(Config)]
    for name, default, meaning in rows[1:]:
        option = declared(Config)[name]
        assert default == ("" if option.default is None else f"`{str(option.default).lower()}`")
        assert option.help in meaning and all(f"`{choice}`" in meaning for choice in option.choices)


def test_every_page_and_reward_is_listed():
    readme = (ROOT / "README.md").read_text("utf-8")
    table = (ROOT / "docs/rewards.md").read_text("utf-8")
    assert all(f"(docs/{page.name})" in readme for page in ROOT.glob("docs/*.md"))
    assert all(f"| `{name}`" in table for name in rewards.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    made_here = (name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    return [name for name in made_here if not name.startswith("_")]


@pytest.mark.parametrize(
    "name",
    "grpo config command fast models data report lab audit".split(),
)
def test_each_public_name_has_a_docstring_its_signature_and_an_example(name):
    module, page = importlib.import_module(f"plaingrpo.{name}"), (ROOT / "docs/library.md").read_text("utf-8")
    rows = {row[0]: row[1:] for row in re.findall(r"^\| `(\w+)(.*?)` \| (.*) \|$", page, re.MULTILINE)}
    for public in public_names(module):
        thing, (signature, rest) = getattr(module, public), rows[public]
        assert (
            thing.__doc__ and not thing.__doc__.startswith(f"{public}(") and "`" in rest.split(" | ")[-1]
        ), public
        if inspect.isfunction(thing):
            assert re.findall(r"(?:\(|, )\**(\w+)", signature) == list(inspect.signature(thing).parameters), (
                public
            )
