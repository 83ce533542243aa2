PYTHON ?= python3
BIN := .venv/bin

.PHONY: test quick floors newest demo torture bench interop servers

# TESTS=tests.amqp narrows trial, and JOBS=1 keeps it to one process.
RUN = -m tests $(if $(JOBS),--jobs=$(JOBS)) $(TESTS)

test: servers
	@$(BIN)/python $(RUN)

# The linters, and every test that needs no server.
quick: .venv/.installed-dev
	@$(BIN)/python $(RUN) --quick

# The quick tests, on the oldest dependencies that setup.py allows and on the newest Python.
floors newest: %: .venv-%/.installed
	@.venv-$@/bin/python $(RUN) --quick --no-lint

demo: .venv/.installed
	$(BIN)/twistd -n --pidfile= ruststream --config examples/warehouse/demo.toml

torture: servers
	$(BIN)/python -m tests.torture $(ARGS)

bench: servers
	$(BIN)/python -m benchmarks $(ARGS)

# Needs cargo, and minutes for its first build. It rewrites tests/interop/recorded/.
interop: servers
	nice cargo build --jobs 1 --locked --target-dir .tools/ruststream \
		--manifest-path tests/interop/ruststream/Cargo.toml
	$(BIN)/python -m twisted.trial tests.interop.live

# RabbitMQ, Artemis, ministack and PostgreSQL, into .tools/.
servers: .venv/.installed-dev
	$(BIN)/python -m tests.support

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.py pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: setup.py pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed

.venv-floors/.installed: setup.py pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) -m tests.support.floors > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable '.[dev]'
	@touch $@

.venv-newest/.installed: setup.py pyproject.toml
	rm -rf $(@D)
	micromamba create --yes --quiet --override-channels --channel conda-forge \
		--prefix "$(CURDIR)/$(@D)" python pip
	$(@D)/bin/python --version
	$(@D)/bin/python -m pip install --quiet --editable '.[dev]'
	@touch $@
