"""A packed embedding, in models that give it no config, and with a head that is tied to it."""

from dataclasses import replace

from rehearsal import rehearse
from support import cases, checkpoints, generating, jobs
from support.checkpoints import Case

TIED = Case("gguf Q4_K", "tied", overrides=(("embed", "Q6_K"), ("down_proj", "Q8_0")))


def vocabulary_bytes(folder, case):
    model, _ = rehearse.load(checkpoints.save(folder, *checkpoints.generate(case)[:2]), case)
    layers = (layer for layer in model.modules() if hasattr(layer, "org_vocab_size_padded"))
    return [sum(p.nbytes for p in layer.parameters() if p.numel() > 1) for layer in layers]


def test_an_embedding_with_no_config_stays_packed():
    gpt_oss = cases.GGUF["GGUF MXFP4 and Q8_0, gpt-oss"]
    untied, tied = jobs.run([(vocabulary_bytes, (case,)) for case in (gpt_oss, TIED)])
    assert untied == [512 * 256 // 32 * 34] * 2
    assert tied == [512 * 210, 0]


def test_a_tied_head_is_right_on_the_last_of_two_stages():
    [result] = jobs.run([(generating.serve, (replace(TIED, pp=2),))])
    assert result.get("traceback") is None
    assert result["nats"].is_right()
