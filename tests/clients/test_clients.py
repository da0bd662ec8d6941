"""Other projects' clients, unmodified from PyPI. `make test-clients` runs these."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.checkpoints import SMOLLM2, random_ids
from tests.support.disaggregation import address_in, launched_pair, scraped
from tests.support.engines import wait_until
from tests.support.servers import Server, launched

QUIET = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1", "NO_PROXY": "*"}
FACTS = [
    ("The capital of France is", "Paris", "Rome", "Madrid"),
    ("Water freezes at zero degrees", "Celsius", "north", "below"),
    ("The opposite of hot is", "cold", "warm", "red"),
    ("A spider has this many legs:", "eight", "six", "four"),
    ("The largest planet is", "Jupiter", "the Earth", "Mercury"),
    ("Seven times eight is", "56", "54", "64"),
    ("The author of Faust is", "Goethe", "Shakespeare", "Dante"),
    ("The chemical symbol of tin is", "Sn", "Ti", "Tn"),
]
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
    "say": {
        "output_type": "generate_until",
        "doc_to_target": "{{options[0]}}",
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{options[0]}}",
    },
}


@pytest.fixture(scope="module")
def smol():
    with launched(SMOLLM2, "--dtype", "float32", "--kv-cache-dtype", "float32") as server:
        yield server


@pytest.fixture
def tool(request):
    return lambda name: Path(request.config.getoption("clients")).absolute() / "bin" / name


def run(folder, *command):
    env = os.environ | QUIET | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    done = subprocess.run([*map(str, command)], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]


def test_lm_eval_scores_as_it_does_with_transformers(smol, tool, tmp_path):
    rows = [json.dumps({"question": question, "options": options}) for question, *options in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    def evaluate(model, arguments):
        flags = [
            "--tasks",
            ",".join(TASKS),
            "--include_path",
            ".",
            "--batch_size",
            4,
            "--device",
            "cpu",
        ]
        run(
            tmp_path,
            tool("lm_eval"),
            "--model",
            model,
            "--model_args",
            arguments,
            *flags,
            "--log_samples",
            "--output_path",
            model,
        )
        [results], found = (tmp_path / model).rglob("results_*.json"), {}
        for name in TASKS:
            [samples] = (tmp_path / model).rglob(f"samples_{name}_*.jsonl")
            found[name] = [
                json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()
            ]
        return json.loads(results.read_text())["results"], found

    ours, our_samples = evaluate(
        "local-completions", f"model={SMOLLM2},base_url={smol.url}/v1/completions"
    )
    theirs, their_samples = evaluate("hf", f"pretrained={SMOLLM2},dtype=float32")
    print(ours, theirs, sep="\n")
    for name in TASKS:
        for score, value in theirs[name].items():
            assert ours[name][score] == (
                value if isinstance(value, str) else pytest.approx(value, rel=1e-4)
            )
    assert ours["pick"]["acc,none"] > 0
    assert our_samples["say"] == their_samples["say"]
    for mine, expected in zip(our_samples["pick"], their_samples["pick"], strict=True):
        assert [float(score) for score, _ in mine] == pytest.approx(
            [float(score) for score, _ in expected], abs=1e-3
        )
        assert [greedy for _, greedy in mine] == [greedy for _, greedy in expected]

    native, samples = evaluate("sglang-generate", f"model={SMOLLM2},base_url={smol.url}/generate")
    assert (native, samples["say"]) == (ours, our_samples["say"])
    for mine, expected in zip(samples["pick"], our_samples["pick"], strict=True):
        # This client's `is_greedy` is inverted, whichever server it asks.
        assert [score for score, _ in mine] == [score for score, _ in expected]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_every_request(smol, tool, tmp_path, route):
    run(
        tmp_path,
        *(tool("guidellm"), "run", "--disable-progress", "--output", "kind=json,path=report.json"),
        *("--backend", f"kind=openai_http,target={smol.url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=12"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (12, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 16


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def sglang_router(tool, *flags):
    """Yields a router, once it has found its two workers healthy."""

    def workers():
        with suppress(httpx.TransportError):
            return sum(each["is_healthy"] for each in router.http.get("/workers").json()["workers"])

    port = free_port()
    command = [tool("python"), "-m", "sglang_router.launch_router", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with subprocess.Popen(command, env=os.environ | QUIET) as process:
        try:
            router = Server(f"http://127.0.0.1:{port}")
            wait_until(lambda: workers() == 2, 120)
            yield router
        finally:
            process.kill()


def test_sglang_router_spreads_requests_over_two_servers(smol, tool):
    def replies(server):
        chat = {"model": SMOLLM2, "messages": [{"role": "user", "content": "Name a city."}]}
        chat |= {"temperature": 0, "max_tokens": 12}
        create = server.client.chat.completions.create
        native = {"text": "Roses are", "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
        return [
            create(**chat).choices[0].message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in create(**chat, stream=True)),
            create(**chat, extra_body={"regex": "Rome|Oslo"}).choices[0].message.content,
            server.client.completions.create(model=SMOLLM2, prompt="a", seed=1).choices[0].text,
            server.post("/generate", **native).json()["text"],
            server.events("/generate", **native)[-1]["text"],
        ]

    def served(server):
        return (
            server.http.get("/metrics")
            .text.split("\nplayhead_generation_tokens_total ")[1]
            .split()[0]
        )

    with ExitStack() as stack:
        other = stack.enter_context(launched(SMOLLM2, "--kv-cache-dtype", "float32"))
        workers = "--policy", "round_robin", "--worker-urls", smol.url, other.url
        router, expected = stack.enter_context(sglang_router(tool, *workers)), replies(smol)
        before = [served(smol), served(other)]
        assert replies(router) == expected
        assert before[0] != served(smol)
        assert before[1] != served(other)
        loads = router.http.get("/get_loads").json()["workers"]
        assert [each["load"] for each in loads] == [0, 0]
        assert router.post("/flush_cache").json()["workers_flushed"] == 2


def test_sglang_router_splits_prefill_from_decode(tiny, tool):
    def replies(server, seed):
        ids, text = [random_ids(70, seed + i) for i in range(4)], f"{seed} the quick fox " * 9
        params = {"sampling_seed": 1, "max_new_tokens": 6}
        native = {"sampling_params": params, "return_logprob": True, "top_logprobs_num": 2}
        fields = {"model": "tiny", "seed": 1, "max_tokens": 6}
        chat = {"messages": [{"role": "user", "content": text}], "logprobs": True, **fields}
        generated = [
            server.post("/generate", input_ids=ids[0], **native).json(),
            server.post("/generate", input_ids=ids[1], logprob_start_len=40, **native).json(),
            *server.post("/generate", input_ids=ids[2:], **native).json(),
            server.events("/generate", text=f"a {text}", **native)[-1],
        ]
        for each in generated:
            del each["meta_info"]["id"], each["meta_info"]["e2e_latency"]
        whole = [
            server.post("/v1/chat/completions", **chat, n=2).json(),
            server.post("/v1/completions", prompt=[f"b {text}", f"c {text}"], **fields).json(),
        ]
        streamed = [each["choices"] for each in server.events("/v1/chat/completions", **chat)]
        return generated, [(each["choices"], each["usage"]) for each in whole], streamed

    flags = tiny, "--served-model-name=tiny", "--max-total-tokens=4096"
    with ExitStack() as stack:
        prefill, decode = stack.enter_context(launched_pair(*flags))
        port = address_in(prefill.log).split(":")[1]
        workers = "--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url
        router = stack.enter_context(sglang_router(tool, *workers))
        routed = replies(router, 0)
        assert scraped(decode, "disaggregation_transfers_total", outcome="done") == 8
        assert scraped(prefill, "step_tokens_total") > 3 * scraped(decode, "step_tokens_total")
        assert routed == replies(stack.enter_context(launched(*flags)), 0)
        for path in ("/health_generate", "/get_server_info", "/get_model_info", "/v1/models"):
            assert router.http.get(path).is_success
        assert router.post("/v1/completions", model="none", prompt="a").status_code == 404
