"""The dry run's text: folded or whole, and its words for stages and chunks."""

import re
import sys

MLP = ("dry-run", "dp", "--world-size", 2, "--model", "mlp")
INTERLEAVED = ("--set", "pipeline.schedule_mode=VPP", "--set", "pipeline.vpp_degree=2")


def hidden_lines(text):
    return sum(map(int, re.findall(r"^# \.\.\. (\d+) lines that repeat", text, re.MULTILINE)))


def test_a_terminal_gets_the_folded_text_and_a_pipe_the_whole(command, monkeypatch):
    whole, short = command(*MLP), command(*MLP, "--fold")
    assert "# ..." not in whole and "# ..." in short
    shown = [line for line in short.splitlines() if not line.startswith("# ...")]
    rest = iter(whole.splitlines())
    assert all(line in rest for line in shown)
    assert len(shown) + hidden_lines(short) == len(whole.splitlines())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert (command(*MLP), command(*MLP, "--no-fold")) == (short, whole)
    assert command(*MLP, "--json").startswith("{")


def test_json_refuses_to_be_folded(command):
    assert "leave out --fold" in command(*MLP, "--json", "--fold", status=2)


def test_the_demo_shows_one_of_its_four_blocks(command):
    text = command("dry-run", "demo", "--world-size", 2, "--seq-len", 16, "--fold")
    assert len(text.splitlines()) < 110 and text.count(" = attention(") == text.count(" = attention_grad(") == 1
    assert [title.rpartition(" ")[2] for title in re.findall("^# rank .*", text, re.MULTILINE)] == [
        "forward",
        "backward",
        "update",
    ]


def test_chunks_are_not_called_stages(command):
    text = command("dry-run", "pipeline", "--model", "mlp", *INTERLEAVED, "--diff", "--fold")
    assert re.search(r"^-v\d+", text, re.MULTILINE)[0] == "-v0"  # numbered in the order of reading
    assert "2 stages of 2 chunks, VPP" in text
    assert set(re.findall(r"stage[ =](\d+)", text)) == {"0", "1"}
    assert "stage 0, chunk 2, forward" in text and "recv(chunk=1)" in text
    diff = text[text.index("# pass pipeline") :].partition("\n\n")[0]
    assert set(re.findall(r"stage (\d), chunk (\d)", diff)) == {("0", "0"), ("1", "1"), ("0", "2"), ("1", "3")}
