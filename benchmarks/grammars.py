"""What a JSON schema costs each token, against the same requests without one."""

import time
from statistics import median

from launch import MODEL

from playhead import Engine, SamplingParams, Settings

RUNS, TOKENS = 5, 64
PERSON = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
SCHEMA = {
    "type": "array",
    "minItems": 99,
    "items": {**PERSON, "type": "object", "required": ["name", "age"]},
}


def seconds(engine: Engine, clients: int, schema: dict[str, object] | None) -> float:
    params = SamplingParams(
        max_tokens=TOKENS, n=clients, seed=1, ignore_eos=True, json_schema=schema
    )
    started = time.perf_counter()
    engine.generate("People, in JSON:", params)
    return time.perf_counter() - started


def main() -> None:
    for quantization in ("auto", "int4"):
        with Engine(MODEL, Settings(quantization=quantization)) as engine:
            seconds(engine, 2, SCHEMA)
            for clients in (1, 16):
                shares = [
                    seconds(engine, clients, None) / seconds(engine, clients, SCHEMA)
                    for _ in range(RUNS)
                ]
                spread = f"{min(shares):.0%} to {max(shares):.0%}"
                print(f"{quantization}, {clients} at once: {median(shares):.0%} as fast ({spread})")


if __name__ == "__main__":
    main()
