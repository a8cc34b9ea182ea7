"""Faults to plant in a running engine, to show that the comparison can fail."""


def _negate_scales(model, matrix, count):
    scales = next(p for name, p in model.named_parameters() if matrix in name and "scale" in name)
    scales.data.view(-1)[:count].neg_()


def wrong_scales_in_a_matrix(model):
    _negate_scales(model, "down_proj", 8)


def wrong_scales_in_an_expert(model):
    _negate_scales(model, "w2", 64)


def wrong_scales_on_the_host(model):
    from anycard_engine.lowering.experts.host import split

    split.layers_of(model)[0].quant_method.host.layer.stacks[-1].scales.data.neg_()


def forgotten_state(model):
    """Each step of a delta net starts from nothing. A whole prompt is still right."""
    layer = next(module for name, module in model.named_modules() if name.endswith("linear_attn"))

    def forget(*_):
        layer.kv_cache[1].zero_()

    model.register_forward_pre_hook(forget)  # NVIDIA's model skips the hooks of the layer itself.


def _miscount_accepted(worker, miscount):
    """The delta net keeps a state for each draft, and goes on from the one that this count picks."""
    state = worker.model_runner.model_state
    before, after = type(state).preprocess_state, type(state).postprocess_state
    drafted = []

    def preprocess_state(batch, *rest, **options):
        counts = batch.num_draft_tokens_per_req
        drafted[:] = [0] * batch.num_reqs if counts is None else counts.tolist()
        before(state, batch, *rest, **options)

    def postprocess_state(rows, sampled, *rest, **options):
        if not isinstance(sampled, int):
            sampled = miscount(sampled, sampled.new_tensor(drafted))
        after(state, rows, sampled, *rest, **options)

    state.preprocess_state, state.postprocess_state = preprocess_state, postprocess_state


def rejected_drafts_stay_in_the_state(worker):
    _miscount_accepted(worker, lambda sampled, drafted: (drafted + 1) * (sampled > 0))


def accepted_drafts_leave_the_state(worker):
    _miscount_accepted(worker, lambda sampled, _: sampled.clamp(max=1))


def wrong_scales_in_the_drafter(worker):
    for name, scales in worker.model_runner.speculator.model.named_parameters():
        if "down_proj" in name and "scale" in name:
            scales.data.mul_(-8)
