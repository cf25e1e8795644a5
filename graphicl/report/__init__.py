"""Output of results as terminal text, JSON, HTML, Markdown, CSV, LaTeX and figures."""
