PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup claims test test-unit lint benchmark gpu-check calibration error-rates architectures faults docs

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[adapters,dev,vision]'
	touch $@

claims: setup
	$(BIN)/pytest claims -m gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests start Python anew, so bytecode is kept even where the machine turns that off.
test: lint
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest tests --numprocesses=2 --dist=worksteal $(ARGS)

test-unit: setup
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest tests/unit -m "not (slow or network or browser)" \
		--numprocesses=2 --dist=worksteal $(ARGS)

benchmark: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmark]'
	$(BIN)/pytest benchmarks --benchmark-columns=min,median,rounds $(ARGS)

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

calibration: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.family_search

error-rates: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.profile_agreement
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.estimator_calibration
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.interval_coverage
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.sequential_error_rates
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.false_positive_rate

architectures: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m validation.architectures

faults: setup
	$(BIN)/python -m validation.mutation_testing

# PUBLISHED is a clone of the first paper's repository.
docs: setup
	$(BIN)/python docs/make_pages.py $(PUBLISHED)
