"""The job that serves a dense model with a separate drafter."""

from runner import engine
from runner.reference import Reference
from support import draft_pairs


def serve(folder, pair):
    target, drafter = draft_pairs.generate(pair)
    reference = Reference(folder / "plain", target[0], target[2], tolerance=0.02)
    examples = [reference.example(9, 7)]
    model, drafting = draft_pairs.save(folder, pair, target, drafter)
    llm = engine.start(model, pair.target, {"speculative_config": drafting})
    try:
        (output,) = engine.ask(llm, examples)
        return {
            "tokens": list(output.outputs[0].token_ids),
            "right_tokens": examples[0][1],
            "drafts": engine.drafts(llm),
        }
    finally:
        llm.llm_engine.engine_core.shutdown()
