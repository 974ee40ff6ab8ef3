PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-deps
COMPILE := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --generate-hashes \
	--no-header --no-annotate --extra all
CLIENT_TESTS := build/clients/bin/python -m pytest --confcutdir tests/clients
PROTO := service/codecs/oip/proto
PROTOC := $(BIN)/python -m grpc_tools.protoc
DESCRIPTORS := $(PROTO)/descriptors.binpb

export ORT_DISABLE_TELEMETRY := 1

.PHONY: run test test-clients test-triton test-docs test-libraries test-real-models soak test-large test-gpu-minilm gpu-report test-image test-compose test-kubernetes conformance lint lint-js bench bench-gpu bench-console bench-parse bench-edit bench-quantize bench-shortcuts bench-binary bench-ensemble bench-trace bench-store bench-overload bench-tables fuzz fuzz-merging batching-table proto lock reference

# Serve the example model. Pass further flags as ARGS="--port 9000".
run: .venv/runtime
	$(BIN)/ortserve serve docs/examples/iris.onnxtxt --config config.yaml $(ARGS)

# More processes than cores, since most tests wait for a server.
test: .venv/development
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# A Vulkan driver that computes on the CPU, on which the GPU tests run where there is no card. Debian's is too old.
build/lavapipe:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge mesa-lavapipe

# The OpenTelemetry Collector's OTLP receiver, to which the tests send spans. conda-forge has it only inside this viewer.
build/otel-tui:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge otel-tui=0.7.1

# MiniLM through the GPU pool, on every path. It takes a minute on the software driver.
test-gpu-minilm: .venv/development
	$(BIN)/pytest -m slow $(ARGS)

# The GPU tests and benchmarks on whatever card is present, as one page in build/gpu-report.md. It works offline.
gpu-report: .venv/development
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

# Triton's and KServe's own clients against a server. Their stubs claim the same names, so each has a process.
test-clients: .venv/runtime build/clients/installed build/perf-analyzer/installed
	$(CLIENT_TESTS) tests/clients/triton $(ARGS)
	$(CLIENT_TESTS) tests/clients/kserve $(ARGS)

# The real Triton and ortserve on one repository of Python models and ensembles. Needs Linux on x86-64, and Python 3.11 or 3.12.
test-triton: .venv/runtime build/clients/installed build/peers/installed
	$(CLIENT_TESTS) tests/clients/beside_triton $(ARGS)

build/clients/installed: tests/clients/requirements.lock
build/peers/installed: benchmarks/peers/requirements.lock
build/clients/installed build/peers/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --require-hashes -r $^
	touch $@

# It needs glibc 2.38, which conda-forge has for the systems that do not.
build/perf-analyzer/installed: tests/clients/perf-analyzer.lock | $(BIN)/python
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		sysroot_linux-64=2.39 libstdcxx libzlib
	$(INSTALL) --require-hashes --platform manylinux_2_38_x86_64 --target $(@D)/wheel -r $<
	touch $@

# The parts of the manual that install something: the README's `pip install .`, and the PyTorch example.
test-docs: .venv/development build/torch/installed
	$(BIN)/pytest -m installs --numprocesses 2 tests/docs $(ARGS)

# Text and images through a server, beside sentence-transformers and transformers, on small models with random weights.
test-libraries: .venv/development build/torch/installed build/libraries/installed
	$(BIN)/pytest -m installs tests/libraries $(ARGS)

# The same on seven real models. ARGS="-k vit" picks one. Their exports stay in build/library-models.
test-real-models: .venv/development build/torch/installed build/libraries/installed
	$(BIN)/pytest -m pretrained -s tests/libraries $(ARGS)

build/torch/installed: tests/docs/torch.txt
build/libraries/installed: tests/libraries/requirements.txt
build/torch/installed build/libraries/installed: | $(BIN)/python
	rm -rf $(@D)
	$(INSTALL) --no-compile --target $(@D) -r $<
	touch $@

# Writes docs/reference.md from the code and config.yaml. `make test` fails while that page is out of date.
reference: .venv/runtime
	$(BIN)/python -m docs.generate

# Uploads a model of over 2 GB; needs about 10 GB of free disk.
test-large: .venv/development
	$(BIN)/pytest -m large $(ARGS)

# onnx's node cases through a server. ARGS="gemm" picks cases by name, "--resume" goes on,
# and "--provider webgpu" runs them on a GPU.
conformance: .venv/development
	$(BIN)/python -m conformance $(ARGS)

# Builds both images and runs them; ARGS="-k cpu" picks one. Needs root, buildah, debootstrap and 15 GB of disk.
test-image: .venv/development | build/lavapipe
	$(BIN)/pytest -m tools -s tests/deploy/test_image.py $(ARGS)

test-compose test-kubernetes: test-%: .venv/development | build/tools
	PATH="$(CURDIR)/build/tools/bin:$$PATH" $(BIN)/pytest -m tools tests/deploy/test_$*.py $(ARGS)

