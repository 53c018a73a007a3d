from hypothesis import given
from hypothesis import strategies as st

from proxy.upstream.sse import Frame, FrameParser
from tests.support.wire import cut


def parse(*reads):
    parser = FrameParser()
    return [frame for data in reads for frame in parser.feed(data)] + parser.end()


payloads = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1).map(
    lambda text: f'{{"t":"{text}"}}'.encode()
)


@given(
    st.lists(payloads, max_size=5),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"data: ", b"data:"]),
    st.sampled_from([b"", b":", b": ping", b"id: 7"]),
    st.lists(st.integers(0, 999)),
)
def test_any_framing_and_any_split_give_the_same_frames(datas, eol, prefix, noise, points):
    stream = b"".join(noise + eol + eol + prefix + data + eol + eol for data in datas)
    expected = [Frame(data) for data in datas]
    assert parse(*cut(stream, points)) == expected
    assert parse(*(bytes([byte]) for byte in stream)) == expected


@given(
    st.lists(st.sampled_from([b"data:", b"error:", b"{", b"\r", b"\n", b" ", b"x", b"\xff"])),
    st.lists(st.integers(0, 99)),
)
def test_rubbish_parses_the_same_however_it_is_split(parts, points):
    stream = b"".join(parts)
    assert parse(*cut(stream, points)) == parse(stream)


def test_names_several_lines_and_a_missing_last_blank_line():
    stream = b"\xef\xbb\xbfevent: a\ndata: 1\ndata: 2\n\ndata:\n\nerror: {}\n\ndata: [DONE]"
    assert parse(stream) == [Frame(b"1\n2", b"a"), Frame(b"{}", b"error"), Frame(b"[DONE]")]
    assert parse(Frame(b"1\n2", b"a").encode()) == [Frame(b"1\n2", b"a")]
