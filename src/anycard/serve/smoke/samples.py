"""What the checks ask. Each question is easy for the smallest healthy model of its kind."""

import base64
import struct
import zlib
from pathlib import Path
from typing import Any

PROMPT = "The capital of France is"
# Without the last words, SmolLM2-360M is as likely to apologize as to answer, and rounding decides.
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
CHAT_TOKENS = 512  # A reasoning model thinks before it answers.
CHAT_CONTEXT = 640  # The shortest context that has room for those and a question.
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}

TOOL_NAME, TOOL_ARGUMENT = "get_weather", "Oslo"
TOOL_QUESTION = [{"role": "user", "content": f"What is the weather in {TOOL_ARGUMENT} right now?"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "Get the current weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "The city's name"}},
                "required": ["city"],
            },
        },
    }
]

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
# A strip is cheap: models that scale an image up and cut it into tiles make few tiles of it.
IMAGE_WIDTH, IMAGE_HEIGHT = 224, 56

PARAPHRASES = (
    ("The cat is sleeping on the sofa.", "A cat is sleeping on the couch."),
    ("Stock prices fell sharply on Monday.", "On Monday, stock prices dropped sharply."),
    ("How do I bake bread at home?", "How can I bake my own bread?"),
)

PASSAGES = (
    "Bananas are a yellow fruit that is rich in potassium.",
    "Paris is the capital of France.",
    "A violin has four strings and is played with a bow.",
)
# Each query, and the number of the passage that answers it.
QUERIES = {"What is the capital of France?": 1, "How many strings does a violin have?": 2}

REVIEWS = {
    "positive": "I love this. It is wonderful, and the results are excellent!",
    "negative": "I hate this. It is awful, and the results are terrible, the worst that I know.",
}

# Synthetic speech, made with Flite 2.2 and SoX:
#   flite -voice rms -t "The weather is very nice today." -o raw.wav
#   sox -D raw.wav -r 11025 -b 16 speech.wav gain -3
# No model takes that rate, so the server has to resample it too.
CLIP = Path(__file__).with_name("speech.wav")
SPOKEN = "The weather is very nice today."


def colour_question(colour: str) -> list[dict[str, Any]]:
    """A chat that shows an image of one colour, and asks which it is."""
    url = f"data:image/png;base64,{base64.b64encode(_png(COLOURS[colour])).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What color is this image? Answer in one word."},
    ]
    return [{"role": "user", "content": parts}]


def _png(pixel: tuple[int, int, int]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", IMAGE_WIDTH, IMAGE_HEIGHT, 8, 2, 0, 0, 0)  # 8-bit RGB.
    row = b"\0" + bytes(pixel) * IMAGE_WIDTH
    pixels = zlib.compress(row * IMAGE_HEIGHT)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )
