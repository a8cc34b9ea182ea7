"""With VLLM_BATCH_INVARIANT=1, our Triton kernel gives a token the same bits in any batch."""

import torch

from anycard_engine.kernels import portable, triton_cards


def test_a_tokens_output_does_not_depend_on_its_batch(device, monkeypatch):
    # A card so wide that small batches would be split.
    card = triton_cards.card(torch.empty(0, device=device).device)
    card = card._replace(tiles=triton_cards.TILES["default"], units=64)
    monkeypatch.setattr(triton_cards, "card", lambda _: card)
    torch.manual_seed(0)
    with torch.device(device):
        words = torch.randint(-(1 << 31), 1 << 31, (64, 32), dtype=torch.int32)
        scales, x = torch.randn(64, 2), torch.randn(70, 256)  # Float32 hides no rounding.

    def is_invariant():
        first = [portable.linear(x[:count], words, scales, None, 4, 128)[0] for count in (1, 5, 70)]
        return all(torch.equal(first[0], other) for other in first[1:])

    assert not is_invariant()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert is_invariant()
