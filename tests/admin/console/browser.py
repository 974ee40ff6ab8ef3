"""A real Chromium, found on the PATH, and the console in it."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.server import PATIENCE_SECONDS

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


class Console:
    """It notes what the page logs as an error, and what it asks of any host but the server."""

    def __init__(self, browser, url, **options):
        self.url, self.errors, self.foreign = url, [], []
        self.context = browser.new_context(**{"viewport": {"width": 1360, "height": 820}, **options})
        self.context.set_default_timeout(1000 * PATIENCE_SECONDS)
        self.context.on("request", self._note_request)
        self.page = self.context.new_page()
        self.page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.dialog = self.page.get_by_role("dialog")
        self.notices = self.page.locator("#notices")
        self.side = self.page.get_by_role("complementary")

    def _note_request(self, request):
        if not request.url.removeprefix("blob:").startswith((f"{self.url}/", "data:")):
            self.foreign.append(request.url)

    def open(self, route=""):
        self.page.goto(f"{self.url}/#/{route}")
        return self

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def follow(self, name):
        """Returns once the new page is drawn, since the old one has links and buttons of the same names."""
        self.page.evaluate("window.left = new Promise((done) => addEventListener('hashchange', done)), null")
        before = self.page.url
        self.page.get_by_role("link", name=name, exact=True).click()
        self.page.evaluate("(before) => location.href !== before && left.then(() => null)", before)
        expect(self.page.locator("main[aria-busy]")).to_have_count(0)

    def confirm(self, name, /, **fields):
        for label, text in fields.items():
            self.dialog.get_by_label(label.replace("_", " ")).fill(text)
        self.dialog.get_by_role("button", name=name, exact=True).click()

    def box(self, name, kind="node"):
        quoted = name.replace("\\", "\\\\").replace('"', '\\"')
        return self.page.locator(f'[data-{kind}="{quoted}"]')

    def find(self, text):
        # A dialog moves the focus as it goes, and Enter would then press a button.
        expect(self.page.locator("dialog")).to_have_count(0)
        box = self.page.get_by_role("combobox", name="Find")
        box.fill(text)
        box.press("Enter")

    def region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def drop(self, name, text):
        files = self.page.evaluate_handle(
            "([name, text]) => { const all = new DataTransfer(); all.items.add(new File([text], name)); return all }",
            [name, text],
        )
        for event in ("dragover", "drop"):
            self.page.dispatch_event("main", event, {"dataTransfer": files})

    def drop_folder(self, folder):
        session, data = self.context.new_cdp_session(self.page), {"items": [], "files": [str(folder)]}
        for step in ("dragEnter", "dragOver", "drop"):
            session.send(
                "Input.dispatchDragEvent", {"type": step, "x": 99, "y": 300, "data": data | {"dragOperationsMask": 1}}
            )

    def saved_by(self, name):
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.path()

    @contextlib.contextmanager
    def holding(self, pattern):
        """Keeps the matching calls from the server until the block ends."""
        held = []
        self.page.route(pattern, lambda route: held.append(route))
        yield
        while not held:
            self.page.wait_for_timeout(10)
        for route in held:
            route.continue_()
        self.page.unroute(pattern)

    @contextlib.contextmanager
    def cut_off(self):
        self.context.set_offline(True)
        yield
        self.context.set_offline(False)
        self.errors[:] = [line for line in self.errors if "ERR_INTERNET_DISCONNECTED" not in line]

    @contextlib.contextmanager
    def losing_replies(self, pattern, times=None):
        """The matching calls reach the server, but their replies do not come back."""

        def lose(route):
            route.fetch()
            route.abort("connectionreset")

        self.page.route(pattern, lose, times=times)
        yield
        self.page.unroute(pattern)
        self.errors[:] = [line for line in self.errors if "ERR_CONNECTION_RESET" not in line]

    def expect_refusals(self, *statuses):
        """Chromium logs each refusal itself, and a page cannot prevent that."""
        for status in statuses:
            self.errors.remove(next(line for line in self.errors if f"a status of {status}" in line))
