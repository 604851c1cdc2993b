#!/bin/bash
# Builds target/rpm/rocecc-VERSION-1.ARCH.rpm, and prints that path.
# toolchain/env.sh describes ARCH and SYSROOT.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/stage.sh
stage

mv "$root"/usr/share/zsh/{vendor-completions,site-functions}
name=rocecc-$version-1.$arch.rpm
rpmbuild -bb --quiet --target "$arch" --dbpath "$work/database" --define "_topdir $work/rpm" \
    --define "_rpmdir $target/rpm" --define "_rpmfilename $name" \
    --define "rocecc_version $version" --define "staged $root" packaging/rpm/rocecc.spec >&2
echo "$target/rpm/$name"
