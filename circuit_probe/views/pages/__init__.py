"""HTML pages that need no network. Their scripts and style are in `web/`."""
