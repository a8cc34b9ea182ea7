"""Integer codes in 32-bit words: one stream of bits along the last axis, lowest first.

These run on the card during a load, so they make no tensor on the host, and take few launches.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anycard_engine.kernels.blocks import constant

# Where AWQ puts each of a word's consecutive outputs.
AWQ_SLOTS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}


def unpack(words: Tensor, bits: int, index: Tensor) -> Tensor:
    """The codes at the positions `index`, as int32."""
    position = index.to(words.device) * bits
    word, shift = position // 32, (position % 32).int()
    codes = words.index_select(-1, word) >> shift
    if 32 % bits:  # A code may end in the next word.
        kept = (32 - shift).clamp(max=bits)
        following = words.index_select(-1, (word + 1).clamp(max=words.shape[-1] - 1))
        codes = (codes & ((1 << kept) - 1)) | (following << kept)
    return codes & ((1 << bits) - 1)


def unpack_all(words: Tensor, bits: int) -> Tensor:
    """Every code, as uint8."""
    if bits not in (4, 8):
        index = torch.arange(words.shape[-1] * 32 // bits, device=words.device)
        return unpack(words, bits, index).to(torch.uint8)
    data = _reinterpreted(words, torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def unpack_awq(words: Tensor, bits: int) -> Tensor:
    """Every code of words in AWQ's order, as int32."""
    shifts = constant(tuple(slot * bits for slot in AWQ_SLOTS[bits]), torch.int32, words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def transpose_awq(words: Tensor, bits: int) -> Tensor:
    """AWQ's [columns, packed rows] as [rows, packed columns], without unpacking a code."""
    if spare := -len(words) % (32 // bits):
        words = pad(words, (0, 0, 0, spare))
    count = words.shape[1]
    if bits == 8:
        data = _reinterpreted(words, torch.uint8).view(-1, count, 2, 2).permute(1, 3, 2, 0)
    else:
        # The low and the high nibbles of two neighbouring columns each make a word of whole bytes.
        nibbles = (words >> constant((((0,),), ((4,),)), torch.int32, words.device)) & 0x0F0F0F0F
        pairs = torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16)
        # Nibble `n` of byte `2 * a + b` of a word belongs to its row `4 * b + 2 * n + a`.
        data = _reinterpreted(pairs, torch.uint8).view(2, -1, count, 2, 2).permute(2, 4, 0, 3, 1)
    return data.contiguous().view(count * 32 // bits, -1).view(torch.int32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Zeros fill the last word."""
    count = codes.shape[-1]
    data = codes.to(torch.uint8)
    if bits in (4, 8):
        if spare := -count % (32 // bits):
            data = pad(data, (0, spare))
        if bits == 4:
            data = torch.add(data[..., 0::2], data[..., 1::2], alpha=16)
        return _reinterpreted(data, torch.int32)
    # Eight codes fill `bits` bytes, which are the low ones of a 64-bit sum.
    eights = torch.unflatten(pad(data, (0, -count % 32)), -1, (-1, 8))
    shifts = torch.arange(0, 8 * bits, bits, device=data.device)
    sums = (eights.long() << shifts).sum(-1, keepdim=True)
    data = _reinterpreted(sums, torch.uint8)[..., :bits].flatten(-2)
    return _reinterpreted(data, torch.int32)[..., : -(-count * bits // 32)]


def marlin_zero_points(zeros: Tensor) -> Tensor:
    """4-bit zero points of [..., rows, groups], as vLLM's function of this name lays them out.

    That one works on the host, and waits for the card. Each 64 rows are transposed as an 8 x 8
    square, and each word holds its even codes first.
    """
    squares = zeros.mT.reshape(-1, 4, 2, 8).permute(0, 3, 2, 1)
    return pack(squares.reshape(zeros.mT.shape), 4)


def _reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.stride(-1) == 1 and dtype == torch.uint8:
        return tensor.view(dtype)
    # Flattened, because the strides of a one-word row may not allow the view.
    return tensor.contiguous().view(-1).view(dtype).view(*tensor.shape[:-1], -1)
