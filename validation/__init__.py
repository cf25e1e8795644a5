"""Long statistical and mutation runs, which `make test` only samples."""
