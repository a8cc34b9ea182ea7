"""`check` on missing towers. tests/engine/test_contradictions.py holds it to the real engine."""

import json
import re

import pytest

from anycard.check import verdict
from anycard.checkpoint import reader
from anycard.hardware import catalog
from support import hollow, models

TEXT = models.TINY | {"model_type": "qwen3", "head_dim": 64}
TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
QWEN = {"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"]}
QWEN |= {"text_config": TEXT, "vision_config": TOWER}
INTERN = QWEN | {"model_type": "internvl", "architectures": ["InternVLForConditionalGeneration"]}
MODULES = ["patch_embed.proj", "pos_embed", "merger.linear_fc1"]
MODULES += [f"blocks.{n}.{path}" for n in (0, 1) for path in ("attn.qkv", "mlp.linear_fc1")]
TEXT_ONLY = {"language-model-only": "true"}


def judge(folder, config, without="^$", stem="model.visual", args=None, as_written=False):
    tower = {f"{stem}.{name}.weight": (64, 64) for name in MODULES if not re.search(without, name)}
    hollow.save(folder, *hollow.pack(config, hollow.shapes(TEXT) | tower))
    cards = [catalog.gpu_named("rtx-3090")]
    return verdict.judge(reader.load(str(folder)), cards, args or {}, as_written)


@pytest.mark.parametrize(
    ("without", "said"),
    [
        ("", "a vision tower, and the checkpoint has none"),
        ("merger", "no merger"),
        (r"blocks\.1", "no model.visual.blocks.1"),
        (r"0\.attn", "no model.visual.blocks.0.attn.qkv.weight"),
    ],
)
def test_a_missing_tower_or_part_needs_the_flag(without, said, tmp_path):
    found = judge(tmp_path, QWEN, without)
    assert (found.answer, found.needs) == ("yes", TEXT_ONLY)
    assert any(said in finding.message for finding in found.findings)


def test_a_profile_that_lacks_the_flag_gets_a_no(tmp_path):
    found = judge(tmp_path, QWEN, "", as_written=True)
    assert found.answer == "no"
    assert "--language-model-only" in found.findings[0].fix


@pytest.mark.parametrize(
    ("config", "without", "args"),
    [
        (QWEN, "^$", {}),
        (QWEN, "", {"language-model-only": True}),
        (QWEN, "", {"limit-mm-per-prompt": json.dumps({"image": 0, "video": 0})}),
        (QWEN | {"architectures": ["Qwen3ForCausalLM"]}, "", {}),
        (INTERN, "merger", {}),  # We do not know which parts this tower has.
    ],
)
def test_no_flag_is_needed(config, without, args, tmp_path):
    found = judge(tmp_path, config, without, args=args)
    assert (found.answer, found.needs) == ("yes", {})


def test_an_unfamiliar_model_needs_it_only_if_nothing_could_be_its_tower(tmp_path):
    assert judge(tmp_path / "none", INTERN, "").needs == TEXT_ONLY
    renamed = judge(tmp_path / "renamed", INTERN, "merger", stem="model.encoder")
    assert "language-model-only" not in renamed.needs


def test_a_missing_audio_tower_leaves_images_on(tmp_path):
    found = judge(tmp_path, INTERN | {"audio_config": {}})
    assert found.needs == {"limit-mm-per-prompt": '{"audio": 0}'}
