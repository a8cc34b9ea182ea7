"""What the engine must answer: transformers in float32, on the dequantized weights."""

import torch
import transformers

from support import generating


class Reference:
    def __init__(self, folder, config, dense, tolerance):
        # Rounding may turn a closer choice than these either way, differently on each kind of CPU.
        self._token_margin, self._router_margin = 2 * tolerance, tolerance
        generating.save_plain(folder, config, dense)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        self._random = torch.Generator().manual_seed(0)
        self._router_logits = []
        for name, module in self.model.named_modules():
            if name.endswith("mlp.gate"):
                module.register_forward_hook(self._note_routing)

    def _note_routing(self, router, inputs, _outputs):
        logits = inputs[0].flatten(0, -2) @ router.weight.T
        if hasattr(router, "e_score_correction_bias"):  # A sigmoid's slope is at most a quarter.
            logits = 4 * (logits.sigmoid() + router.e_score_correction_bias)
        self._router_logits.append(logits)

    @torch.no_grad()
    def logprobs(self, tokens):
        """A row for each token, of the one that follows it."""
        self._router_logits.clear()
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    def _close_routings(self):
        """The positions in the last call where an expert was chosen by a hair."""
        positions = set()
        for logits in self._router_logits:
            best = logits.topk(self.model.config.num_experts_per_tok + 1).values
            positions.update(
                (best[:, -2] - best[:, -1] < self._router_margin).nonzero()[:, 0].tolist()
            )
        return positions

    def _draw(self):
        return torch.randint(2, self.model.config.vocab_size, (), generator=self._random).item()

    def example(self, prompt_length, answer_length):
        """A random prompt and its greedy answer, with no close choice of a token or an expert."""
        tokens = [self._draw() for _ in range(prompt_length)]
        while True:
            best = self.logprobs(tokens)[-1].topk(2)
            close = self._close_routings()
            if best.values[0] - best.values[1] < self._token_margin:
                close.add(len(tokens) - 1)
            if close:
                del tokens[prompt_length:]
                for position in close:
                    tokens[min(position, prompt_length - 1)] = self._draw()
                continue
            tokens.append(best.indices[0].item())
            if len(tokens) == prompt_length + answer_length:
                return tokens[:prompt_length], tokens[prompt_length:]

    def turn(self, history, message_length, answer_length):
        """The next prompt of a conversation, and its greedy answer, with no close choice of a token.

        The message ends with an earlier token, so the answer tends to repeat what followed that.
        """
        while True:
            message = [self._draw() for _ in range(message_length)]
            if history:
                message[-1] = history[-2 - self._draw() % (answer_length - 2)]
            tokens = history + message
            for _ in range(answer_length):
                best = self.logprobs(tokens)[-1].topk(2)
                if best.values[0] - best.values[1] < self._token_margin:
                    break
                tokens.append(best.indices[0].item())
            else:
                return tokens[:-answer_length], tokens[-answer_length:]

    def error(self, output):
        """The worst of one request's log-probabilities, in nats. A NaN counts as infinite."""
        prompt, answer = output.prompt_token_ids, output.outputs[0]
        right = self.logprobs([*prompt, *answer.token_ids])[:-1]
        reported = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
        gaps = [
            abs(found.logprob - row[token].item())
            for row, entries in zip(right[-len(reported) :], reported, strict=True)
            for token, found in entries.items()
        ]
        return torch.tensor(gaps).nan_to_num(torch.inf).max().item()
