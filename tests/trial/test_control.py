from itertools import pairwise

from hypothesis import given, seed
from hypothesis import strategies as st

from terminalbench.trial.terminal.control import MAX_LINE, MAX_REPLY, ControlParser, send_commands

lines = st.binary(max_size=30).filter(lambda line: b"\n" not in line) | st.sampled_from(
    [b"%end 1 1 1", b"%begin 5 5 1", b"%output %0 x", b"%error", b""]
)
messages = st.lists(st.binary(max_size=60) | st.lists(lines, max_size=5), max_size=12)


def parse(pieces):
    outputs, replies = [], []
    parser = ControlParser(outputs.append, replies.append)
    for piece in pieces:
        parser.feed(piece)
    return outputs, replies


@seed(1)
@given(messages, st.lists(st.integers(0, 600)))
def test_the_stream_is_read_the_same_however_it_is_split(sent, cuts):
    stream = b""
    for number, message in enumerate(sent, 100):
        if isinstance(message, bytes):
            escaped = (b"\\%03o" % b if b < 32 or b == 92 else bytes([b]) for b in message)
            stream += b"%output %0 " + b"".join(escaped) + b"\n"
        else:
            guard = b" 1700000000 %d 1" % number
            stream += b"\n".join([b"%begin" + guard, *message, b"%end" + guard, b""])
    edges = [0, *sorted(cuts), None]
    outputs, replies = parse(stream[start:end] for start, end in pairwise(edges))
    assert outputs == [message for message in sent if isinstance(message, bytes)]
    assert [list(reply.lines) for reply in replies] == [m for m in sent if isinstance(m, list)]


@seed(2)
@given(st.binary(max_size=200))
def test_the_parser_gets_past_any_damaged_output(noise):
    outputs, _ = parse([b"%output %0 " + noise.replace(b"\n", b""), b"\n%output %0 next\n"])
    assert outputs[-1] == b"next"


def test_endless_lines_and_replies_are_bounded():
    outputs, _ = parse([b"%output %0 ", *[b"x" * 2**16] * 100, b"\n"])
    assert len(outputs[0]) <= MAX_LINE
    _, [reply] = parse([b"%begin 1 1 1\n", *[b"y" * 2**16 + b"\n"] * 200, b"last\n%end 1 1 1\n"])
    assert reply.cut and reply.lines[-1] == b"last" and sum(map(len, reply.lines)) <= MAX_REPLY


@seed(3)
@given(st.text(max_size=3000))
def test_text_is_sent_as_its_exact_bytes(text):
    commands = send_commands(text + "\n")
    sent = b"".join(bytes.fromhex(command.removeprefix("send-keys -H")) for command in commands)
    assert sent == text.encode() + b"\n"
