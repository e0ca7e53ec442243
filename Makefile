PYTHON ?= python3
BIN = .venv/bin

.PHONY: setup demo test test-gpu check-gpu lint

setup: .venv/.ready

# The editable install brings the `diptych` command and the dependencies.
.venv/.ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable ".[onnx,dicom,heic,parquet,wandb,mlflow]"
	touch $@

demo: setup
	$(BIN)/python main.py --config demo --exp_dir runs/demo

test: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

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
