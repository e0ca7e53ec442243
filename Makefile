PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: setup demo test test-all test-quick test-lowest test-gpu check-gpu lint

setup: $(VENV)/.ready

# The editable install brings the `diptych` command and the dependencies.
$(VENV)/.ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet $(PINS) --group dev --editable ".[onnx,dicom,heic,parquet,wandb,mlflow]"
	touch $@

demo: setup
	$(BIN)/python main.py --config demo --exp_dir runs/demo

test: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

# Also every method where `test` tries a few, and the rehearsal of `check-gpu`.
test-all: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Under two minutes on two cores: the mathematics, the readers, the stored formats, and the main commands end to end.
test-quick: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal tests/configs tests/utils tests/data/decoding \
	  tests/data/masks tests/data/sources tests/data/test_groups.py tests/models/test_losses.py tests/engine/report \
	  tests/engine/evaluation/test_intervals.py tests/engine/evaluation/test_splits.py tests/engine/commands/test_frozen.py \
	  tests/test_layout.py tests/test_releases.py tests/test_tutorial.py

# The tests in an environment of their own, where each "name>=X.Y" that we declare becomes "name==X.Y.*".
test-lowest:
	mkdir -p .venv-lowest
	grep -ohE '[a-z][a-z0-9-]*>=[0-9.]+' requirements.txt pyproject.toml | sed 's/>=\(.*\)/==\1.*/' > .venv-lowest/pins.txt
	$(MAKE) test VENV=.venv-lowest PINS="--constraint .venv-lowest/pins.txt"

test-gpu: setup
	DIPTYCH_TEST_GPU=1 $(BIN)/python -m pytest -q -rs -m gpu

check-gpu: setup
	$(BIN)/python benchmarks/check_gpu.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs the package under its own name, so it gets a link to this folder.
	links=$$(mktemp -d) && ln -s "$(CURDIR)" $$links/diptych && cd $$links && \
	  "$(CURDIR)/$(BIN)/mypy" --config-file diptych/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" diptych
