"""Tables on the terminal keep every character, at any width."""

from rich.cells import cell_len

from prelowd_hpc.cli.text import print_rows, print_table
from prelowd_hpc.report.formats import Table


def test_names_are_not_read_as_markup_and_wide_characters_stay_aligned(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    print_rows(["[b]name", "n"], [["[/red] :smile:", 12345], ["温度", "1.5"]])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines] == [["[b]name", "n"], ["[/red]", ":smile:", "12,345"], ["温度", "1.5"]]
    assert {cell_len(line) for line in lines} == {22}


def test_a_wide_table_is_split_into_groups_that_repeat_its_keys(capsys):
    rows = [[f"row{i}", *(f"{i}.{j}0000" for j in range(4))] for i in range(5)]
    print_table(Table("title", ["key", *"abcd"], rows, [None] * 5, keys=1), width=24)
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line]
    first, second = [[row[0], *row[1:3]] for row in rows], [[row[0], *row[3:]] for row in rows]
    assert lines == [["title"], ["key", "a", "b"], *first, ["key", "c", "d"], *second]


def test_a_wide_table_with_few_rows_is_transposed(capsys):
    print_table(Table("title", ["key", "a", "b"], [["row", "1.00000", "2.00000"]], [1], keys=1), width=16)
    assert capsys.readouterr().out == "title\nkey      row\na    1.00000\nb    2.00000\n\n"
