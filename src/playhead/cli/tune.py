"""`playhead tune`: measures a model's kernels on a GPU, and keeps the fastest tiles."""

import argparse

from playhead.backends.triton.backend import TritonBackend
from playhead.cli.flags import Commands, read_model, read_settings
from playhead.cli.plan import weights_at_hand
from playhead.cli.serve import add_serve_flags
from playhead.errors import SettingsError
from playhead.progress import printable
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import choose_backend, usable_memory
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import make_plan


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "tune",
        help="measure a model's kernels on this GPU, and keep the fastest tiles",
        usage="playhead tune MODEL [serve's options]",
        description="Needs only config.json and an idle GPU. Later starts use what it finds.",
    )
    add_serve_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    settings, host = read_settings(args), read_host()
    backend = choose_backend(settings, host)
    if not isinstance(backend, TritonBackend):
        raise SettingsError(
            f"tune is for the triton backend; the {backend.name} backend has no tiles"
        )
    if backend.deterministic:
        raise SettingsError(
            "--enable-deterministic-inference fixes the tiles; leave it out to tune"
        )
    available = usable_memory(backend.open(), settings, host)
    spec = configure_model(read_model(args), settings)
    plan = make_plan(spec.bind(weights_at_hand(spec)), settings, backend, available)

    from playhead.backends.triton.tuned import tuned_path, write_tuned
    from playhead.backends.triton.tuning import tune

    path = tuned_path(backend.runtime.description)
    print(f"{'Product':<30}{'Rows':>6}{'Default':>12}{'Tuned':>12}  Choice")
    for problem, choice, seconds, before in tune(
        backend.runtime, plan.layout, backend.threads, True
    ):
        try:
            write_tuned(path, {problem: choice})  # Each as it comes, in case of an interruption.
        except OSError as error:
            raise SettingsError(
                f"tiles cannot be kept ({error}); set PLAYHEAD_CACHE_DIR"
            ) from error
        stack = f"{problem.matrices} x " if problem.matrices > 1 else ""
        name = f"{stack}{problem.outputs} x {problem.inputs} {problem.kind}"
        print(
            f"{name:<30}{problem.rows:>6}{1e6 * before:>9.1f} us{1e6 * seconds:>9.1f} us  {choice}"
        )
    print(f"Kept in {printable(str(path))}")
    return 0
