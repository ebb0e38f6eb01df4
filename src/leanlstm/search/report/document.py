"""Puts the sections of the page together."""

import base64
import hashlib
from importlib.resources import files

from leanlstm.core import Plan
from leanlstm.search.report.candidates import candidates
from leanlstm.search.report.forms import forms
from leanlstm.search.report.headline import headline, remarks
from leanlstm.search.report.markup import Markup, joined, tag
from leanlstm.search.report.times import times


def page(plan: Plan) -> str:
    style = files(__package__).joinpath("style.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = Markup(
        '<meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>leanlstm report</title><style>{style}</style>"
    )
    if "request" in plan.measured:
        sections = [headline(plan), remarks(plan), forms(plan), candidates(plan), times(plan)]
    else:  # a plan that was written by hand
        sections = [tag("h1", "A plan without measurements"), remarks(plan), forms(plan)]
    body = tag("main", tag("p", "leanlstm report", class_="aside"), joined(sections))
    return f"<!DOCTYPE html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"
