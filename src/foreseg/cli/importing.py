"""`import` and `prepare`."""

from typer import Typer

app = Typer()
