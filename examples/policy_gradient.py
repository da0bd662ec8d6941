"""Teaches SmolLM2 to answer in capitals: PEFT trains a LoRA adapter, and Playhead samples from it.

Each step samples a group of replies to each prompt, and makes those that beat their group's mean
reward likelier (REINFORCE with GRPO's baseline). The adapter is then saved and loaded in place.

pip install . torch "transformers>=5.27" peft
python examples/policy_gradient.py
"""

import argparse
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM

from playhead import Chat, Completion, Engine, SamplingParams, Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Answer in capital letters."}
QUESTIONS = ["REPEAT: GOOD MORNING", "Name a city.", "Name a colour.", "What do bees make?"]
TEMPERATURE = 1.2


class Step(NamedTuple):
    reward: float  # The mean.
    gap: float  # The largest difference between the sampler's logprob and the trainer's.
    gain: float  # In the objective on this step's replies, as the sampler scores them afterwards.


def reward(text: str) -> float:
    """Returns the share of capitals. A short text counts as padded, or "I" would be perfect."""
    return sum(map(str.isupper, text)) / max(10, len(text))


def trainer_logprobs(model: PeftModel, group: Completion) -> list[Tensor]:
    """Returns the logprobs of each reply's tokens. The padding is after them, and changes none."""
    replies = [torch.tensor(choice.token_ids) for choice in group.choices]
    padded = torch.nn.utils.rnn.pad_sequence(replies, batch_first=True)
    # The prompt is computed once, and the gradient flows back through its keys and values.
    prompt = torch.tensor([group.prompt_ids])
    cache = model(prompt[:, :-1], use_cache=True, logits_to_keep=1).cache
    cache.batch_repeat_interleave(len(replies))
    inputs = torch.cat([prompt[:, -1:].expand(len(replies), 1), padded[:, :-1]], 1)
    logits = model(inputs, cache=cache).logits
    logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(2, padded[..., None])[..., 0]
    return [row[: len(reply)] for row, reply in zip(logprobs, replies, strict=True)]


def sampler_scores(engine: Engine, group: Completion) -> Tensor:
    """Returns each reply's log likelihood under the adapter that is loaded now."""
    texts = [[*group.prompt_ids, *choice.token_ids] for choice in group.choices]
    params = SamplingParams(max_tokens=0, score_prompt=True)
    scored = engine.generate_many(texts, params, adapter="policy")
    tails = (each.choices[0].prompt_scores[len(group.prompt_ids) - 1 :] for each in scored)
    return torch.tensor([sum(token.logprob for token in tail) for tail in tails])


def train(steps: int, prompts: int, samples: int, tokens: int) -> Iterator[Step]:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    chats = [Chat([SYSTEM, {"role": "user", "content": each}]) for each in QUESTIONS[:prompts]]
    # The trainer's arithmetic, and the logprobs of the distribution that tokens are drawn from.
    settings = Settings(
        dtype="float32", kv_cache_dtype="float32", logprobs_mode="processed_logprobs"
    )
    with Engine(MODEL, settings) as engine, tempfile.TemporaryDirectory() as folder:

        def publish() -> None:
            model.save_pretrained(folder, save_embedding_layers=False)
            engine.load_adapter("policy", folder, load_inplace=True)

        publish()
        for step in range(steps):
            params = SamplingParams(
                n=samples, max_tokens=tokens, temperature=TEMPERATURE, top_p=1, top_k=0, seed=step
            )
            groups = engine.generate_many(chats, params, adapter="policy")
            rewards = torch.tensor([[reward(c.text) for c in each.choices] for each in groups])
            spread = rewards.std(1, keepdim=True) + 1e-6
            advantages = (rewards - rewards.mean(1, keepdim=True)) / spread
            gap = 0.0
            for group, own in zip(groups, advantages, strict=True):
                logprobs = trainer_logprobs(model, group)
                for choice, row in zip(group.choices, logprobs, strict=True):
                    sampled = torch.tensor([token.logprob for token in choice.tokens])
                    gap = max(gap, (row - sampled).abs().max().item())
                loss = -(own * torch.stack([row.sum() for row in logprobs])).mean()
                loss.backward()
            optimiser.step()
            optimiser.zero_grad()

            before = torch.stack([sampler_scores(engine, group) for group in groups])
            publish()
            after = torch.stack([sampler_scores(engine, group) for group in groups])
            yield Step(rewards.mean().item(), gap, (advantages * (after - before)).mean().item())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a LoRA adapter by a policy gradient.")
    for flag, default in {"steps": 8, "prompts": 2, "samples": 8, "tokens": 6}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    for number, step in enumerate(train(**vars(parser.parse_args())), 1):
        print(f"step {number}: reward {step.reward:.3f}, gap {step.gap:.5f}, gain {step.gain:.3f}")


if __name__ == "__main__":
    main()
