"""Launch scripts that were written for SGLang and vLLM."""

import json
import shlex
import shutil
import ssl
import subprocess
import sys

import httpx
import pytest

from playhead import ModelError, SamplingParams
from playhead.cli import foreign, translate
from playhead.cli.flags import read_settings
from playhead.cli.generate import _describe_run
from playhead.cli.main import main, parse
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, save_tokenizer
from tests.support.engines import open_engine
from tests.support.servers import launched


def settings_of(line):
    return read_settings(parse(["serve", *shlex.split(line)]))


def test_the_launch_line_of_the_issue_starts_and_serves_its_adapter(awq, tmp_path):
    adapter = save_adapter(tmp_path / "checkpoint-1550", awq.plain)
    line = (
        f"--model-path {awq.folder} --port 2015 --host 127.0.0.1 --trust-remote-code "
        "--tensor-parallel-size 1 --quantization awq --attention-backend flashinfer "
        f"--lora-paths role={adapter}"
    )
    program = [sys.executable, "-m", "playhead.launch_server"]
    with launched(*line.split(), program=program) as server:
        request = {"text": "a", "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
        base, role = (
            server.post("/generate", **request, lora_path=name).json() for name in (None, "role")
        )
    with open_engine(awq.folder) as engine:
        engine.load_adapter("role", adapter)
        expected = engine.generate("a", SamplingParams(temperature=0, max_tokens=8), adapter="role")
    assert base["output_ids"] != role["output_ids"] == expected.choices[0].token_ids
    notices = [line.split()[1] for line in server.log.splitlines() if line.startswith("Notice")]
    assert {"--trust-remote-code", "--attention-backend"} <= set(notices)


def test_vllms_spellings_give_the_same_settings_as_sglangs():
    vllm = """--trust-remote-code m --max_model_len=8K --max-num-seqs 7 --dtype half -tp 1 --seed 3
        --no-enable-prefix-caching --no-enforce-eager --block-size 32 -O3 -cc.mode=3 --tokenizer t
        --speculative-config.method ngram --speculative-config.num_speculative_tokens 4
        --generation-config vllm --enable-auto-tool-choice --tool-call-parser hermes
        --kv-cache-dtype bfloat16"""
    sglang = """--model-path m --context-length 8192 --max-running-requests 7 --dtype float16 --tp 1
        --random-seed 3 --disable-radix-cache --chunked-prefill-size -1 --tokenizer-path t
        --speculative-algorithm NGRAM --speculative-num-steps 4 --sampling-defaults openai
        --tool-call-parser hermes --kv-cache-dtype bf16"""
    assert settings_of(vllm) == settings_of(sglang) != settings_of("m")
    assert parse(["serve", *shlex.split(vllm)]).model == "m"


@pytest.mark.parametrize(
    ("flags", "ranks", "replicas"),
    [
        ("--tp 8 --dp 4 --enable-dp-attention", 8, 1),
        ("-tp 2 -dp 4 -ep", 8, 1),
        ("--data-parallel-size 8 --enable-expert-parallel", 8, 1),
        ("-tp 2 -dp 4 --no-enable-expert-parallel", 2, 4),
    ],
)
def test_a_split_model_takes_as_many_devices_as_in_the_other_engine(flags, ranks, replicas):
    args = parse(["serve", "m", *flags.split()])
    assert (read_settings(args).tp_size, args.dp_size) == (ranks, replicas)


@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        ("--tp 8 --ep 4", 4),
        ("--tp 8 --expert-parallel-size 8", 8),
        ("--tp 4 --enable-ep-moe", 4),
        ("-tp 4 -pp 2 --enable-expert-parallel", 4),
        ("-tp 2 -dp 4 -ep", 8),
        ("--enable-expert-parallel", 1),
        ("--ep-size 8", 1),
        ("--tp 2 --ep 8", 2),
    ],
)
def test_each_spelling_of_expert_parallelism_sets_its_size(flags, groups):
    assert settings_of(f"m {flags}").ep_size == groups


