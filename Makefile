PYTHON ?= python3
BIN := .venv/bin
XLA_ENV ?= .xla
LOWEST_ENV ?= .lowest
export COLAB_OVERLAY ?= $(CURDIR)/.colab
# conda-forge's Quarto works only inside its environment, so one installed by `make tools` is run through micromamba.
WITH_QUARTO := $(if $(wildcard .tools/bin/quarto),micromamba run -p "$(CURDIR)/.tools",)
NBDEV := PYTHONPATH="$(CURDIR)/tools" $(WITH_QUARTO) $(BIN)/nbdev
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -ra
# mypy uses one core, so it runs beside the tests. Either one's failure fails the target.
with_mypy = $(BIN)/mypy & types=$$!; $(1); status=$$?; wait $$types || { echo "mypy failed: see above."; exit 1; }; exit $$status
QUICK := $(patsubst %,tests/test_%.py,book cli kernels pretrain finetune seq2seq generate evaluate keeping_work stored tokens own_code released_docs) \
	-k "not (two_devices or two_ranks or compiled_run)"
# `make lowest` adds these, for the libraries that the quick tests do not reach.
RANGES := $(patsubst %,tests/test_%.py,reading layouts hub_datasets gguf server platforms recent_models)

.PHONY: demo test check lint style lab export outputs docs docs-test figures readme tools quarto xla lowest

demo: .venv/installed ## Train on the built-in text for a minute, and print samples
	run=$$($(BIN)/lmbook train --time 60s) && $(BIN)/lmbook generate "$$run" --prompt "The" -n 3 --max-tokens 80

test: style $(COLAB_OVERLAY)/installed ## Every notebook in a fresh kernel, tests/, the export check, the layers, ruff and mypy
	$(call with_mypy,$(PYTEST))

check: style ## Lint and the most telling quick tests, in about two minutes
	$(call with_mypy,$(PYTEST) -m "not download and not gpu" $(QUICK))

lint: style
	$(BIN)/mypy

style: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet nbs tests tools
	$(BIN)/lint-imports --no-logo

xla: $(XLA_ENV)/installed ## Train each job on XLA's CPU device, in an environment of its own (7 GB on x86 Linux)
	PJRT_DEVICE=CPU XLA_FLAGS=--xla_backend_optimization_level=0 PYTHONPATH="$(CURDIR)" $(XLA_ENV)/bin/pytest -m xla tests/test_xla.py

lowest: $(LOWEST_ENV)/installed ## The quick tests on the lowest version of everything that pyproject.toml allows
	PYTHONPATH="$(CURDIR)" $(LOWEST_ENV)/bin/pytest -ra -m "not download and not gpu" $(filter-out tests/test_book.py,$(QUICK)) $(RANGES)

lab: .venv/installed ## Open the book in JupyterLab
	$(BIN)/lmbook lab nbs

export: .venv/installed ## Format the notebooks, and write lmbook/ from them
	$(BIN)/python tools/address.py
	$(BIN)/ruff format --quiet nbs tests tools
	$(BIN)/nbdev-export

outputs: export ## Run notebooks and store their outputs: all, or CHAPTERS="05_gpt source/read/corpus"
	$(BIN)/python tests/book.py --full $(CHAPTERS)

figures: .venv/installed ## Write the benchmarks page and the README's table from nbs/reference/benchmarks.json
	$(BIN)/python tools/figures.py
	$(MAKE) readme

readme: quarto .venv/installed ## Write README.md from nbs/index.ipynb
	$(NBDEV)-readme
	$(BIN)/python tools/book_site.py readme

docs: quarto .venv/installed ## Build the site in _docs/ and check its links, or only CHAPTERS="05_gpt reference/api"
	$(WITH_QUARTO) $(BIN)/python tools/book_site.py docs $(CHAPTERS)

docs-test: .venv/installed ## Read every page of _docs/ in Chromium; `make test` reads only a few
	BOOK_SITE=_docs $(BIN)/pytest tests/test_site.py

tools: ## Put Quarto, llama.cpp and actionlint from conda-forge in .tools/
	micromamba create -y -q -p "$(CURDIR)/.tools" -c conda-forge quarto llama.cpp actionlint

quarto:
	@test -n '$(WITH_QUARTO)' || command -v quarto >/dev/null || \
		{ echo "This needs Quarto. Install it from quarto.org, or run 'make tools' if you have micromamba."; exit 2; }

# Tests compare our losses with TRL's. It is in no extra, since it needs a newer accelerate than our floor.
# pip compiles all but an editable package, which would be compiled at every start where Python writes no bytecode.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lmbook needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[dev]" trl
	$(BIN)/python -m compileall -q lmbook
	touch $@

$(COLAB_OVERLAY)/installed: tests/colab.txt .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target "$(COLAB_OVERLAY)" -r tests/colab.txt
	touch "$@"

# Each floor becomes a pin, so a floor must be a release, and all must install together.
$(LOWEST_ENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST_ENV)
	grep -oE '"[[:alnum:]-]+>=[[:alnum:].]+,' pyproject.toml | tr -d '",' | sed 's/>=/==/' > $(LOWEST_ENV)/constraints.txt
	$(LOWEST_ENV)/bin/pip install -c $(LOWEST_ENV)/constraints.txt ".[dev]"
	touch $@

# torch-xla works only with the torch of its own release, which is older than our pin.
$(XLA_ENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(XLA_ENV)
	grep -v '^torch==' constraints.txt > $(XLA_ENV)/constraints.txt
	$(XLA_ENV)/bin/pip install -c $(XLA_ENV)/constraints.txt torch==2.9.0 torch-xla==2.9.0 ".[lora]" hypothesis pytest
	touch $@
