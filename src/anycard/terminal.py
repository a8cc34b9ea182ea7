"""Makes text that a model, a server or a log gave us safe to print on a terminal."""

CONTROL_PICTURES = 0x2400  # Unicode has a visible symbol for each ASCII control code.
_VISIBLE = str.maketrans(
    {code: chr(CONTROL_PICTURES + code) for code in range(0x20) if chr(code) not in "\t\n\r"}
    | dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}")
    | dict.fromkeys(range(0xD800, 0xE000), "\N{REPLACEMENT CHARACTER}")  # JSON allows lone halves.
    | {ord("\r"): ""}
)


def inert(text: str) -> str:
    """`text` with no control code but tabs and newlines.

    Each character is judged alone, so a sequence that is split between two calls is inert too.
    """
    return text.translate(_VISIBLE)


def one_line(text: str) -> str:
    return " ".join(inert(text).split())
