"""Reports as single HTML files that work offline. Python computes the figures, and the scripts draw them."""

from rankwise.logging._render.page.compare import render_comparison
from rankwise.logging._render.page.report import render_page

__all__ = ["render_comparison", "render_page"]
