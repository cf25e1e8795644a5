"""The cache of measurements, whose keys are digests of the data and code that computed them."""
