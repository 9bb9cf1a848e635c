"""A Sphinx extension: ``.. stepper:: NAME`` lets readers step through a lesson's run.

The page holds the run's static figure, with the directive's content as alt text, and its data.
``docs/_static/stepper.js`` puts the controls in the figure's place.
"""

from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective


class _Stepper(SphinxDirective):
    required_arguments = 1
    has_content = True

    def run(self) -> list[nodes.Node]:
        from tools.stepper.markup import markup  # Imports torch.
        from tools.stepper.runs import RUNS

        self.assert_has_content()
        if (name := self.arguments[0]) not in RUNS:
            raise self.error(f"No run is named {name!r}. Choose from: {', '.join(RUNS)}")
        html = markup(name, RUNS[name](), alt=" ".join(self.content))
        return [nodes.raw("", html, format="html")]


def _add_assets(app: Sphinx, page: str, template: str, context: dict[str, Any], _: Any) -> None:
    if 'class="stepper"' in context.get("body", ""):
        app.add_css_file("stepper.css")
        app.add_js_file("stepper.js", loading_method="defer")


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("stepper", _Stepper)
    app.connect("html-page-context", _add_assets)
    return {"parallel_read_safe": True}
