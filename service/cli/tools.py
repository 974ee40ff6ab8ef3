"""Every command but `serve`."""

import typer

from service.cli.doctor import doctor
from service.cli.editing.command import edit
from service.cli.kept_requests import requests
from service.cli.manage import alias, list_models, remove, show
from service.cli.predict import predict
from service.cli.pull import pull
from service.cli.push import push
from service.cli.rollout import rollout
from service.cli.running.command import RunCommand, run
from service.cli.running.compare import compare


def add_tools(app: typer.Typer) -> None:
    app.command()(push)
    app.command("list")(list_models)
    app.command()(show)
    app.command()(pull)
    app.command()(requests)
    app.command()(alias)
    app.command()(rollout)
    app.command("rm")(remove)
    app.command()(predict)
    app.command()(edit)
    app.command(cls=RunCommand)(run)
    app.command()(compare)
    app.command()(doctor)
