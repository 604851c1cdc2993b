#!/bin/bash
# Builds target/debian/rocecc_VERSION_ARCHITECTURE.deb, and prints that path.
# DEBFULLNAME and DEBEMAIL name its maintainer.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

cargo build --release --workspace
target=${CARGO_TARGET_DIR:-target}
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-1
architecture=$(dpkg --print-architecture)
maintainer="${DEBFULLNAME:-The rocecc project} <${DEBEMAIL:-rocecc@example.invalid}>"
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}

# dpkg-shlibdeps expects a source tree, with the package's files under debian/NAME.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/rocecc
docs=$root/usr/share/doc/rocecc
compiled=()

add_compiled() {
    install -D --mode "$1" --strip "$target/release/$2" "$root/$3/$2"
    compiled+=("$root/$3/$2")
}

add_program() {
    add_compiled 755 "$1" "$2"
    "$target/release/$1" --write-manual "$root/usr/share"
}

add_file() { install -D --mode 644 "$1" "$root/$2"; }

for program in rocecc rocecc-allreduce rocecc-lab rocecc-sim; do add_program "$program" usr/bin; done
add_program roceccd usr/sbin
mkdir "$root/usr/share/man/man8"
sed 's/^\.TH roceccd 1/.TH roceccd 8/' "$root/usr/share/man/man1/roceccd.1" >"$root/usr/share/man/man8/roceccd.8"
rm "$root/usr/share/man/man1/roceccd.1"
add_compiled 644 librocecc_verbs.so usr/lib/rocecc
add_file daemon/roceccd.service usr/lib/systemd/system/roceccd.service
add_file daemon/roceccd.toml etc/rocecc/roceccd.toml
add_file packaging/debian/default etc/default/roceccd
add_file packaging/debian/sysusers.conf usr/lib/sysusers.d/rocecc.conf
add_file LICENSE usr/share/doc/rocecc/copyright
mkdir -p "$root/usr/share/rocecc"
cp -r --no-preserve=mode scenarios monitoring "$root/usr/share/rocecc"
rm -r "$root/usr/share/rocecc/monitoring/tests"
cp -r --no-preserve=mode README.md docs "$docs"
printf 'rocecc (%s) unstable; urgency=medium\n\n  * Built from the source tree.\n\n -- %s  %s\n' \
    "$version" "$maintainer" "$(date --rfc-email --date "@$SOURCE_DATE_EPOCH")" >"$docs/changelog.Debian"
gzip -9n "$docs/changelog.Debian" "$root"/usr/share/man/man?/*

install -D --mode 755 --target-directory "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
(cd "$root" && find etc -type f -printf '/%p\n' | sort) >"$root/DEBIAN/conffiles"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
printf 'Source: rocecc\n\nPackage: rocecc\nArchitecture: any\n' >"$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps --warnings=0 -O "${compiled[@]}")
control=$(<packaging/debian/control)
control=${control/@VERSION@/"$version"}
control=${control/@ARCHITECTURE@/"$architecture"}
control=${control/@MAINTAINER@/"$maintainer"}
control=${control/@SIZE@/"$(du -sk --apparent-size "$root" | cut -f1)"}
echo "${control/@LIBRARIES@/"${libraries#shlibs:Depends=}"}" >"$root/DEBIAN/control"

mkdir -p "$target/debian"
package=$target/debian/rocecc_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
