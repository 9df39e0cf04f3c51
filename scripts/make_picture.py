"""Take a screenshot of the demo report for the README. Run `make demo` first."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parent.parent
REPORT_PATH, SCREENSHOT_PATH = ROOT / "runs/demo/report.html", ROOT / "docs/report.png"


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 596})
        page.goto(REPORT_PATH.as_uri())
        page.screenshot(path=SCREENSHOT_PATH)


if __name__ == "__main__":
    main()
