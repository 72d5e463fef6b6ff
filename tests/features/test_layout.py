"""The packed layout, on its own."""

from hypothesis import given
from hypothesis import strategies as st

from replacements._packing.layout import Layout, Strand
from replacements._packing.record import Record

_TOKENS = st.lists(st.integers(0, 2), max_size=6).map(tuple)
_ROWS = st.lists(st.tuples(st.sampled_from([(), (7,) * 20]), _TOKENS, _TOKENS), min_size=1, max_size=8)


def contexts(layout):
    """For each packed token, the tokens that it sees, itself included."""
    starts = [sum(layout.piece_lengths[:piece]) for piece in range(len(layout.piece_lengths) + 1)]
    result = []
    for segment in layout.segments:
        seen = [*(segment.record.tokens if segment.record else ())]
        seen += [token for piece in segment.pieces for token in layout.tokens[starts[piece] : starts[piece + 1]]]
        result += [tuple(seen[: end + 1]) for end in range(len(seen) - segment.length, len(seen))]
    return result


@given(rows=_ROWS, share=st.booleans(), recorded=st.booleans())
def test_every_token_sees_its_own_row_and_nothing_else(rows, share, recorded):
    record = Record((7,) * 3, trains=False) if recorded else None
    strands = [
        Strand((*start, 9, *prompt, *completion), len(start) + 1 + len(prompt), record if start else None)
        for start, prompt, completion in rows
    ]
    layout = Layout(strands, share=share)
    seen = contexts(layout)
    assert layout.positions == [len(context) - 1 for context in seen]
    for number, strand in enumerate(strands):
        first = len(strand.record.tokens) if strand.record else 0
        expected = [strand.tokens[: end + 1] for end in range(first, len(strand.tokens))]
        assert [seen[index] for index in layout.packed_indices(number)] == expected


def test_a_prompt_and_a_long_common_start_run_once():
    system = tuple(range(100, 120))
    strands = [Strand((*system, question, answer), 21) for answer in (1, 2, 3) for question in (50, 60)]
    assert len(Layout(strands, share=True).tokens) == 20 + 2 + 6
    assert len(Layout(strands, share=False).tokens) == 6 * 22
