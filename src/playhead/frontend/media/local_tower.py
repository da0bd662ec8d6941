"""Runs a vision tower with PyTorch, in this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from playhead.adapters.tower import TowerAdapter, TowerUpdate
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.checkpoint.tensors import FLOAT_DTYPES, Floats
from playhead.errors import ModelError, RequestError
from playhead.frontend.media.encoder import IsUnwanted, UnwantedError
from playhead.frontend.media.image_files import decode
from playhead.frontend.media.tower_spec import TowerSpec
from playhead.frontend.media.towers import Tower, build_tower
from playhead.models.vision.base import ImageLayout


class LocalTower:
    """A `TowerRunner` on a device's side stream, or on the CPU, for one thread at a time."""

    def __init__(self, spec: TowerSpec, runtime: Runtime) -> None:
        self.spec = spec
        self._runtime = runtime
        self._tower: Tower | None = None

    def run(
        self, file: bytes, layout: ImageLayout, adapter: TowerAdapter | None, unwanted: IsUnwanted
    ) -> list[Floats]:
        picture = decode(file)
        for size in layout.sizes:
            picture = picture.resize(size, self.spec.vision.resample)
        torch.set_num_threads(self.spec.threads)
        with torch.inference_mode(), self._runtime.beside_steps():
            tower = self._tower = self._tower or _load(self.spec, self._runtime.device)
            with _stopping(tower, unwanted), _adapted(tower, adapter):
                return [
                    rows.float().contiguous().cpu().numpy() for rows in tower.embeddings(picture)
                ]

    def close(self) -> None:
        self._tower = None


def _load(spec: TowerSpec, device: torch.device) -> Tower:
    """Builds a tower, and reads its weights. Each of its tensors is used, or refused by name."""
    try:
        tower = build_tower(spec.vision)
        own, state = dict(tower.named_children()), {}
        for key, stored in spec.tensors.items():
            name = _in_tower(tower, key)
            if name.partition(".")[0] in own:
                if stored.dtype not in FLOAT_DTYPES:
                    raise ValueError(f"tensor {key!r} is {stored.dtype}; it must be floats")
                state[name] = torch.from_numpy(stored.copy().floats()).to(
                    device, torch_dtype(spec.dtype)
                )
        tower.load_state_dict(state, assign=True)
    except Exception as error:  # Transformers checks a config with errors of many kinds.
        problem = " ".join(str(error).split())
        raise ModelError(f"{spec.name}: its vision tower: {problem:.400}") from error
    if (device.type, spec.dtype) == ("cpu", "float32") and torch.backends.mkldnn.is_available():
        for linear in _linears(tower):
            linear.forward = partial(_through_onednn, linear)  # type: ignore[method-assign]
    return tower.to(device).eval()


def _linears(tower: Tower) -> list[nn.Linear]:
    return [module for module in tower.modules() if isinstance(module, nn.Linear)]


def _through_onednn(linear: nn.Linear, x: Tensor) -> Tensor:
    """PyTorch would call MKL for float32, which runs at half this speed on AMD's CPUs."""
    return nn.functional.linear(x.to_mkldnn(), linear.weight, linear.bias).to_dense()


def _in_tower(tower: Tower, name: str) -> str:
    for stored, own in tower.renamed.items():
        if name.startswith(stored):
            return own + name.removeprefix(stored)
    return name


@contextmanager
def _stopping(tower: Tower, is_unwanted: IsUnwanted) -> Iterator[None]:
    """Asks before each linear whether the result is still wanted."""

    def check(module: nn.Module, inputs: object) -> None:
        if is_unwanted():
            raise UnwantedError

    with ExitStack() as hooks:
        for linear in _linears(tower):
            hooks.enter_context(linear.register_forward_pre_hook(check))
        yield


@contextmanager
def _adapted(tower: Tower, adapter: TowerAdapter | None) -> Iterator[None]:
    """Adds an adapter's low-rank updates to the tower's linears, for a while."""
    modules = dict(tower.named_modules())
    with ExitStack() as hooks:
        for name, update in adapter.updates.items() if adapter else ():
            linear = modules.get(_in_tower(tower, name))
            shape = (len(update.up.raw), update.down.raw.shape[1])
            if not isinstance(linear, nn.Linear) or linear.weight.shape != shape:
                raise RequestError(
                    "adapter", f"its {name!r:.200} fits no linear of the vision tower"
                )
            hooks.enter_context(linear.register_forward_hook(partial(_updated, update)))
        yield


def _updated(update: TowerUpdate, linear: nn.Linear, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    down, up = (torch.from_numpy(each.floats()).to(y.device) for each in (update.down, update.up))
    result = y + inputs[0].float() @ down.T @ up.T * update.scale
    if update.magnitude:  # DoRA gives each row of the updated matrix this length.
        lengths = (linear.weight + up @ down * update.scale).norm(dim=1)
        factors = torch.from_numpy(update.magnitude.floats()).to(y.device) / lengths
        bias = 0 if linear.bias is None else linear.bias
        result = (result - bias) * factors + bias
    return result.to(y.dtype)
