# Every target first installs the packages that it needs: see scripts/setup.sh.
# All of them build the release profile, so that they share one set of compiled dependencies.

BIN := $(or $(CARGO_TARGET_DIR),target)/release
SCRIPTS := .ci/run $(shell find scripts packaging soft-roce-setup tools -name "*.sh")

.PHONY: build demo test test-all lint bench deb
.NOTPARALLEL:

build: setup-build
	cargo build --release --workspace

demo: setup-demo build
	$(BIN)/rocecc-lab demo

test: setup-test lint build
	cargo test --release --workspace
	scripts/test-lab.sh

# Adds the slow tests: systemd, Slurm, Open MPI, rdma-core's suite and the long campaigns.
test-all: setup-test-all lint build
	cargo test --release --workspace -- --include-ignored
	scripts/test-lab.sh --include-ignored

lint:
	cargo fmt --all --check
	@# A macro declares the algorithms' modules, which hides them from cargo fmt.
	rustfmt --check --edition 2024 src/cc/*.rs
	cargo check --workspace --all-targets
	cargo clippy --workspace --all-targets -- -D warnings
	shellcheck $(SCRIPTS)

# JSON=FILE saves the rows. ONLY=NAME runs one group of scripts/bench.sh.
bench: setup-test-all build
	scripts/bench.sh "$(JSON)" $(ONLY)

deb: setup-deb
	packaging/build-deb.sh

setup-%:
	@scripts/setup.sh $*
