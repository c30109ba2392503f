"""Opens a page in the installed Chromium, with no network, and notes what it complains of or asks for."""

import contextlib
import shutil

CHROMIUM = shutil.which("chromium")


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic"]
        with contextlib.closing(driver.chromium.launch(executable_path=CHROMIUM, args=flags)) as browser:
            yield browser


@contextlib.contextmanager
def opened(browser, path, width=1200, **device):
    """The page, once every chart is drawn. A console error, a dialog or a request fails the block."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": width, "height": 900}, **device) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        page.goto(path.as_uri())
        try:
            page.wait_for_selector("body[data-ready]")
            yield page
        finally:
            assert not faults, faults
