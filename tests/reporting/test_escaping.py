import csv
import io

import pytest

from fedbench.evaluation.figures import Plot, Series, Table
from fedbench.evaluation.scorecard import Scorecard
from fedbench.reporting.rendering import render_report
from fedbench.reporting.result import Result
from fedbench.reporting.table_formats import encode_csv, render_latex


def read_cells(row, delimiter=","):
    text = encode_csv(Table("t", "", ["heading"], [row])).decode()
    return [cell for line in list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))[1:] for cell in line]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_is_a_formula_whichever_delimiter_a_spreadsheet_expects(delimiter):
    texts = ["a", "=1", "+1", "-1", "@a", " =1", "\t=1", "a,=1", "a;=1", "a\t=1", "a\n=1", "a\r=1", 'a;"=1"']
    cells = read_cells(texts, delimiter)
    assert sum(cell.count("=1") for cell in cells) == 9
    assert not [cell for cell in cells if cell.lstrip(' \t"').startswith(("=", "+", "-", "@"))]


def test_other_cells_are_written_as_they_are():
    row = ["-", "a=b; c-d", 'Zoé said "東京",\nthen left', -1.5]
    assert read_cells(row) == list(map(str, row))


def test_markup_in_users_text_is_escaped():
    text = r"<b onclick='x'>$\frac{$ !`"
    table, plot = Table("flagged", text, [text], [[text]]), Plot(text, text, text, [Series(text, [0], [0])] * 2)
    page = render_report(Result(Scorecard(None, text, tables=[table], plots=[plot]), [], {}, text), {})
    assert "<b " not in page
    assert "<td>&lt;b onclick" in page
    assert render_latex(table).count(r"\$\textbackslash{}frac\{\$ !\textasciigrave{}") == 3


def test_a_file_name_that_is_not_unicode_can_be_reported():
    assert read_cells([b"caf\xe9".decode(errors="surrogateescape")]) == [r"caf\udce9"]
