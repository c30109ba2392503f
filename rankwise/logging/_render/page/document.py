"""Fills a template, and puts the style, the data and the scripts into the same file."""

import base64
import hashlib
from importlib import resources
from typing import Any

from rankwise._common import words
from rankwise._common.errors import SetupError
from rankwise.logging._render.page.evidence import evidence_of


def document(name: str, data: dict[str, Any], /, **values: Any) -> str:
    """`name`.html with `values`. Its script, `name`.js, gets `data`."""
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise SetupError(
            f"--html needs {error.name}, from rankwise's `report` extra: pip install jinja2 plotly"
        ) from None

    def asset(file: str) -> str:
        return resources.files(__package__).joinpath("assets").joinpath(file).read_text("utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"printable": words.printable, "evidence": evidence_of}
    scripts = [get_plotlyjs(), asset("common.js") + asset(f"{name}.js")]
    # The browser runs only the scripts with these digests, so text from a log could not run even as markup.
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return environment.get_template(f"{name}.html").render(
        **values,
        data=data,
        style=asset("page.css"),
        scripts=scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
    )
