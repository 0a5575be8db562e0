import shutil

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 720}, "has_touch": True, "color_scheme": "dark"},
}


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium, args=QUIET))
        browser.close()


@pytest.fixture(params=SCREENS)
def page(browser, request):
    """A script that fails, or anything that a policy blocks, fails the test. Only loopback can be reached."""
    page, problems = browser.new_page(**SCREENS[request.param]), []
    page.outside = []
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.route(
        lambda url: not url.startswith(("file:", "http://127.0.0.1:")),
        lambda route: (page.outside.append(route.request.url), route.abort()),
    )
    yield page
    page.close()
    assert problems == []
