"""One subpackage for each paper. Each declares its experiments, which the registry discovers on import."""
