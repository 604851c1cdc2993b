#!/bin/bash
# Builds target/debian/rocecc_VERSION_ARCHITECTURE.deb, and prints that path.
# DEBFULLNAME and DEBEMAIL name its maintainer. toolchain/env.sh describes ARCH and SYSROOT.
set -euo pipefail
cd "$(dirname "$0")/.."
source packaging/stage.sh
stage

declare -A debian_names=([x86_64]=amd64 [aarch64]=arm64)
architecture=${debian_names[$arch]}
maintainer="${DEBFULLNAME:-The rocecc project} <${DEBEMAIL:-rocecc@example.invalid}>"
printf 'rocecc (%s) unstable; urgency=medium\n\n  * Built from the source tree.\n\n -- %s  %s\n' \
    "$version-1" "$maintainer" "$(date --rfc-email --date "@$SOURCE_DATE_EPOCH")" >"$docs/changelog.Debian"
gzip -9n "$docs/changelog.Debian"

install -D --mode 755 --target-directory "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
(cd "$root" && find etc -type f -printf '/%p\n' | sort) >"$root/DEBIAN/conffiles"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
control=$(<packaging/debian/control)
control=${control/@VERSION@/"$version-1"}
control=${control/@ARCHITECTURE@/"$architecture"}
control=${control/@MAINTAINER@/"$maintainer"}
control=${control/@SIZE@/"$(du -sk --apparent-size "$root" | cut -f1)"}
echo "${control/@GLIBC@/"$(glibc_needed)"}" >"$root/DEBIAN/control"

mkdir -p "$target/debian"
package=$target/debian/rocecc_$version-1_$architecture.deb
# Ubuntu's default, zstd, is unknown to Debian before 12.
dpkg-deb --root-owner-group -Zxz --build "$root" "$package" >/dev/null
echo "$package"
