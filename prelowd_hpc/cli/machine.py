"""`bench` and `doctor`."""

import click


@click.command()
def bench() -> None:
    pass


@click.command()
def doctor() -> None:
    pass
