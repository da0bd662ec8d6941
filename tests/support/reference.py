"""Transformers in float32, and how far a reply is from it."""

import torch
from transformers import AutoModelForCausalLM

from playhead import SamplingParams


def load_reference(folder):
    plain = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **plain).eval()


@torch.no_grad()
def reference_logprobs(model, ids):
    """[position, token]: the logprobs of what follows each position."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def scored_reply(engine, prompt, max_tokens=12, adapter=None, **fields):
    params = SamplingParams(
        max_tokens=max_tokens, seed=1, ignore_eos=True, score_prompt=True, top_logprobs=5, **fields
    )
    return engine.generate(prompt, params, adapter=adapter)


def errors(model, completion):
    """Of each logprob in a scored reply: the prompt's, the generated ones and their runners-up."""
    choice = completion.choices[0]
    expected = reference_logprobs(model, [*completion.prompt_ids, *choice.token_ids])
    scores = choice.prompt_scores + choice.tokens
    assert [token.id for token in choice.prompt_scores] == completion.prompt_ids[1:]
    return torch.tensor(
        [
            abs(logprob - expected[position, id].item())
            for position, token in enumerate(scores)
            for id, logprob in ((token.id, token.logprob), *token.top)
        ]
    )


def largest_error(model, completion):
    return errors(model, completion).max().item()
