"""A tiny granite-speech that Transformers writes, clips for it, and the reference."""

import base64
import copy
import io
import shutil
import warnings
from types import SimpleNamespace

import av
import numpy as np
import peft
import soundfile
import torch
import transformers
from tokenizers import Tokenizer
from transformers import audio_utils

from tests.support.adapters import save_adapter
from tests.support.checkpoints import SIZES, byte_level_tokenizer, randomise, save_tokenizer

MARK, MARK_ID = "<|audio|>", 320
KIND = transformers.GraniteSpeechForConditionalGeneration
TEXT = {**SIZES, "model_type": "granite", "embedding_multiplier": 6.0, "logits_scaling": 0.7}
TEXT |= {"residual_multiplier": 0.6, "attention_multiplier": 0.2, "head_dim": 12}
ENCODER = {"num_layers": 2, "hidden_dim": 32, "num_heads": 2, "context_size": 20, "output_dim": 9}
PROJECTOR = {"model_type": "blip_2_qformer", "hidden_size": 32, "encoder_hidden_size": 32}
PROJECTOR |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 40}
PROJECTOR |= {"cross_attention_frequency": 1, "use_qformer_text_input": False}
IN_THE_TEXT = r".*language_model.*\.(q|v)_proj"


def load_plain(folder):
    return KIND.from_pretrained(folder / "plain", dtype=torch.float32).eval()


def save_speech(folder):
    """`model` is the checkpoint, made of `plain` and `own`. `named` is a second adapter."""
    parts = {"text_config": TEXT, "encoder_config": ENCODER, "projector_config": PROJECTOR}
    model = randomise(
        KIND(transformers.GraniteSpeechConfig(**copy.deepcopy(parts), audio_token_index=MARK_ID))
    )
    model.model.projector.qformer.encoder.layer[0].crossattention.output.dense.weight.data *= 4
    model.model.encoder.input_linear.weight.data *= 4  # So that the clip matters.
    for name, buffer in model.named_buffers():
        if "running_" in name:
            buffer.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(1))
    model.to(torch.bfloat16).save_pretrained(folder / "plain")
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([MARK])
    assert tokenizer.token_to_id(MARK) == MARK_ID
    save_tokenizer(folder / "plain", tokenizer)
    save_adapter(folder / "own", load_plain(folder), target_modules=IN_THE_TEXT)
    named = r".*language_model.*\.(q|down)_proj"
    save_adapter(folder / "named", load_plain(folder), 1, target_modules=named, r=3, use_dora=True)
    shutil.copytree(folder / "plain", folder / "model")
    for file in (folder / "own").glob("adapter_*"):
        shutil.copy(file, folder / "model")
    return folder


def tone(seed, seconds=0.8, rate=16000):
    """Notes that come and go, the same at any rate."""
    chance, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    notes = chance.uniform((100, 1), (3000, 9), (12, 2))
    waves = [np.sin(2 * np.pi * pitch * time) * np.sin(beat * time) ** 2 for pitch, beat in notes]
    return (sum(waves) / 14).astype(np.float32)


def as_file(samples, rate=16000, format="WAV"):
    soundfile.write(
        file := io.BytesIO(), samples, rate, "FLOAT" if format == "WAV" else None, format=format
    )
    return file.getvalue()


def as_piped(samples, format, codec):
    """The writer cannot seek, so the header gets no length."""
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write), "w", format) as container:
        stream = container.add_stream(codec, rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def part(content):
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(content).decode(), "format": "wav"},
    }


def features(samples):
    """By Transformers' NumPy functions, since its own extractor needs torchaudio."""
    window = audio_utils.window_function(400, "hann", frame_length=512)
    with warnings.catch_warnings(action="ignore"):
        filters = audio_utils.mel_filter_bank(257, 80, 0, 8000, 16000)
    levels = audio_utils.spectrogram(
        samples, window, 512, 160, power=2, mel_filters=filters, log_mel="log10"
    ).T
    levels = np.maximum(levels, levels.max() - 8) / 4 + 1
    return torch.tensor(levels[: len(levels) // 2 * 2]).float().reshape(1, -1, 160)


class Reference:
    def __init__(self, folder, clips, adapters):
        self._model, self._clips = load_plain(folder), clips
        if adapters:
            model = peft.PeftModel.from_pretrained(self._model, folder / adapters[0], adapters[0])
            for name in adapters[1:]:
                model.load_adapter(folder / name, name)
            model.base_model.set_adapter(list(adapters))
            model.eval()

    def __call__(self, ids):
        model = self._model
        if not self._clips:
            return model(ids)
        heard = [model.get_audio_features(features(clip)).pooler_output[0] for clip in self._clips]
        return model(inputs_embeds=model.model.get_merged_audio_embeddings(ids, torch.cat(heard)))
