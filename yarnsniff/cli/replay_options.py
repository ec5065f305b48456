"""The target and replay options that `replay` and `minimize` share."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import click

from yarnsniff.cli.options import CommandDecorator, CommandFunction
from yarnsniff.dissect.filters import parse_duration
from yarnsniff.lab import parse_property
from yarnsniff.replay.execution.target_runner import RECORDED_TARGET, AnyTarget
from yarnsniff.replay.options import Options
from yarnsniff.replay.target import Target, is_lab_address
from yarnsniff.yarn.protocols import DefaultPort

RESET_OPTION = click.option(
    "--reset",
    "reset_command",
    metavar="COMMAND",
    help="Run COMMAND after each run, to restart daemons that the bug kills.",
)
_PORT = click.IntRange(1, 65535)
_TARGET_PARAMETERS = ("targets", "conf", "scheduler_port", "localizer_port", "properties")
_OPTIONS = (
    click.option(
        "--target",
        "targets",
        metavar="HOST[:PORT]",
        multiple=True,
        help="The RM's client port. Repeat for HA. Or `lab:RELEASE`, for a temporary cluster of that Hadoop "
        "release, or `recorded`, for no cluster.",
    ),
    click.option(
        "-D",
        "properties",
        metavar="KEY=VALUE",
        multiple=True,
        help="A Hadoop property of each lab:RELEASE cluster. Repeat for more.",
    ),
    click.option(
        "--conf", metavar="DIR", help="The directory with the target's yarn-site.xml, instead of --target."
    ),
    click.option(
        "--scheduler-port",
        type=_PORT,
        metavar="PORT",
        help=f"With --target.  [default: {DefaultPort.SCHEDULER}]",
    ),
    click.option(
        "--localizer-port",
        type=_PORT,
        metavar="PORT",
        help=f"With --target.  [default: {DefaultPort.LOCALIZER}]",
    ),
    click.option("--only", type=click.Choice(["am", "localizer"]), help="Replay one side of the session."),
    click.option("--queue", metavar="NAME", default="default", show_default=True, help="The target's queue."),
    click.option(
        "--as-user",
        "user",
        metavar="NAME",
        help="The user to submit as.  [default: the recorded user, or the ticket's]",
    ),
    click.option(
        "--hold-address",
        metavar="HOST[:PORT]",
        help="This machine's address for the nodes' stub downloads.  [default: the one that reaches the RM]",
    ),
    click.option(
        "--timeout",
        metavar="DURATION",
        default="30s",
        show_default=True,
        help="Timeout for each response or grant.",
    ),
    click.option(
        "--real-commands",
        is_flag=True,
        help="Run the recorded commands, with their environments, on the nodes.",
    ),
    click.option(
        "--allow-recorded-cluster", is_flag=True, help="Replay even on the cluster that was recorded."
    ),
)


def add_replay_options(default_speed: str = "1") -> CommandDecorator:
    """Return a decorator that adds the options, passed as `target` (or None) and `replay_options`."""
    speed_option = click.option(
        "--speed",
        metavar="N|max",
        default=default_speed,
        show_default=True,
        help="Multiple of the recorded speed.",
    )
    return lambda command: _bind_options(speed_option(command))


def _bind_options(command: CommandFunction) -> CommandFunction:
    """Add `_OPTIONS` to `command`, and convert their values to a target and an `Options`."""

    @functools.wraps(command)
    def invoke_command(*arguments: Any, **parameters: Any) -> Any:
        addresses = (*parameters["targets"], parameters.get("against") or "")
        if parameters["properties"] and not any(map(is_lab_address, addresses)):
            raise click.UsageError("-D configures only a lab:RELEASE target, and none was given")
        target = _build_target(*(parameters.pop(name) for name in _TARGET_PARAMETERS))
        parameters |= {
            "speed": parse_speed(parameters["speed"]),
            "timeout": parse_duration(parameters["timeout"]),
        }
        replay_options = Options(**{name: parameters.pop(name) for name in Options.__dataclass_fields__})
        return command(*arguments, target=target, replay_options=replay_options, **parameters)

    decorated: CommandFunction = invoke_command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def parse_against_target(text: str) -> AnyTarget:
    """Parse the directory or address of --against. An address uses --scheduler-port and --localizer-port."""
    if "/" in text or (text != RECORDED_TARGET and os.path.isfile(os.path.join(text, "yarn-site.xml"))):
        return Target.from_conf(text)
    parameters = click.get_current_context().params
    if is_lab_address(text):
        return require_target(_build_target([text], None, None, None, parameters["properties"]))
    return require_target(
        _build_target([text], None, parameters["scheduler_port"], parameters["localizer_port"], ())
    )


def require_target(target: AnyTarget | None) -> AnyTarget:
    if target is None:
        raise click.UsageError(
            "no target was given; use --target or --conf (the environment is never consulted)"
        )
    return target


def _build_target(
    addresses: Sequence[str],
    conf: str | None,
    scheduler_port: int | None,
    localizer_port: int | None,
    properties: Sequence[str],
) -> AnyTarget | None:
    if conf is not None and (addresses or scheduler_port or localizer_port):
        raise click.UsageError(
            "--conf cannot be combined with --target, --scheduler-port or --localizer-port"
        )
    if conf == "":
        raise click.UsageError("--conf requires a directory")
    if list(addresses) == [RECORDED_TARGET]:
        return RECORDED_TARGET
    if RECORDED_TARGET in addresses:
        raise click.UsageError("--target recorded cannot be combined with another --target; see --against")
    if conf:
        return Target.from_conf(conf)
    if not addresses:
        return None
    is_lab = any(map(is_lab_address, addresses))
    target = Target.at(
        *addresses,
        scheduler_port=scheduler_port,
        localizer_port=localizer_port,
        properties=dict(map(parse_property, properties)) if is_lab else None,
    )
    if target.lab:
        target.lab.on_progress = functools.partial(click.echo, err=True)
    return target


def parse_speed(text: str) -> float:
    try:
        return math.inf if text.lower() == "max" else float(text.lower().removesuffix("x"))
    except ValueError:
        raise click.UsageError(f"--speed must be a number or max, got {text}") from None
