from hypothesis import given, settings
from hypothesis import strategies as st

from serve.text.stops import StopScanner, StopStrings


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    stops=st.sets(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    pieces=st.lists(st.text("abcd", max_size=3), max_size=10),
)
def test_scanning_pieces_agrees_with_searching_the_whole(stops, pieces):
    scanner, text, released = StopScanner(StopStrings(stops)), "", ""
    for piece in pieces:
        text += piece
        released += scanner.feed(piece)
        if found := [(text.index(stop), stop) for stop in stops if stop in text]:
            assert (len(released), scanner.matched) == min(found)
            assert text.startswith(released)
            return
        tails = [text[start:] for start in range(len(text) + 1)]
        assert scanner.held == next(t for t in tails if any(s.startswith(t) for s in stops))
        assert released + scanner.held == text


def test_a_stop_that_comes_too_early_is_text():
    scanner = StopScanner(StopStrings(["ab"]))
    assert scanner.feed("ab", may_stop=False) == "ab"
    assert (scanner.feed("cab"), scanner.matched) == ("c", "ab")
