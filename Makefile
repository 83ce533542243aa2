PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo torture bench servers

# make test TESTS=tests.amqp narrows trial; the linters always run.
test: servers
	@$(BIN)/python -m tests $(TESTS)

demo: .venv/.installed
	$(BIN)/twistd -n --pidfile= ruststream --config examples/warehouse/demo.toml

torture: servers
	$(BIN)/python -m tests.torture $(ARGS)

bench: servers
	$(BIN)/python -m benchmarks $(ARGS)

# RabbitMQ, Artemis and ministack, into .tools/.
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
