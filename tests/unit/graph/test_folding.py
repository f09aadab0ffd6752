"""Which lines of a printed graph are folded."""

from autostrategy.graph.folding import Repeat, folded, repeats


def block(number, width=8, sign="+"):
    return [
        f"@@ -{7 * number} +{9 * number} @@",
        f"{sign}v{number} = matmul(g{number}, blocks.{number}.weight)  # f32[4, {width}]  stage {number // 2}",
        f"+update(bucket=bucket{number})",
    ]


LINES = ["+first", *(line for number in range(8, 16) for line in block(number))]


def test_blocks_fold_if_only_their_numbering_differs():
    assert repeats(LINES) == [Repeat(start=4, stop=25, period=3)]
    for other in (block(16, width=16), block(16, sign="-")):  # of which only the first line is a repeat
        assert repeats([*LINES, *other]) == [Repeat(start=4, stop=26, period=3)]
    assert repeats([f"+scale(v1, 0.{digit})" for digit in range(10)]) == []


def test_a_comment_stands_for_the_repeats():
    comment = "# ... 21 lines that repeat the 3 above with other numbering"
    assert list(folded([*LINES, "+last"])) == [*LINES[:4], comment, "+last"]


def test_a_kept_line_divides_a_fold():
    before, after = (f"# ... {count} lines that repeat earlier ones with other numbering" for count in (7, 13))
    assert list(folded(LINES, kept={11})) == [*LINES[:4], before, LINES[11], after]
