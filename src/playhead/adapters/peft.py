"""Reads a PEFT folder, and checks all of it against a graph. It needs no weight of the model."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from playhead.adapters.config import MAX_RANK, LoraConfig
from playhead.adapters.experts import Stacked, find_stacked, split_by_expert, unstack
from playhead.adapters.files import CONFIG_FILE, WEIGHTS_FILE, is_gguf_adapter, steady_files
from playhead.adapters.gguf import read_gguf_adapter
from playhead.adapters.keys import sort_tensors, trained_name
from playhead.adapters.sites import Site, drafting_modules, list_sites
from playhead.adapters.targets import check_against_config
from playhead.adapters.tower import TowerAdapter, read_tower
from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, Tensor, list_tensors
from playhead.errors import ModelError
from playhead.graph.ops import Graph
from playhead.step import MAX_TOP_LOGPROBS


@dataclass(frozen=True)
class Trained:
    """All that training changed in one module, in PEFT's shapes."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    token_ids: tuple[int, ...] = ()
    token_rows: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    up_bias: Tensor | None = None
    magnitude: Tensor | None = None
    scale: float = 0.0

    @property
    def rank(self) -> int:
        return len(self.down.raw) if self.down else 0

    def rows(self, site: Site) -> int:
        held = len(self.weight.raw) if self.weight else site.module.weight.shape[0]
        return max([held, *(id + 1 for id in self.token_ids)])


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter's checked tensors by module, its vocabulary's size, and its digest."""

    modules: Mapping[str, Trained]
    vocab: int
    digest: str  # Of its part in the language model.
    tower: TowerAdapter | None = None


def read_peft(folder: Folder, graph: Graph) -> PeftAdapter:
    with steady_files(folder, (CONFIG_FILE, WEIGHTS_FILE)):
        try:
            read = read_gguf_adapter if is_gguf_adapter(folder) else _read_files
            config, tensors = read(folder, graph)
            lora = LoraConfig(config)
            adapter = _Reader(folder.name, lora, tensors, graph).adapter()
            return replace(adapter, tower=read_tower(lora, tensors))
        except OSError as error:
            raise ModelError(f"{folder.name}: cannot read its weights: {error}") from error


def _read_files(folder: Folder, graph: Graph) -> tuple[Config, Mapping[str, StoredTensor]]:
    config = Config(folder.read_json(CONFIG_FILE), f"{folder.name}: {CONFIG_FILE}")
    return config, list_tensors(folder.require(WEIGHTS_FILE))


class _Reader:
    """Matches an adapter's tensors with a graph's modules, and refuses any that do not fit."""

    def __init__(
        self, source: str, config: LoraConfig, tensors: Mapping[str, StoredTensor], graph: Graph
    ) -> None:
        self._source = source
        self._config = config
        self._sites = list_sites(graph)
        self._drafting = drafting_modules(graph)
        self._stored = tensors = split_by_expert(tensors, self._sites)
        self._stacked = [*find_stacked(tensors, self._sites)]
        taken = {key for each in self._stacked for key in (each.down_key, each.up_key)}
        others = {key: stored for key, stored in tensors.items() if key not in taken}
        self._keys = sort_tensors(source, others, self._sites) if others or not taken else {}
        names = {trained_name(key) for keys in self._keys.values() for key in keys.values()}
        self._updates = config.updates(sorted(names | {each.parameter for each in self._stacked}))
        self._vocabs = range(min(graph.vocab, MAX_TOP_LOGPROBS), graph.largest_vocab + 1)
        self._read: dict[str, Tensor] = {}

    def adapter(self) -> PeftAdapter:
        every = {name: self._module(site) for name, site in self._sites.items()}
        for stacked in self._stacked:
            self._add_experts(stacked, every)
        rows: dict[str, int] = {}  # Of several embeddings, the shortest counts.
        for name, site in self._sites.items():
            if site.has_vocab_rows:
                own = every[name].rows(site)
                rows[site.kind] = min(own, rows.get(site.kind, own))
        if rows.get("head", 0) > rows["embedding"]:
            raise ModelError(
                f"{self._source}: its head writes {rows['head']} ids, but its embedding reads only "
                f"{rows['embedding']}; save both, with save_embedding_layers=True"
            )
        updated = dict.fromkeys(name for name, trained in every.items() if trained.down)
        trainable = {name: site for name, site in self._sites.items() if name not in self._drafting}
        check_against_config(self._config, trainable, self._stored, self._keys, updated)
        modules = {name: trained for name, trained in every.items() if trained != Trained()}
        return PeftAdapter(modules, rows["embedding"], _digest(modules))

    def _add_experts(self, stacked: Stacked, every: dict[str, Trained]) -> None:
        rank, scale = self._updates[stacked.parameter]
        self._check_rank(stacked.down_key, rank)
        if self._config.dora or self._config.lora_bias:
            self._refuse(stacked.down_key, "is for stacked experts, which take no DoRA and no bias")
        ranks = rank * len(stacked.experts)
        down = self._tensor(stacked.down_key, (ranks, stacked.inputs))
        up = self._tensor(stacked.up_key, (stacked.outputs, ranks))
        for module, own_down, own_up in unstack(stacked, down, up):
            if every[module].down:
                self._refuse(stacked.down_key, f"is a second update to {module}")
            every[module] = replace(every[module], down=own_down, up=own_up, scale=scale)

    def _check_rank(self, key: str, rank: int) -> None:
        if rank > MAX_RANK:
            self._refuse(key, f"has rank {rank}; the largest served is {MAX_RANK}")

    def _module(self, site: Site) -> Trained:
        name, shape = site.module.name, site.module.weight.shape
        keys, trained = self._keys.get(name, {}), Trained()
        own = self._own_weight(name)
        key = own or next(self._shared(site, "base_weight", "weight"), None)
        if key:
            if site.has_vocab_rows:
                shape = (self._vocab_rows(key), shape[1])
            trained = replace(trained, weight=self._tensor(key, shape))
        if not own and (owner := self._token_owner(site)):
            key = self._keys[owner]["token_rows"]
            ids = self._token_ids([owner, *site.sharers], key, shape[0])
            trained = replace(
                trained, token_ids=ids, token_rows=self._tensor(key, (len(ids), shape[1]))
            )
        rows = trained.rows(site)
        if site.module.bias and (key := _first(keys, "own_bias", "bias", "base_bias")):
            trained = replace(trained, bias=self._tensor(key, (rows,)))

        # What is left must be a low-rank update.
        left = {role: key for role, key in keys.items() if not role.endswith("weight")}
        for role in ("own_bias", "bias", "base_bias") if site.module.bias else ():
            left.pop(role, None)
        if site.has_vocab_rows:
            left.pop("token_rows", None)
        return self._low_rank(site, trained, left) if left else trained

    def _low_rank(self, site: Site, trained: Trained, keys: dict[str, str]) -> Trained:
        rank, scale = self._updates[trained_name(min(keys.values()))]
        config, shape = self._config, (trained.rows(site), *site.module.weight.shape[1:])
        wanted: dict[str, tuple[int, ...]] = {}
        if site.kind != "norm":
            outputs, inputs = reversed(shape) if site.kind == "embedding" else shape
            prefix = "embedding_" if site.kind == "embedding" else ""
            wanted = {f"{prefix}down": (rank, inputs), f"{prefix}up": (outputs, rank)}
            wanted |= {"magnitude": (outputs,)} if config.dora else {}
            wanted |= {"up_bias": (outputs,)} if config.lora_bias else {}
        for role in keys.keys() - wanted.keys():
            self._refuse(keys[role], f"has no place in that module, given {CONFIG_FILE}")
        for role in wanted.keys() - keys.keys():
            self._refuse(min(keys.values()), f"lacks its partner (the {role.replace('_', ' ')})")
        self._check_rank(min(keys.values()), rank)
        read = {
            role.removeprefix("embedding_"): self._tensor(keys[role], shape)
            for role, shape in wanted.items()
        }
        return replace(
            trained,
            down=read["down"],
            up=read["up"],
            up_bias=read.get("up_bias"),
            magnitude=read.get("magnitude"),
            scale=scale,
        )

    def _own_weight(self, module: str) -> str | None:
        roles = ("own_weight", "weight") if self._config.saves_whole(module) else ("own_weight",)
        return _first(self._keys.get(module, {}), *roles)

    def _shared(self, site: Site, *roles: str) -> Iterator[str]:
        """Yields the keys of the modules that share this one's weight, its own first."""
        for module in site.sharers:
            keys = self._keys.get(module, {})
            yield from (
                keys[r] for r in roles if keys.get(r) not in (None, self._own_weight(module))
            )

    def _vocab_rows(self, key: str) -> int:
        rows = (*self._stored[key].shape, 0)[0]
        if rows not in self._vocabs:
            least, most = self._vocabs[0], self._vocabs[-1]
            self._refuse(key, f"has {rows} rows; this model takes from {least} to {most} token ids")
        return rows

    def _token_owner(self, site: Site) -> str | None:
        """Names the table whose trained tokens apply. A tied head follows the embedding's."""
        owners = {"head": site.sharers, "embedding": site.sharers[:1]}.get(site.kind, [])
        return next((name for name in owners if "token_rows" in self._keys.get(name, {})), None)

    def _token_ids(self, modules: list[str], key: str, held: int) -> tuple[int, ...]:
        ids = self._config.trained_tokens(modules)
        added = sorted(id for id in ids if id >= held)
        if not ids or min(ids) < 0 or len(set(ids)) < len(ids) or max(ids) > self._vocabs[-1] - 1:
            self._refuse(key, "needs trainable_token_indices to list distinct ids within range")
        if added != list(range(held, held + len(added))):
            self._refuse(key, "leaves added tokens without a row; use save_embedding_layers=True")
        return tuple(ids)

    def _tensor(self, key: str, shape: tuple[int, ...]) -> Tensor:
        stored = self._stored[key]
        if stored.shape != shape:
            self._refuse(key, f"is {stored.shape}, but the model and {CONFIG_FILE} imply {shape}")
        if stored.dtype not in FLOAT_DTYPES:
            self._refuse(key, f"is {stored.dtype}; it must be {', '.join(FLOAT_DTYPES)}")
        if key not in self._read:
            self._read[key] = stored.copy()
            if not self._read[key].is_finite():
                self._refuse(key, "holds NaN or infinity; did the training diverge?")
        return self._read[key]

    def _refuse(self, key: str, problem: str) -> NoReturn:
        raise ModelError(f"{self._source}: tensor {key!r} {problem}")


def _first(keys: Mapping[str, str], *roles: str) -> str | None:
    return next((keys[role] for role in roles if role in keys), None)


def _digest(modules: Mapping[str, Trained]) -> str:
    """Hashes what changes the computation, and no name, path, date or order of keys."""
    digest = hashlib.sha256()
    for name, trained in sorted(modules.items()):
        for part, value in vars(trained).items():
            if isinstance(value, Tensor):
                digest.update(repr((name, part, value.dtype, value.raw.shape)).encode())
                digest.update(np.ascontiguousarray(value.raw).data)
            elif value:
                digest.update(repr((name, part, value)).encode())
    return digest.hexdigest()
