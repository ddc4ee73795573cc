"""Runs a page in headless Chromium, with no network."""

import re
import shutil
import subprocess
from pathlib import Path

FLAGS = (
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1200,900",
)


def page_after(page: Path, script: str) -> str:
    """The page's HTML without its scripts, once they and then `script` have run."""
    scripted = page.with_name("scripted.html")
    scripted.write_text(page.read_text() + f"<script>{script}</script>")
    browser = shutil.which("chromium") or "chromium-browser"
    words = [browser, *FLAGS, f"--user-data-dir={page.parent}/browser", "--dump-dom", scripted.as_uri()]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    return re.sub(r"<script.*?</script>", "", done.stdout, flags=re.S)
