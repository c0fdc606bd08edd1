"""The protocol's output fixtures: each is one line, many times."""

LINE_COUNT = 100_000

_PLAIN = (
    "the quick brown fox jumps over the lazy dog 0123456789 abcdefghijklmnopqrstuvwxyz "
    "tbench-render-throughput-fixture-line"
)
_CJK = (
    "こんにちは、世界🌏 The quick brown 狐 jumps over 怠け者の犬 ASCII0123456789 "
    "絵文字✨🚀 全角テストtbench-cjk-fixture-line"
)
LINES = {
    "plain": f"{_PLAIN}\n".encode(),
    "ansi": f"\x1b[32m{_PLAIN}\x1b[0m\n".encode(),
    "cjk": f"{_CJK}\n".encode(),
}


def fixture(variant: str) -> bytes:
    return LINES[variant] * LINE_COUNT
