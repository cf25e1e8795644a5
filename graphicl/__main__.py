"""The entry point of `python -m graphicl`."""

from graphicl.cli import main

main()
