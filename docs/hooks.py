"""Builds the site from the repository's own paths, so that a link works there and on a git host alike."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = ("README.md", "docs/**/*.md", "docs/assets/*.svg", "docs/assets/*.css")
LINKED = ("examples/*.py", "notebooks/*.ipynb")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = (path.relative_to(ROOT) for pattern in PUBLISHED + LINKED for path in sorted(ROOT.glob(pattern)))
    return Files([*theme, *(File(str(path), str(ROOT), config.site_dir, False) for path in paths)])
