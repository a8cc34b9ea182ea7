"""A damaged GGUF header gets one line, and is never trusted for how much to read."""

import random
import struct

import pytest

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import header, model
from anycard.checkpoint.storage import Folder
from support import gguf_files
from support.gguf_files import Stored

HUGE = struct.pack("<Q", 1 << 60)
TENSOR_COUNT_AT, KEY_COUNT_AT, FIRST_KEY_AT = 8, 16, 24


class Counted(Folder):
    bytes_read = 0

    def read(self, name, start, length):
        data, size = super().read(name, start, length)
        self.bytes_read += len(data)
        return data, size


def read(file):
    return header.read(Folder(file.parent), file.name)


def refusal(file):
    with pytest.raises(Unreadable) as caught:
        read(file)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def overwrite(file, at, data):
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(data)


@pytest.fixture
def file(tmp_path):
    return gguf_files.hollow(tmp_path / "model.gguf")


def test_values_and_tensors_come_back(tmp_path):
    values = {"n": 7, "big": -(1 << 40), "x": 0.5, "yes": True, "text": "é", "list": ["a", "b"]}
    tensors = {"odd": gguf_files.floats([1, 2, 3]), "matrix": Stored("Q8_0", (2, 32), b"\7" * 68)}
    file = gguf_files.write(tmp_path / "model.gguf", values, tensors)
    found = read(file)
    assert found.metadata == values
    matrix = found.tensors["matrix"]
    assert (matrix.type.name, matrix.shape) == ("Q8_0", (2, 32))
    assert file.read_bytes()[matrix.offset :][: matrix.bytes] == b"\7" * 68


def test_little_more_than_the_header_is_read(tmp_path):
    sizes = {"layers": 32, "hidden": 4096, "inner": 14336, "vocabulary": 32000}
    file = gguf_files.hollow(tmp_path / "model.gguf", **sizes)
    storage = Counted(tmp_path)
    start = min(tensor.offset for tensor in header.read(storage, file.name).tensors.values())
    assert storage.bytes_read < 2 * start < file.stat().st_size / 1000


def test_a_file_that_is_cut_anywhere_is_refused(file):
    whole = file.read_bytes()
    start = min(tensor.offset for tensor in read(file).tensors.values())
    for length in (*range(30), *range(30, start, 97), start, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        assert "cut short" in refusal(file), length


@pytest.mark.parametrize(
    ("at", "data", "said"),
    [
        (0, b"PK\3\4", "is not a GGUF file"),
        (0, b"version https://git-lfs", "Git LFS pointer"),
        (4, struct.pack("<I", 1), "GGUF version 1"),
        (4, struct.pack(">I", 3), "big-endian"),
        (TENSOR_COUNT_AT, HUGE, "tensors, where the limit is"),
        (KEY_COUNT_AT, HUGE, "metadata keys, where the limit is"),
        (FIRST_KEY_AT, HUGE, "bytes, where the limit is"),
    ],
)
def test_a_wrong_start_is_named(file, at, data, said):
    overwrite(file, at, data)
    assert said in refusal(file)


@pytest.mark.parametrize("count", [header.MAX_ITEMS // 2, 1 << 60])
def test_an_absurd_count_of_tokens_is_refused_unread(file, count):
    key = b"tokenizer.ggml.tokens"
    overwrite(file, file.read_bytes().index(key) + len(key) + 8, struct.pack("<Q", count))
    storage = Counted(file.parent)
    with pytest.raises(Unreadable, match="damaged"):
        header.read(storage, file.name)
    assert storage.bytes_read <= header.SMALLEST_READ


@pytest.mark.parametrize(
    ("tensor", "said"),
    [
        (Stored(35, (2, 256)), "in the type TQ2_0"),
        (Stored(999, (2, 256)), "in the type number 999"),
        (Stored("Q4_K", (2, 288)), "not whole blocks of Q4_K"),
        (Stored("F32", (0, 4)), "has the shape [0, 4]"),
        (Stored("F32", (1,) * 5), "has 5 dimensions"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(tmp_path, tensor, said):
    message = refusal(gguf_files.write(tmp_path / "model.gguf", {}, {"odd.weight": tensor}))
    assert said in message
    assert "odd.weight" in message


def test_parts_are_joined_whichever_is_named(tmp_path):
    values, tensors = gguf_files.contents()
    parts = gguf_files.write_split(tmp_path / "model.gguf", values, tensors, 3)
    found = read(parts[1])
    assert found.files == tuple(part.name for part in parts)
    assert found.tensors.keys() == tensors.keys()
    assert found.metadata["general.architecture"] == "llama"


def test_parts_that_are_missing_renamed_or_mixed_are_refused(tmp_path):
    parts = gguf_files.write_split(tmp_path / "model.gguf", *gguf_files.contents(), 3)
    others = gguf_files.write_split(tmp_path / "other.gguf", *gguf_files.contents(layers=3), 3)
    parts[1].unlink()
    assert f"{parts[1]}, one of the model's 3 parts, is missing" in refusal(parts[0])
    others[1].rename(parts[1])
    assert "do not belong together" in refusal(parts[0])
    assert "has 3 parts, and its name says 1" in refusal(parts[0].rename(tmp_path / "one.gguf"))


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe", "gpt-oss", "gemma3"])
def test_changed_bytes_give_a_model_or_one_line(tmp_path, architecture):
    values, tensors = gguf_files.contents(architecture)
    values = {key: value for key, value in values.items() if not key.startswith("tokenizer.")}
    file = gguf_files.write(tmp_path / "model.gguf", values, tensors)
    start = file.read_bytes()[: min(tensor.offset for tensor in read(file).tensors.values())]
    chance, messages = random.Random(architecture), []
    for _ in range(300):
        changed = bytearray(start)
        for at in chance.sample(range(len(start)), chance.randint(1, 2)):
            changed[at] = chance.choice([0, 255, changed[at] ^ 1 << chance.randrange(8)])
        overwrite(file, 0, changed)
        try:
            model.read(Folder(tmp_path), file.name)
        except Unreadable as error:
            messages.append(str(error))
    assert len(messages) > 150
    assert all(len(message.splitlines()) == 1 and len(message) < 600 for message in messages)