def test_a_half_done_file_keeps_its_ids_now_that_expert_parallelism_applies():
    """They hash the flags that were given, and the switch was once ignored."""
    argv = ["generate", "m", "--input", "in.jsonl", "--output", "out.jsonl"]
    plain, switched = (_describe_run(parse(argv + more), "m", {}) for more in ([], ["-ep"]))
    assert plain == switched


def test_the_content_format_reaches_the_settings():
    assert (
        settings_of("m --chat-template-content-format string").chat_template_content_format
        == "string"
    )


def test_a_value_after_an_equals_sign_is_the_flags_only_one():
    args = parse(["serve", "--api-key=k", "m", "--served-model-name=x"])
    assert (args.model, args.api_key, args.served_model_name) == ("m", ["k"], ["x"])


def test_an_adapter_outside_the_target_modules_is_refused(tiny, tmp_path):
    with open_engine(tiny, lora_target_modules=["qkv_proj"]) as engine:
        engine.load_adapter("a", save_adapter(tmp_path / "a", tiny, target_modules=["v_proj"]))
        with pytest.raises(ModelError, match="--lora-target-modules"):
            engine.load_adapter("b", save_adapter(tmp_path / "b", tiny))


def test_the_table_names_each_flag_once_and_none_of_ours(capsys):
    foreign_names = [flag for flag, _ in translate._rules()]
    foreign_names += [name for names in foreign.ALIASES.values() for name in names.split()]
    assert len(set(foreign_names)) == len(foreign_names)
    with pytest.raises(SystemExit):
        parse(["serve", "--help-all"])
    own = {word for line in capsys.readouterr().out.splitlines() for word in line.split()[:1]}
    assert own & set(foreign_names) == {"--dp-size", "--api-server-count"}  # Only serve has them.
    assert set(foreign.ALIASES) - own - set(foreign_names) == {
        "--enable-expert-parallel"
    }  # Hidden.
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    assert len(capsys.readouterr().out.splitlines()) < 60


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-runing-requests 4", "did you mean --max-running-requests?"),
        ("--max-model-length 4", "did you mean --max-model-len?"),
        ("--zzz", "no such flag; see --help"),
        ("--hf-overrides [1]", "must be a JSON object"),
        ("--rope-theta 1e6", "to --hf-overrides"),
        ("--load-format pt", "only safetensors"),
        ("--allow-auto-truncate", "gets 400"),
        ("--attention-backend", "needs a value"),
        ("--mem-fraction-static 1.5", "at most 1"),
        ("--mem-fraction-static 0.0000001", "no room for a cache"),
        ("--tool-call-parser nonesuch", "must be one of auto, hermes"),
        ("--chat-template absent.jinja", "absent.jinja is missing"),
        ("--ssl-certfile absent.pem", "--ssl-certfile"),
        ("--share", "did you mean --share-cache-across-keys?"),
        ("--enforce-eager=maybe", "is a switch"),
        ("--download-dir", "needs a value"),
        ("--allow-credentials", "needs --allowed-origins"),
        ("--abort-on-priority-when-disabled", "is not supported"),
        ("--enable-priority-scheduling --scheduling-policy priority", "give one of them"),
        ("--headless", "not supported on node 0"),
        ("--grammar-backend none", "is not supported"),
        ("--enable-deterministic-inference --backend torch", "by the torch backend"),
        ("--structured-outputs-config.disable_any_whitespace true", "is not supported"),
        ("-sc.method medusa", "'medusa' is not supported"),
        ("-sc.method ngram -sc.rejection_sample_method synthetic", "'synthetic' is not supported"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_in_one_line(
    tiny, capsys, monkeypatch, flags, words
):
    monkeypatch.setattr("playhead.cli.serving.start_logging", lambda *levels: None)
    assert main(["serve", str(tiny), "--port", "0", *shlex.split(flags)]) == 1
    assert words in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-running 3 --mem-frac 0.5", "--max-running-requests 3 --mem-fraction-static 0.5"),
        ("--tensor-parallel 2 --enforce --trust-remote", "--tp-size 2 --disable-cuda-graph"),
        (
            "--quantization None --speculative-algorithm none --kv-cache-dtype fp32",
            "--kv-cache-dtype float32",
        ),
        (
            "-tp 2 -n 2 -r 1 --master-addr head",
            "--tp-size 2 --nnodes 2 --node-rank 1 --dist-init-addr head:29501",
        ),
        (
            "--speculative-model [ngram] --ngram-prompt-lookup-max 4",
            "--speculative-algorithm NGRAM --speculative-ngram-max-match-window-size 4",
        ),
        (
            "--spec-method mtp --spec-tokens 2",
            "--speculative-algorithm NEXTN --speculative-num-steps 2",
        ),
        (
            """-sc '{"model": "d", "num-speculative-tokens": "3", "draft_tensor_parallel_size": 1,
                "max_model_len": 2048, "enforce_eager": true, "revision": "main"}'""",
            "--speculative-algorithm STANDALONE --speculative-draft-model-path d "
            "--speculative-num-steps 3",
        ),
        ("--enable-reasoning", "--reasoning-parser auto"),
        ("--kv-offloading-size 8.5 --kv-offloading-backend native", "--hicache-size 8.5"),
        (
            "--hicache-storage-backend file --hicache-dir d --hicache-write-policy write_back",
            "--hicache-dir d",
        ),
        ("--reasoning-parser qwen3 --enable-reasoning", "--reasoning-parser qwen3"),
        (
            "--structured-outputs-config.reasoning_parser qwen3 "
            "--structured-outputs-config.backend auto",
            "--reasoning-parser qwen3",
        ),
        ("--language-model-only", "--max-audio-seconds 0 --max-images 0"),
        (
            "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.audio 0",
            "--max-audio-seconds 0 --max-images 0",
        ),
        ("--limit-mm-per-prompt image=4,audio=10", "--max-images 4"),
        ("-tp 4 -dcp 2", "--tp-size 4 --decode-context-parallel-size 2"),
        ("--tp 2 --dcp-size 2 --dcp-comm-backend a2a", "-tp 2 --decode-context-parallel-size 2"),
        ("--max-logprobs 1000", "--max-logprobs 20"),
        ("--max-logprobs -1", "--max-logprobs 20"),
        # The last of a switch and its opposite wins.
        ("--trust-special-tokens --no-trust-special-tokens --enforce-eager --no-enforce-eager", ""),
        ("--no-enable-prefix-caching --enable-prefix-caching --enforce-eager=false", ""),
        (
            "--no-enforce-eager --enforce-eager --enable-prefix-caching=False",
            "--disable-cuda-graph --disable-radix-cache",
        ),
    ],
)
def test_another_spelling_means_what_it_does_in_its_engine(theirs, ours):
    assert settings_of(f"m {theirs}") == settings_of(f"m {ours}")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--enable-sleep-mode", "--enable-sleep-mode is not supported, and is ignored"),
        ("--enable-log-requests", "is not supported, and is ignored"),
        ("--ep-num-redundant-experts 2", "experts 2 is not supported, and is ignored"),
        ("--ep-num-redundant-experts 0", "experts 0 is not needed"),
        ("--schedule-policy lpm", "--schedule-policy lpm is not supported, and is ignored"),
        ("--schedule-policy fcfs", "is not needed"),
        ("--swap-space 4", "is not supported, and is ignored"),
        ("--stream-interval 8", "is not supported, and is ignored"),
        ("--chat-template-content-format openai", "a template that reads parts gets them"),
        ("-tp 2 -n 2 -r 1 --master-addr head --headless", "--headless is not needed"),
        ("--no-enable-lora", "is not supported, and is ignored: it is always on"),
        ("--no-enable-sleep-mode", "is not needed"),
        ("--max-logprobs 21", "--max-logprobs 21 is not supported"),
        ("--speculative-algorithm EAGLE --speculative-eagle-topk 4", "drafts are a chain"),
        ("-sc.method ngram -sc.max_model_len 9", "max_model_len is not needed"),
        ("--gpu 1", "--gpu is read as --gpu-memory-utilization"),
    ],
)
def test_a_flag_that_is_passed_over_gets_one_true_notice(capsys, flags, said):
    settings_of(f"m {flags}")
    [notice] = capsys.readouterr().err.splitlines()
    assert said in notice


