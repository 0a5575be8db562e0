PYTHON ?= python3
BIN := .venv/bin
# The development environment pins torch. The package itself takes a range.
TORCH := torch==2.13.0
DEVICE ?= cpu

.PHONY: demo quick test test-all gpu lint format bench notebooks

demo: .venv/.demo
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/silent_mistake.py

QUICK := guard/test_decisions.py guard/test_bad_steps.py guard/test_no_trace.py guard/test_healthy_runs.py \
	measure/test_true_numbers.py origin/test_provenance.py origin/test_samples.py diagnosis/test_diagnoser.py \
	history/test_samples.py project/test_surface.py project/test_pickles.py

quick: lint
	$(BIN)/pytest -n 2 $(QUICK:%=tests/%)

test: lint
	$(BIN)/pytest -n 2
	$(if $(shell command -v g++),$(BIN)/pytest -n 2 --stand-in,@echo "Skipped the tests on the stand-in device, which need g++.")
	$(if $(shell command -v chromium),,@echo "Skipped the tests of the report in a browser, which need chromium.")

test-all: test .venv/.heavy
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -m heavy

# These run in the Python that they find, offline. That needs a CUDA build of torch, lightning, transformers and pytest.
# Each part is sized to take under eight minutes, and the most telling come first.
GPU_PARTS := gpu-training gpu-kernels gpu-gpt2 gpu-resnet50 gpu-suites gpu-models gpu-ranks gpu-thin gpu-peers
GPU_TESTS := $(PYTHON) -m pytest -o addopts=--import-mode=importlib -m "not heavy" -q
GPU_TIMES := $(PYTHON) -m benchmarks.step_time --device cuda --steps 50
GPU_TOOLS := --only "guard only" defaults "grad, every step" "everything, every step" "check by hand"
.PHONY: has-gpu $(GPU_PARTS)

gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

has-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu: torch sees no CUDA device.')"

gpu-training: has-gpu
	$(GPU_TESTS) $(addprefix tests/cuda/,test_training.py test_device.py test_vendor_kernels.py)

gpu-kernels: has-gpu
	$(GPU_TESTS) tests/measure/kernels/test_conformance.py

gpu-suites: has-gpu
	TEST_DEVICE=cuda $(GPU_TESTS) $(addprefix tests/,measure/test_true_numbers.py guard/test_bad_steps.py origin/test_known_cases.py)

gpu-models: has-gpu
	$(GPU_TESTS) tests/cuda/test_real_models.py

gpu-ranks: has-gpu
	TEST_DEVICE=cuda $(GPU_TESTS) tests/cuda/test_strategies.py tests/integrations/test_distributed.py

gpu-gpt2 gpu-resnet50: gpu-%: has-gpu
	$(GPU_TIMES) --workloads $* $(GPU_TOOLS)

gpu-thin: has-gpu
	$(GPU_TIMES) --workloads mlp "thin GPT-2" "thin ResNet-50" $(GPU_TOOLS)

gpu-peers: has-gpu
	$(GPU_TIMES) --workloads gpt2 --only "defaults, plain torch" "defaults, rollback" "isnan loop" \
		"grad_norm + log_dict" detect_anomaly

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.heavy
	$(BIN)/python -m benchmarks.step_time --device $(DEVICE) --chart docs/images/overhead.png
	$(BIN)/python -m benchmarks.norms --device $(DEVICE)
	$(BIN)/python -m benchmarks.large_inputs
	$(BIN)/python -m benchmarks.history
	$(BIN)/python -m benchmarks.replay

notebooks: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter execute --inplace notebooks/*.ipynb
	rm -rf notebooks/lightning_logs

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable . scikit-learn
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@

.venv/.heavy: .venv/.dev
	$(BIN)/pip install --quiet $(TORCH) transformers accelerate peft trl deepspeed pytorch-forecasting chemprop
	touch $@
