"""The pages in headless Chromium."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import require_tool

PATIENCE_MS = 120_000
HOSTILE_ID = """-<img src=x onerror="window.broken=1"></code><script>window.broken=1</script> '$(false)' {{7*7}}"""

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_tool("chromium"))


@contextmanager
def visit(browser, url, **options):
    """Yield the page. It must raise no error, and ask for nothing but itself."""
    with browser.new_context(permissions=["clipboard-read"], **options) as context:
        page, errors, asked = context.new_page(), [], set()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: asked.add(request.url))
        page.goto(url)
        yield page
        assert (errors, asked) == ([], {url})


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def assert_no_markup_got_in(page):
    assert page.evaluate("window.broken") is None
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def copy_command(page, row):
    row.get_by_role("button", name="Copy").click()
    return page.evaluate("navigator.clipboard.readText()")


def paste(command, cwd=None, **variables):
    """Run commands in a shell, as someone who has installed the product, and return what they print."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPANJOIN_")}
    script = f'spanjoin() {{ {shlex.quote(sys.executable)} -m streams "$@"; }}\n{command}'
    result = subprocess.run(["sh", "-ec", script], cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
