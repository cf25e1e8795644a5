from graphicl.common.malloc_tuning import tune_malloc

pytest_plugins = ["graphicl.plugin", "pytester"]

tune_malloc()  # In a clone, pytest takes the command's place.
