"""granite-speech's encoder and projector, which Transformers runs, and their features."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GraniteSpeechConfig
from transformers.models.granite_speech import modeling_granite_speech as modeling

from playhead.adapters.tower import TowerAdapter
from playhead.backends.device.runtime import Runtime
from playhead.backends.platforms import Platform
from playhead.checkpoint.config import Config
from playhead.checkpoint.shards import list_model_tensors
from playhead.checkpoint.tensors import FLOAT_DTYPES, Floats
from playhead.errors import ModelError, RequestError
from playhead.frontend.media.audio import FIELD, read_part
from playhead.frontend.media.encoder import IsUnwanted, OpenedPart, Part
from playhead.runtime.plan.model import ModelSpec
from playhead.settings import Settings
from playhead.step import Supplied, ceil_div


class LogMel:
    """Log-mel features, as torchaudio's. Its wheels do not import beside every build of PyTorch."""

    def __init__(self, config: Config) -> None:
        config = config.with_fields(config.section("melspec_kwargs").fields)
        self.rate = config.integer("sample_rate", config.integer("sampling_rate", 16000))
        self.size = config.integer("n_fft", 512)
        self.hop = config.integer("hop_length", 160)
        self.bands = config.integer("n_mels", 80)
        self._window = torch.hann_window(config.integer("win_length", 400))
        top = 2595 * math.log10(1 + self.rate / 2 / 700)
        edges = 700 * (10 ** (torch.linspace(0, top, self.bands + 2) / 2595) - 1)
        hertz, widths = torch.linspace(0, self.rate // 2, self.size // 2 + 1)[:, None], edges.diff()
        rising, falling = (hertz - edges[:-2]) / widths[:-1], (edges[2:] - hertz) / widths[1:]
        self._filters = torch.minimum(rising, falling).clamp(min=0)

    def frames(self, samples: int) -> int:
        return (samples // self.hop + 1) // 2

    def __call__(self, samples: Floats) -> Tensor:
        """Returns a row for each frame, which is two of the spectrogram's side by side."""
        spectrum = torch.stft(
            torch.from_numpy(samples),
            self.size,
            self.hop,
            len(self._window),
            self._window,
            return_complex=True,
        )
        levels = (spectrum.abs().square().T @ self._filters).clamp(min=1e-10).log10()
        levels = torch.maximum(levels, levels.max() - 8) / 4 + 1
        return levels[: 2 * self.frames(len(samples))].reshape(-1, 2 * self.bands)


class GraniteSpeech:
    """The `Encoder` of granite-speech models."""

    cache_bytes = 64 << 20

    def __init__(
        self, spec: ModelSpec, settings: Settings, platform: Platform, threads: int
    ) -> None:
        folder, file = spec.folder, "preprocessor_config.json"
        fields = folder.read_json("processor_config.json", optional=True).get("audio_processor")
        fields = fields if isinstance(fields, dict) else folder.read_json(file, optional=True)
        self._features = LogMel(Config(fields, f"{folder.name}: {file}"))
        self._seconds = settings.max_audio_seconds
        self._runtime = Runtime(platform)
        self._modules = _load(spec).to(self._runtime.device)
        if self._modules["encoder"].input_linear.in_features != 2 * self._features.bands:
            raise ModelError(
                f"{folder.name}: encoder_config.input_dim is not twice {file}'s n_mels"
            )
        self._threads = threads
        assert spec.model.media
        self._placeholder = spec.model.media.placeholder

    def open(self, parts: list[Part], adapter: TowerAdapter | None) -> list[OpenedPart]:
        features, projector = self._features, self._modules["projector"]
        seconds_left = self._seconds
        opened = []
        for part in parts:
            samples = read_part(part, features.rate, seconds_left)
            if len(samples) < features.size:
                raise RequestError(FIELD, f"is shorter than {features.size / features.rate} s")
            seconds_left -= len(samples) / features.rate
            windows = ceil_div(features.frames(len(samples)), projector.window_size)
            digest = hashlib.sha256(samples.data).hexdigest()
            encode = partial(self._encode, digest, samples)
            ids = [self._placeholder] * windows * projector.num_queries
            opened.append(OpenedPart(digest, ids, (), encode))
        return opened

    def stage(self, spec: ModelSpec) -> Callable[[], None]:
        staged, shapes = _load(spec), {k: v.shape for k, v in self._modules.state_dict().items()}
        if {name: each.shape for name, each in staged.state_dict().items()} != shapes:
            raise ModelError(f"{spec.folder.name}: its audio encoder has other sizes")
        if not all(each.isfinite().all() for each in staged.state_dict().values()):
            raise ModelError(f"{spec.folder.name}: its audio encoder holds NaN or infinity")

        def install() -> None:
            with self._runtime.loading():  # In place, since a device may have no room for two.
                self._modules.load_state_dict(staged.state_dict())

        return install

    def close(self) -> None:
        """Its weights go when it does."""

    def _encode(self, digest: str, samples: Floats, is_unwanted: IsUnwanted) -> list[Supplied]:
        torch.set_num_threads(self._threads)
        with torch.inference_mode(), self._runtime.beside_steps():
            features = self._features(samples)[None].to(self._runtime.device)
            hidden = self._modules["encoder"](features).last_hidden_state
            return [Supplied(0, digest, self._modules["projector"](hidden)[0].cpu().numpy())]


def _load(spec: ModelSpec) -> Any:
    """Builds the encoder and the projector in float32. Each tensor is used, or refused by name."""
    name, state = spec.folder.name, {}
    for key, stored in list_model_tensors(spec.folder).items():
        if key.startswith(spec.model.spare) and not key.endswith("num_batches_tracked"):
            if stored.dtype not in FLOAT_DTYPES:
                raise ModelError(f"{name}: tensor {key!r} is {stored.dtype}; it must be floats")
            state[key] = torch.from_numpy(stored.copy().floats())
    try:
        fields = {key: value for key, value in spec.config.fields.items() if "quantiz" not in key}
        config: Any = GraniteSpeechConfig.from_dict(fields)
        encoder = modeling.GraniteSpeechCTCEncoder(config.encoder_config)
        projector = modeling.GraniteSpeechEncoderProjector(config)
        modules = torch.nn.ModuleDict({"encoder": encoder, "projector": projector}).float()
        modules.load_state_dict(state, assign=True)
    except Exception as error:  # Transformers checks a config with errors of many kinds.
        raise ModelError(
            f"{name}: its audio encoder: {' '.join(str(error).split()):.400}"
        ) from error
    return modules.eval()
