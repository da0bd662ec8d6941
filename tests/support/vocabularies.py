"""Small tokenizers, laid out in the ways that the served families lay theirs out."""

import json
from types import SimpleNamespace

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from playhead import Settings
from playhead.checkpoint.config import Config
from playhead.checkpoint.locate import open_folder
from playhead.frontend.served_model import read_served_model

BYTE_LEVEL = ("byte-level", "split")
SENTENCEPIECE = ("prepend", "metaspace", "gemma")
LAYOUTS = (*BYTE_LEVEL, *SENTENCEPIECE, "unigram")
SPECIAL = ["<unk>", "<s>", "</s>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LETTERS = [*map(chr, range(0x21, 0x7F)), "▁", "é"]
# The last merges make </s> of plain text, as they can in a vocabulary that has it.
_MERGES = [("_", "a"), ("a", "b"), ("_", "_"), ("_", "1"), ("1", "2"), ("'", "s")]
_MERGES += [("<", "/"), ("s", ">"), ("</", "s>")]


def served(name, **settings):
    """A folder's text side, with no model."""
    graph = SimpleNamespace(vocab=10**6, largest_vocab=10**6)
    return read_served_model(
        open_folder(str(name)), Config({}, "test"), graph, Settings(**settings)
    )


def _bpe(alphabet, space, **options):
    merges = [tuple(each.replace("_", space) for each in pair) for pair in _MERGES]
    pieces = dict.fromkeys([*SPECIAL, *alphabet, *map("".join, merges)])
    return Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, **options))


def pipeline(layout):
    """Has `SPECIAL` in its vocabulary, and no added tokens yet."""
    if layout in BYTE_LEVEL:
        tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=layout != "split")
        if layout == "split":
            words = pre_tokenizers.Split(Regex(r"\d{1,3}| ?[^\s\d]+|\s+"), "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, tokenizer.pre_tokenizer])
        return tokenizer
    if layout == "unigram":
        pieces = [(piece, -5.0) for piece in [*_LETTERS, "▁a", "▁▁", "\n"]]
        tokenizer = Tokenizer(models.Unigram([(piece, 0.0) for piece in SPECIAL] + pieces, 0))
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        return tokenizer
    tokenizer = _bpe(_BYTES + _LETTERS, "▁", byte_fallback=True, unk_token="<unk>")
    spaces = normalizers.Replace(" ", "▁")
    if layout == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] * (layout == "prepend")
        tokenizer.normalizer = normalizers.Sequence([*prepend, spaces])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(left=1)] * (layout != "gemma"))
    return tokenizer


def save_files(folder, tokenizer, model_type=None, **config):
    """Writes the files by hand, since Transformers would rewrite the pipeline as it saves."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def save_chat_tokenizer(folder, template, layout="split", special=(), plain=(), **flags):
    tokenizer = pipeline(layout)
    flags = {"normalized": False} | flags
    tokenizer.add_tokens([AddedToken(text, special=True, **flags) for text in [*SPECIAL, *special]])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return save_files(
        folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", chat_template=template
    )
