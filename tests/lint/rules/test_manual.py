import json

from tests.lint.rules import manual


def test_the_page_of_rules_is_up_to_date():
    cells = json.loads(manual.PAGE.read_text())["cells"]
    written = ["".join(cell["source"]) for cell in cells]
    assert written == manual.markdown_cells(), "run `python -m tests.lint.rules.manual`"