def test_a_revision_gets_a_notice_only_with_a_folder(tmp_path, capsys):
    settings_of("owner/model --revision v2")
    assert not capsys.readouterr().err
    settings_of(f"{tmp_path} --revision v2")
    assert "--revision is ignored" in capsys.readouterr().err


def test_the_flags_for_logprobs_and_for_the_request_log_apply(tiny):
    with launched(
        tiny, "--max-logprobs", 0, "--disable-uvicorn-access-log", level="info"
    ) as server:
        asked = [server.post("/v1/completions", prompt="a", logprobs=count) for count in (0, 1)]
        server.process.terminate()
        assert "POST" not in server.process.stderr.read()
    assert [response.status_code for response in asked] == [200, 400]


def test_no_error_shows_a_key(tmp_path, capsys):
    (broken := tmp_path / "a.yaml").write_text("api-key: secret: x")
    for arguments in (
        ["serve", "--api-key", "one", "secret"],
        ["serve", "--config", str(broken)],
        ["bench", "127.0.0.1:1", "--apikey=secret"],
        ["bench", "a=127.0.0.1:1", "b=127.0.0.1:1", "--api-key", "secret"],
    ):
        assert main(arguments) == 1
        assert "secret" not in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--mem-fraction-static", "--gpu-memory-utilization"])
