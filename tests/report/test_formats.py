"""A user's text comes back from each format as it was, by another library's parser."""

import csv
import io

import pandas as pd
from markdown_it import MarkdownIt

from prelowd_hpc.report.formats import Table, csv_cells, markdown_table, to_csv

NAMES = ["a|b", "*x* _y_ ~~z~~", "<b>&amp;", "[a](b)", "`c` \\", "1e3", "007", 'say "so", twice', "温度", "a\\|b"]


def test_markdown_renders_every_name_as_plain_text():
    table = Table("title", ["name", "name"], [[name, name] for name in NAMES], [None] * len(NAMES), keys=1)
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown_table(table))
    cells = [token.children for token in tokens if token.type == "inline"][3:]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells] == [name for name in NAMES for _ in range(2)]


def test_csv_keeps_names_and_negative_numbers_and_disarms_formulas():
    values, expected = [*NAMES, "two\nlines", "=1+1", " @a", -1.5], [*NAMES, "two\nlines", "'=1+1", "' @a", "-1.5"]
    assert next(csv.reader(io.StringIO(csv_cells(values)))) == expected
    assert [row["name"] for row in csv.DictReader(io.StringIO(to_csv(pd.DataFrame({"name": values}))))] == expected
