"""The progress line on a terminal."""

import re

import pytest

from autostrategy.engine.fit.progress import Progress


@pytest.fixture
def drawn(monkeypatch, capsys):
    def draw(name, columns=200, terminal="xterm"):
        for variable, value in {"AUTOSTRATEGY_TERMINAL": "1", "TERM": terminal, "COLUMNS": str(columns)}.items():
            monkeypatch.setenv(variable, value)
        with Progress("epoch 1/1", 2, 0, 10, 2) as progress:
            progress.advance(1, 4, {name: 0.5})
            during = capsys.readouterr().out
        capsys.readouterr()
        return during

    return draw


def visible(text):
    return re.sub(r"\x1b\[[?\d]*\w", "", text.rpartition("\r")[2])


def test_a_name_is_not_read_as_markup(drawn):
    name = "[bold]a[/red] :smile:"
    assert visible(drawn(name)) == f"epoch 1/1  [==========          ] step 1/2  {name} 0.5000"


def test_the_line_is_cut_to_the_columns_that_its_characters_take(drawn):
    assert visible(drawn("损失" * 9, columns=48)) == "epoch 1/1  [==========          ] step 1/2  损失"


def test_the_cursor_stays_visible_in_case_the_rank_is_killed(drawn):
    assert re.findall(r"\x1b\[\?25(.)", drawn("loss"))[-1] == "h"


def test_a_terminal_that_cannot_redraw_gets_plain_lines(drawn):
    assert drawn("loss", terminal="dumb") == "epoch 1/1  step 1/2  loss 0.5000\n"
