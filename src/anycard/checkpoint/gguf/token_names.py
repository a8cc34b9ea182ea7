"""Tokens that are known by their text, since converters often give them no role or the wrong type.

All but `PARSED` are those of llama.cpp's src/llama-vocab.cpp.
"""

import re
from collections.abc import Mapping

Markers = Mapping[tuple[str, ...], tuple[str, ...]]

END_OF_GENERATION = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<|ifm|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<eos>",
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
)
# The markers of fill-in-the-middle, by the keys that give their ids. A name counts if none does.
INFILL: Markers = {
    ("fim_pre", "prefix"): (
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<\uff5cfim\u2581begin\uff5c>",
        "<PRE>",
        "\u2581<PRE>",
        "<|code_prefix|>",
        "<|prefix|>",
    ),
    ("fim_suf", "suffix"): (
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<SUF>",
        "\u2581<SUF>",
        "<|code_suffix|>",
        "<|suffix|>",
    ),
    ("fim_mid", "middle"): (
        "<|fim_middle|>",
        "<fim-middle>",
        "<fim_middle>",
        "<\uff5cfim\u2581end\uff5c>",
        "<MID>",
        "\u2581<MID>",
        "<|code_middle|>",
        "<|middle|>",
    ),
}
# These markers also end a generation.
INFILL_ENDS: Markers = {
    ("fim_pad",): ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    ("fim_rep",): ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ("fim_sep",): ("<|file_sep|>",),
}
# In gpt-oss's format and Solar's, <|end|> closes one message of an answer that goes on.
HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
END_OF_MESSAGE = "<|end|>"
# Qwen and Gemma have these as HTML tags. llama.cpp knows that only of Gemma 4.
HTML_START, HTML_END = "<s>", "</s>"
GEMMA4_MARK = "<|tool_response>"
# Phi-3's other special tokens take the whitespace after them.
PHI3_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
# vLLM's reasoning and tool parsers look for these in the decoded text, which has no special tokens.
# The converter makes a control token of anything between <| and |>.
PARSED = re.compile(r"</?(think|tool_call)>|<\uff5ctool\u2581.*\uff5c>|<\|tool_calls?_.*\|>")
