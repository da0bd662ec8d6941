"""Launch scripts that were written for SGLang and vLLM."""

import json
import shlex
import shutil
import ssl
import subprocess
import sys

import httpx
import pytest

from playhead import ModelError, SamplingParams, Settings, SettingsError
from playhead.cli import foreign, translate
from playhead.cli.flags import read_settings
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
        --generation-config vllm --enable-auto-tool-choice --tool-call-parser hermes"""
    sglang = """--model-path m --context-length 8192 --max-running-requests 7 --dtype float16 --tp 1
        --random-seed 3 --disable-radix-cache --chunked-prefill-size -1 --tokenizer-path t
        --speculative-algorithm NGRAM --speculative-num-steps 4 --sampling-defaults openai
        --tool-call-parser hermes --kv-cache-dtype bf16"""
    assert settings_of(vllm) == settings_of(sglang) != settings_of("m")
    assert parse(["serve", *shlex.split(vllm)]).model == "m"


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
    assert own & set(foreign_names) == {"--dp-size"}  # Only serve has it.
    assert set(foreign.ALIASES) <= own | set(foreign_names)
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    assert len(capsys.readouterr().out.splitlines()) < 60


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-runing-requests 4", "did you mean --max-running-requests?"),
        ("--max-model-length 4", "did you mean --max-model-len?"),
        ("--zzz", "no such flag; see --help"),
        ('--hf-overrides {\\"a\\":1}', "edit config.json"),
        ("--hf-overrides.rope_theta {}", "edit config.json"),
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size 2 is not supported"),
        ("--load-format pt", "only safetensors"),
        ("--allow-auto-truncate", "gets 400"),
        ("--attention-backend", "needs a value"),
        ("--mem-fraction-static 1.5", "at most 1"),
        ("--mem-fraction-static 0.0000001", "no room for a cache"),
        ("--tool-call-parser pythonic", "must be one of auto, hermes"),
        ("--chat-template absent.jinja", "absent.jinja is missing"),
        ("--ssl-certfile absent.pem", "--ssl-certfile"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_in_one_line(
    tiny, capsys, monkeypatch, flags, words
):
    monkeypatch.setattr("playhead.cli.serving._start_logging", len)
    assert main(["serve", str(tiny), "--port", "0", *shlex.split(flags)]) == 1
    assert words in capsys.readouterr().err.splitlines()[-1]


CONFIG = """# A comment.
model: from-file
max_model_len: 512
max-num-seqs: 3
enable-prefix-caching: false
enforce-eager: false
trust-remote-code: true
served-model-name: [a, b]
lora-modules:
  - {name: x, path: ./x}
speculative-config: {method: ngram}
api-key: [0123]
revision:
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (file := tmp_path / "a.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    args = parse(["serve", "--config", str(file)])
    expected = {
        "max_running_requests": 3,
        "max_queued_requests": 1024,
        "speculative_algorithm": "NGRAM",
    }
    assert read_settings(args) == Settings(context_length=512, disable_radix_cache=True, **expected)
    assert (args.model_path, args.served_model_name, args.api_key) == (
        "from-file",
        ["a", "b"],
        ["0123"],
    )
    assert [*map(json.loads, args.lora_paths)] == [{"name": "x", "path": "./x"}]

    args = parse(
        ["serve", "mine", "--context-length", "99", "--enable-prefix-caching", f"--config={file}"]
    )
    assert read_settings(args) == Settings(context_length=99, **expected)
    assert (args.model, args.model_path) == ("mine", None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("- a", "must map flags"),
        ("a: [", "while parsing"),
        ("api-key:", "is empty"),
        ("prot: 1", "did you mean --port"),
        ("enforce-egaer: false", "did you mean --enforce-eager"),
        ("port: 1\nport: 2", "twice"),
        ("a: &a [1]\nb: [*a, *a]", "alias"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, content, words):
    (file := tmp_path / "a.yaml").write_text(content)
    with pytest.raises(SettingsError, match=words):
        parse(["serve", "--config", str(file)])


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
            encode = engine.loaded.served.tokenizer.encode
    assert [reply.prompt_ids for reply in replies[:2]] == [
        encode("fox", False),
        encode("the fox", False),
    ]
    assert replies[0] != replies[2] == replies[3]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_and_default_template_variables(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    flags = ["--chat-template", "{{ word }}", "--default-chat-template-kwargs", '{"word": "fox"}']
    with launched(tiny, "--ssl-certfile", certificate, "--ssl-keyfile", key, *flags) as server:
        trust = ssl.create_default_context(cafile=certificate)
        chat, plain = (
            httpx.post(f"{server.url}/tokenize", json=body, verify=trust).json()["tokens"]
            for body in ({"messages": [{"role": "user", "content": "a"}]}, {"prompt": "fox"})
        )
    assert (server.url[:6], chat) == ("https:", plain[1:])
