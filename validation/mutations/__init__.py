"""The mutations of `validation.mutation_testing`, and the code that installs one in a pytest process."""
