"""Pure functions that compute an estimate and its confidence interval from measurements."""