def test_a_share_of_the_memory_bounds_the_cache(tiny, capsys, flag):
    main(["plan", str(tiny), "--device", "cuda", "--device-memory", "8GiB", flag, "0.3", "--json"])
    memory = json.loads(capsys.readouterr().out)["memory"]
    held = memory["weights"] + memory["cache"] if "static" in flag else memory["total"]
    assert held == pytest.approx(0.3 * (8 << 30), rel=1e-4)


def test_the_flags_for_text_and_for_seeds_apply(folder, tmp_path):
    save_tokenizer(tmp_path / "other", template="{{ messages[0].content }}")
    (folder / "tokenizer.json").unlink()
    (template := tmp_path / "t.jinja").write_text("\ufeffthe {{ messages[0].content }}")
    edit_json(folder / "generation_config.json", do_sample=False)
    common, replies = {"tokenizer_path": str(tmp_path / "other"), "random_seed": 4}, []
    for more in ({}, {"chat_template": str(template)}, *[{"sampling_defaults": "openai"}] * 2):
        with open_engine(folder, **common, **more) as engine:
            replies.append(
                engine.chat([{"role": "user", "content": "fox"}], SamplingParams(max_tokens=9))
            )
            encode = engine.core.served_model.tokenizer.encode
    assert [reply.prompt_ids for reply in replies[:2]] == [
        encode("fox", False),
        encode("the fox", False),
    ]
    assert replies[0] != replies[2] == replies[3]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("front_ends", [0, 1])
def test_https_and_default_template_variables(tiny, tmp_path, front_ends):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    flags = ["--chat-template", "{{ word }}", "--default-chat-template-kwargs", '{"word": "fox"}']
    flags += ["--api-server-count", front_ends]
    with launched(tiny, "--ssl-certfile", certificate, "--ssl-keyfile", key, *flags) as server:
        trust = ssl.create_default_context(cafile=certificate)
        chat, plain = (
            httpx.post(f"{server.url}/tokenize", json=body, verify=trust).json()["tokens"]
            for body in ({"messages": [{"role": "user", "content": "a"}]}, {"prompt": "fox"})
        )
    assert (server.url[:6], chat) == ("https:", plain[1:])
