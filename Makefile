# Every target first installs the packages that it needs: see scripts/setup.sh.
# Lints and tests share the profile `checked`, which is `release` with overflow checks.

TARGET := $(or $(CARGO_TARGET_DIR),target)
BIN := $(TARGET)/release
SCRIPTS := .ci/run $(shell find scripts packaging soft-roce-setup tools -name "*.sh")
PYTHON := $(shell find scripts tools -name "*.py")

.PHONY: build build-checked demo test test-all test-aarch64 compat lint bench results deb rpm
.NOTPARALLEL:

build: setup-build
	cargo build --release --workspace

demo: setup-demo build
	$(BIN)/rocecc-lab demo

# With a test among the targets, it has the tests' features, and they need not compile everything again.
build-checked: setup-build
	cargo build --profile checked --workspace --lib --bins --test stored

# A failing test hides no other.
run-tests = cargo test --profile checked --workspace --no-fail-fast -- $(1); \
	status=$$?; scripts/test-lab.sh $(1) && exit $$status

test: setup-test lint build-checked
	$(call run-tests)

# Adds the slow tests: systemd, Slurm, Open MPI, Mooncake, rdma-core's suite, packages and long fuzzing.
test-all: setup-test-all lint build-checked
	$(call run-tests,--include-ignored)

# Upgrades the last release's daemons to today's under a running job.
compat: setup-compat
	scripts/compat/run.sh

lint:
	cargo fmt --all --check
	@# A macro declares the algorithms' modules, which hides them from cargo fmt.
	rustfmt --check --edition 2024 src/core/cc/*.rs
	cargo check --profile checked --workspace --all-targets
	cargo clippy --profile checked --workspace --all-targets -- -D warnings
	cargo clippy --profile checked --workspace --test lab -- -D warnings
	shellcheck $(SCRIPTS)
	flake8 --max-line-length 120 $(PYTHON)
	mypy --strict --ignore-missing-imports --cache-dir $(TARGET)/mypy $(PYTHON)

# JSON=FILE saves the rows. ONLY=NAME runs one group of scripts/bench.sh.
bench: setup-test-all build
	scripts/bench.sh "$(JSON)" $(ONLY)

# The simulated part of docs/performance-results.md.
results: setup-build
	scripts/results.sh

# ARCH=aarch64 builds for another architecture than this host's.
deb: setup-deb
	packaging/build-deb.sh

rpm: setup-rpm
	packaging/build-rpm.sh

# The library's pure tests, the NEON kernels' among them, under qemu-user.
test-aarch64:
	@ARCH=aarch64 scripts/setup.sh deb
	packaging/tests/aarch64.sh

setup-%:
	@scripts/setup.sh $*
