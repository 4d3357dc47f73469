PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
EXTRAS := airflow,benchmarks,celery,dev,encoder,feast,kubernetes,onnx
# Spark on a few rows leaves a core idle, so two files run side by side.
PYTEST := pytest -n 2 --dist loadfile
export PATH := $(BIN):$(PATH)
# Libraries are compiled when they are first imported. Without the cached result, every process would do that again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-long lint docs airflow java

demo: java $(INSTALLED)
	gme demo

test: java $(INSTALLED)
	$(PYTEST) -m "not slow and not long"

# Real servers and real data. It needs the system packages that .ci/run installs.
# By default, the files with one long test would come last, and leave a worker idle.
test-slow: java $(INSTALLED)
	$(PYTEST) -m "slow and not long" --no-loadscope-reorder

test-long: java $(INSTALLED)
	$(PYTEST) -m long --no-loadscope-reorder

lint: $(INSTALLED)
	ruff check
	ruff format --check
	mypy
	lint-imports

# Rewrites the reference pages from schemas/.
docs: $(INSTALLED)
	python docs/reference.py

airflow: java $(INSTALLED)
	gme demo --nights 0
	GME_CONFIG="$(CURDIR)/demo/gme.yml" AIRFLOW_HOME="$(CURDIR)/.airflow" examples/local_airflow.sh

java:
	@command -v "$${JAVA_HOME:+$$JAVA_HOME/bin/}java" >/dev/null || \
		{ echo 'Spark needs Java 17 or 21: install it, e.g. `apt-get install openjdk-17-jre-headless`.' >&2; exit 1; }

# uv installs the same versions as pip would, several times sooner.
$(INSTALLED): pyproject.toml constraints.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet uv
	"$(BIN)/uv" pip install --quiet --python "$(BIN)/python" -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@
