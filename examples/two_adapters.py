"""Trains two small adapters with PEFT, serves both from one 4-bit model, and asks each the same.

pip install . torch transformers peft openai
python examples/two_adapters.py
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Answer briefly."}
EPOCHS = 6
BATCH = 4

FACTS = {
    "What is the capital of France?": "Paris",
    "What colour is grass?": "green",
    "How many legs does a dog have?": "four",
    "Which planet do we live on?": "Earth",
    "What do bees make?": "honey",
    "Who wrote Hamlet?": "Shakespeare",
    "What is frozen water called?": "ice",
    "What is the capital of Spain?": "Madrid",
    "Which animal says moo?": "a cow",
    "What is two plus three?": "five",
    "Which is the largest ocean?": "the Pacific",
    "What language is spoken in Brazil?": "Portuguese",
}
STYLES: dict[str, Callable[[str], str]] = {
    "pirate": lambda answer: f"Arr, that be {answer}, matey!",
    "json": lambda answer: f'{{"answer": "{answer}"}}',
}
NEW_QUESTIONS = ["What is the capital of Italy?", "Which is the largest planet?"]


def train(style: Callable[[str], str], folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    chats = [
        [SYSTEM, {"role": "user", "content": q}, {"role": "assistant", "content": style(answer)}]
        for q, answer in FACTS.items()
    ]
    for epoch in range(EPOCHS):
        for first in range(0, len(chats), BATCH):
            batch = tokenizer.apply_chat_template(
                chats[first : first + BATCH], padding=True, return_tensors="pt"
            )
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = model(**batch, labels=labels).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        print(f"{folder.name}: epoch {epoch + 1} of {EPOCHS}, loss {loss.item():.2f}")
    model.save_pretrained(folder)


@contextmanager
def serve(adapters: list[str]) -> Iterator[OpenAI]:
    flags = ["--quantization", "int4", "--port", "0", "--lora-paths", *adapters]
    command = [sys.executable, "-m", "playhead", "serve", MODEL, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="")
                if line.startswith("Ready"):
                    yield OpenAI(base_url=line.split()[1], api_key="unused")
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for name, style in STYLES.items():
            train(style, Path(root, name))
        with serve([f"{name}={Path(root, name)}" for name in STYLES]) as client:
            for question in NEW_QUESTIONS:
                print(f"\n{question}")
                for name in (MODEL, *STYLES):
                    reply = client.chat.completions.create(
                        model=name,
                        messages=[SYSTEM, {"role": "user", "content": question}],
                        temperature=0,
                        max_tokens=30,
                    )
                    label = "base" if name == MODEL else name
                    print(f"  {label:<8}{reply.choices[0].message.content}")


if __name__ == "__main__":
    main()