# Debian's Prometheus cannot discover pods.
build/tools:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge \
		docker-compose etcd kubernetes-client kubernetes-server prometheus

# Ten minutes of checked requests, against two replicas that are restarted and killed. Needs nginx.
soak: .venv/development
	$(BIN)/python -m tests.soak $(ARGS)

lint: .venv/development lint-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The console's JavaScript. ARGS=--write formats it, and mends what is safe to.
lint-js: | build/biome
	build/biome/bin/biome check --error-on-warnings $(ARGS)

build/biome:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge biome=2.4.10

# ortserve beside its peers; ARGS="--help" shows how to pick a part. Needs wrk, h2load, Linux on x86-64, and Python 3.11 or 3.12.
bench: .venv/development build/peers/installed build/torch/installed build/libraries/installed
	$(BIN)/python -m benchmarks $(ARGS)

# The benchmarks of gpu-report alone. ARGS="--parts peers" needs `make build/peers/installed` and wrk.
bench-gpu: .venv/development
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Needs chromium.
bench-console: .venv/development
	$(BIN)/python -m benchmarks.console

bench-parse: .venv/development
	$(BIN)/python -m benchmarks.parsing

bench-edit: .venv/development
	$(BIN)/python -m benchmarks.editing $(ARGS)

# Many models, and load and delete cycles. The figures for S3 need seaweedfs.
bench-store: .venv/development
	$(BIN)/python -m benchmarks.store $(ARGS)

bench-quantize: .venv/development
	$(BIN)/python -m benchmarks.quantizing $(ARGS)

bench-shortcuts: .venv/development
	$(BIN)/python -m benchmarks.shortcuts

bench-binary: .venv/development
	$(BIN)/python -m benchmarks.binary

# The example's ensemble beside Triton. Needs wrk, and what test-triton needs.
bench-ensemble: .venv/development build/peers/installed
	$(BIN)/python -m benchmarks.ensemble $(ARGS)

bench-tables: .venv/development
	$(BIN)/python -m benchmarks.tables $(ARGS)

bench-trace: .venv/development
	$(BIN)/python -m benchmarks.tracing

bench-overload: .venv/development
	$(BIN)/python -m benchmarks.overload $(ARGS)

# The fuzz tests, for longer and with a new seed. FUZZ_EXAMPLES=5000 sets the length, and FUZZ_SEED repeats a run.
fuzz: .venv/development
	FUZZ_EXAMPLES=$${FUZZ_EXAMPLES:-500} FUZZ_SEED=$${FUZZ_SEED:-$$$$} $(BIN)/pytest tests/fuzz $(ARGS)

# Random graphs, merged and padded beside bare onnxruntime. FUZZ_GRAPHS sets their number, and FUZZ_SEED repeats a run.
fuzz-merging: .venv/development
	FUZZ_GRAPHS=$${FUZZ_GRAPHS:-2000} FUZZ_SEED=$${FUZZ_SEED:-$$$$000} $(BIN)/pytest -s tests/scheduling/test_random_graphs.py tests/scheduling/test_random_bodies.py $(ARGS)

# Which of twenty common models merge and pad. ARGS="minilm bert" picks some. Their files stay in build/batching-models.
batching-table: .venv/development build/torch/installed build/libraries/installed
	$(BIN)/python -m benchmarks.batching_table $(ARGS)

# Run it after changing a .proto file, and commit the result, so that an installation needs no compiler.
proto: .venv/development
	$(PROTOC) --proto_path $(PROTO) --descriptor_set_out $(DESCRIPTORS) $(sort $(wildcard $(PROTO)/*.proto))

# Needs uv.
lock:
	$(COMPILE) --group dev -o requirements-dev.lock
	$(COMPILE) --constraint requirements-dev.lock -o requirements.lock
	$(COMPILE) --constraint requirements-dev.lock --extra cuda -o deploy/locks/gpu.lock
	$(COMPILE) --constraint requirements-dev.lock --override deploy/locks/cpu.overrides \
		--no-emit-package onnxruntime-gpu -o deploy/locks/cpu.lock
	echo hatchling | $(filter-out pyproject.toml --extra all,$(COMPILE)) - --constraint requirements-dev.lock \
		-o deploy/locks/build.lock
	$(filter-out pyproject.toml --extra all,$(COMPILE)) tests/clients/requirements.in -o tests/clients/requirements.lock
	grep -oE '^(onnxruntime-gpu|orjson)==[^ ]+' requirements-dev.lock | \
		$(filter-out pyproject.toml --extra all --universal,$(COMPILE)) - benchmarks/peers/requirements.in \
		--python-platform x86_64-manylinux_2_35 -o benchmarks/peers/requirements.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ortserve needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/runtime: requirements.lock pyproject.toml | $(BIN)/python
	$(INSTALL) --require-hashes -r requirements.lock
	$(INSTALL) --editable .
	touch $@

.venv/development: requirements-dev.lock .venv/runtime
	$(INSTALL) --require-hashes -r requirements-dev.lock
	touch $@
