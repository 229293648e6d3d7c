"""Finding Chromium for the report's tests. Run as a script, this installs it if it is missing."""

import os
import shutil
import subprocess
import sys


def system_chromium():
    """`None` leaves the choice to Playwright, which then uses the one that it downloaded."""
    # The headless shell is the same engine, and opens a page in less than half the time.
    usual = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    names = (os.environ.get("CHROMIUM", ""), *usual)
    return next(filter(None, map(shutil.which, filter(None, names))), None)


if __name__ == "__main__" and system_chromium() is None:
    if shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        flags = ["-y", "-qq", "--no-install-recommends"]
        install = ["apt-get", "install", *flags, "chromium-headless-shell"]
        subprocess.run(install, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
    else:
        install = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]
        subprocess.run(install, check=True)
