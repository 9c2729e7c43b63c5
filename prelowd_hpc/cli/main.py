"""The group of commands, and how errors reach the user."""

import gc
import logging
import re
import sys
from typing import Any

import click

from prelowd_hpc.cli import data, machine, models, results, status, studies
from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.version import __version__

_COMMANDS = [
    studies.init,
    studies.plan,
    data.generate,
    studies.run,
    studies.submit,
    status.status,
    status.logs,
    studies.resume,
    studies.cancel,
    results.clean,
    results.collate,
    results.report,
    results.best,
    models.fit,
    models.predict,
    models.score,
    models.export,
    data.data,
    machine.bench,
    machine.doctor,
]


class _MessageHandler(logging.Handler):
    """Prints log messages to stderr, and each distinct warning only once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno != logging.WARNING:
            click.echo(record.getMessage(), file=sys.stderr)
        elif (message := record.getMessage()) not in self._warned:
            self._warned.add(message)
            click.echo(f"Warning: {message}", file=sys.stderr)


class _Group(click.Group):
    """Lists the commands in the order of use, and turns exceptions into a message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("Stopped. Finished work is kept, and the same command continues.", err=True)
            ctx.exit(130)
        except Exception as error:
            if ctx.meta.get("debug"):
                raise
            click.echo(f"Error: {_explain(error)}", err=True)
            ctx.exit(error.exit_status if isinstance(error, PrelowdError) else 1)


def _explain(error: Exception) -> str:
    """Describe an exception for the user, with the way out where one is known."""
    if isinstance(error, PrelowdError):
        return str(error)
    if isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error)):
        return f"There is not enough memory: {error}\nUse a smaller grid or less data, or a machine with more memory."
    if isinstance(error, OSError):
        return f"{error}\nFinished work is kept. Check the path, its permissions and the free space, and try again."
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        return f"This shell's locale cannot encode {error.object!a}.\nSet PYTHONUTF8=1, or use a UTF-8 locale."
    return f"{type(error).__name__}: {error}\nThis is a bug. Add --debug for the traceback."


def _note_debug(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    if value:
        ctx.meta["debug"] = True


_debug_option = click.option("--debug", is_flag=True, expose_value=False, callback=_note_debug, help="Show tracebacks.")


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="prelowd")
@_debug_option
def main() -> None:
    """Pretrain a neural operator in 1D, fine-tune it in 2D, and run the whole study here or on Slurm.

    STUDY is a file or the name of a shipped study; try `prelowd run starter`. DIR is a study's workspace, by default
    runs/<name>.
    """
    gc.set_threshold(100_000)  # a large study is many small objects, none of them garbage
    log = logging.getLogger("prelowd_hpc")
    log.handlers, log.propagate = [_MessageHandler()], False
    log.setLevel(logging.INFO)


for _command in _COMMANDS:
    main.add_command(_command)
    for _leaf in _command.commands.values() if isinstance(_command, click.Group) else [_command]:
        _debug_option(_leaf)
