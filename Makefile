# make report [STUDY="softmax cummax"] [PRESET=smoke|quick|full] [DEVICE=cpu] [RUN=name] [REUSE=name] [PARAMS="k=v ..."]
# PYTHON=... uses an existing environment in place of .venv.

# Settings reach the commands as variables, never as shell text, so that any character in them is safe.
$(foreach name,STUDY PRESET DEVICE RUN REUSE PARAMS PYTHON,$(eval override $(name) := $$(value $(name))))
export STUDY PRESET DEVICE RUN REUSE PARAMS PYTHON

python = "$${PYTHON:-.venv/bin/python}"
# Two files run at once, so idle threads must not spin.
pytest = OMP_WAIT_POLICY=PASSIVE $(python) -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: report render doctor lab test test-fast test-device test-extras lint export bench calibrate install

report: install
	@set -f; exec $(python) -m opstudy report --preset="$${PRESET:-quick}" --device="$${DEVICE:-cpu}" \
		$${RUN:+--run="$$RUN"} $${REUSE:+--reuse="$$REUSE"} --params="$$PARAMS" $${STUDY:+--} $$STUDY

render: install
	@$(python) -m opstudy render -- "$$RUN"

doctor: install
	@$(python) -m opstudy doctor

# Vendors' containers run as root, which Jupyter otherwise refuses.
lab: install
	@JUPYTER_PREFER_ENV_PATH=1 $(python) -m jupyterlab --allow-root notebooks

test: install
	@$(pytest)

# Leaves out what starts a worker, a notebook or a browser.
test-fast: install
	@$(pytest) -m 'not slow and not extras'

# The tests that need an accelerator. With PYTHON=... nothing is installed, and Jupyter is not needed.
test-device: export PYTHONPATH := $(CURDIR)/lib$(if $(PYTHONPATH),:$(PYTHONPATH))
test-device: $(if $(PYTHON),,install)
	@echo "For a bug report, paste everything from here on."
	@$(python) -m opstudy doctor
	@DEVICE="$${DEVICE:-cuda}" $(python) -m pytest -q --tb=short --continue-on-collection-errors \
		$(addprefix tests/devices/test_,hardware.py cuda.py tf32.py triton_variants.py) $(wildcard tests/kernels/test_gpu.py)

# The slowest tests, and those that install more: studies' libraries, real models, Dask, Triton and other Pythons.
# Triton goes in a folder of its own, since a CUDA build of torch pins another version.
test-extras: install
	@$(python) -m pip install --quiet $$(grep -E '^(distributed|polars|transformers)==' constraints.txt)
	@$(python) -m pip install --quiet --no-deps --upgrade --target build/triton triton==3.9.0
	@$(pytest) -m extras

lint: install
	@$(python) -m ruff check
	@$(python) -m ruff format --check
	@$(python) -m mypy
	@$(python) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache

# After a change to a cell tagged `export`.
export: install
	@$(python) scripts/export.py

bench: install
	@$(python) benchmarks/kernels.py

calibrate: install
	@$(python) benchmarks/calibration.py
	@$(python) benchmarks/real_loops.py

install:
	@[ -n "$$PYTHON" ] || [ -x .venv/bin/pip ] || { \
		python3 -c 'import sys; sys.exit(0 if sys.version_info >= (3, 10) else "opstudy needs Python 3.10 or newer")' \
		&& python3 -m venv .venv; }
	@$(python) scripts/install.py
