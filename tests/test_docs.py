import re

import pytest
from project import ROOT, THIRD
from reference import pages

from gme_pipeline import schemas
from gme_pipeline.jobs import api

SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reading.md").read_text(), re.DOTALL)


def test_the_reference_pages_are_current():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `make docs`"


def test_the_interface_page_lists_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in (*schemas.__all__, *api.__all__) if f"| `{name}" not in page] == []


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), ROOT / "dags/runbook.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize("snippet", SNIPPETS, ids=["api", "pandas", "duckdb", "spark"])
def test_the_snippets_read_the_warehouse(finished, spark, snippet):
    exec(snippet, found := {"warehouse": str(finished.warehouse), "spark": spark})
    vectors = sorted((row.ad_id, list(row.embedding)) for row in found["vectors"].itertuples())
    assert vectors == [(row["ad_id"], row["embedding"]) for row in finished.published(THIRD)]
    if "split" in snippet:
        assert (found["split"].ds.astype(str) == THIRD).sum() == len(finished.rows("ad_split", THIRD))
