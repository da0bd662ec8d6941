"""The flags that are made from `Settings`."""

import pytest

from playhead import Settings, SettingsError, options
from playhead.cli.flags import read_settings
from playhead.cli.main import parse

OPTIONS = options.options_of(Settings)
# What lets any one setting leave its default: the rules that join several.
COMPANIONS = {
    "hicache_disk_size": {"hicache_dir": "cache"},
    "disaggregation_peers": {"disaggregation_mode": "decode"},
    "ep_size": {"tp_size": 2},
    "decode_context_parallel_size": {"tp_size": 2},
    "nnodes": {"tp_size": 256, "dist_init_addr": "head:1"},
    "node_rank": {"tp_size": 256, "nnodes": 256, "dist_init_addr": "head:1"},
}


def example(kind):
    """Returns the words of a command line, and the value that they stand for."""
    match kind:
        case options.Switch():
            return [], True
        case options.Choice(words):
            return [words[-1]], words[-1]
        case options.Text():
            return ["NGRAM"], "NGRAM"
        case options.Bytes():
            return ["2GiB"], 2 << 30
        case options.Tokens():
            return ["2K"], 2048
        case options.Integer(least, _):
            return [str(least + 1)], least + 1
        case options.Fraction() | options.Seconds() | options.Amount():
            return ["0.5"], 0.5
        case options.Sizes():
            return ["2", "4"], (2, 4)
        case options.JsonObject():
            return ['{"a": 1}'], {"a": 1}
        case options.Names():
            return ["a", "b"], ("a", "b")
    raise AssertionError(kind)


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_each_setting_is_set_by_the_flag_of_its_name(option):
    words, value = example(option.kind)
    others = {"max_queued_requests": 7, **COMPANIONS.get(option.name, {})}
    flags = [f"--{name}={given}" for name, given in others.items()]
    settings = read_settings(parse(["serve", "m", *flags, option.flag, *words]))
    assert value != option.default
    assert settings == Settings(**others | {option.name: value})


def test_only_the_server_limits_the_queue_by_default():
    assert read_settings(parse(["chat", "m"])) == Settings()
    assert read_settings(parse(["serve", "m"])) == Settings(max_queued_requests=1024)


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("threads", 0, "from 1 to 1024"),
        ("threads", True, "from 1 to 1024"),
        ("tp_size", None, "from 1 to 256"),
        ("dtype", "int8", "one of auto, bfloat16, float16, float32"),
        ("mem_fraction_static", 0, "above 0 and at most 1"),
        ("watchdog_timeout", 0, "above 0"),
        ("max_audio_seconds", float("nan"), "from 0 to 16384"),
        ("cuda_graph_bs", 4, "a list of sizes"),
        ("cuda_graph_bs", [4, 0], "from 1 to 16384"),
        ("lora_target_modules", "q_proj", "a list of names"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_under_its_flag(name, value, wanted):
    with pytest.raises(SettingsError, match=f"^--{name.replace('_', '-')} .*: must be {wanted}"):
        Settings(**{name: value})


def test_help_shows_the_usual_settings_and_help_all_every_one(capsys):
    shown = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            parse(["serve", flag])
        lines = capsys.readouterr().out.splitlines()
        shown.append({line.split()[0] for line in lines if line.startswith("  --")})
    for option in OPTIONS:
        assert (option.flag in shown[0], option.flag in shown[1]) == (option.usual, True)
