"""Gives an engine the role of `--disaggregation-mode`, and its way to the other side."""

from playhead.core.disaggregation.decode import DecodeRole
from playhead.core.disaggregation.links import OrderListener, PrefillAddress, open_port
from playhead.core.disaggregation.prefill import PrefillRole
from playhead.core.loop import StepLoop
from playhead.engine.adapters import AdapterRegistry
from playhead.engine.loading import LoadedModel
from playhead.runtime.parallel.handshake import read_secret
from playhead.settings import Settings


def check_role(settings: Settings) -> None:
    """Raises now for what would otherwise fail only once the model has been loaded."""
    if settings.prefill_addresses:
        read_secret("--disaggregation-peers")
    if address := settings.bootstrap_address:
        read_secret("--disaggregation-bootstrap-port")
        open_port(*address).close()


def take_role(
    model: LoadedModel, loop: StepLoop, registry: AdapterRegistry, settings: Settings
) -> PrefillRole | DecodeRole | None:
    """Returns the engine's role, and adds it to the model's summary. No request may have come."""
    if not settings.disaggregation_mode:
        return None
    if model.spec.model.pooling:
        model.summary["Role"] = "none: this model generates nothing, so there is nothing to split"
        return None
    if settings.disaggregation_mode == "decode":
        return _decode(model, loop, settings)
    role = PrefillRole(loop, model.plan.longest_request, registry.with_digest)
    loop.attach(role)
    model.summary["Role"] = "prefill"
    if address := settings.bootstrap_address:
        listener, secret = open_port(*address), read_secret("--disaggregation-bootstrap-port")
        model.summary["Role"] += f", taking orders at {address[0]}:{listener.getsockname()[1]}"
        role.closing.callback(OrderListener(listener, secret, role).close)
    else:
        model.summary["Role"] += ", taking no orders"
    return role


def _decode(model: LoadedModel, loop: StepLoop, settings: Settings) -> DecodeRole:
    role = DecodeRole(loop, settings, model.runner.program.touch_blocks)
    loop.attach(role)
    model.summary["Role"] = "decode"
    if addresses := settings.prefill_addresses:
        secret = read_secret("--disaggregation-peers")
        role.connect([PrefillAddress(host, port, secret) for host, port in addresses])
        model.summary["Role"] += (
            f", with prefill at {' '.join(settings.disaggregation_peers or ())}"
        )
    else:
        model.summary["Role"] += ", with no prefill server"
    return role
