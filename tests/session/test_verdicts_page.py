from pathlib import Path

from gradcheck_cli.results.catalog import ENTRIES


def test_the_page_gives_the_catalog_in_its_order():
    page = (Path(__file__).parents[2] / "docs" / "verdicts.md").read_text(encoding="utf-8")
    tables = page.partition("## What you may intend")[0]
    rows = [line for line in tables.splitlines() if line.startswith("| `")]
    assert rows == [f"| `{e.label}` | {e.meaning} | {e.remedy} |" for e in ENTRIES]
