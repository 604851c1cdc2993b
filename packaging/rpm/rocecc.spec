# packaging/build-rpm.sh has built the files, and gives `staged` and `rocecc_version`.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
# The preloaded library defines libibverbs' symbol versions, and is no substitute for it.
%global __provides_exclude_from ^/usr/lib/rocecc/

Name:           rocecc
Version:        %{rocecc_version}
Release:        1
Summary:        Userspace congestion control for RDMA over Converged Ethernet
License:        MIT
# The package of this name holds the providers too.
Requires:       libibverbs
# For `systemctl reload`.
Requires:       /usr/bin/kill
Requires(post): systemd

%description
The roceccd service runs DCQCN, Swift, HPCC and other algorithms for RoCE
flows, and exports their state to Prometheus. As installed, it only observes.

The package also holds the rocecc command, an allreduce benchmark, a library
that paces unmodified verbs programs, a simulator and a Soft-RoCE lab.

%install
mkdir -p %{buildroot}
cp -a %{staged}/. %{buildroot}

%post
systemd-sysusers rocecc.conf || :
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset roceccd.service >/dev/null 2>&1 || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable roceccd.service >/dev/null 2>&1 || :
    systemctl stop roceccd.service >/dev/null 2>&1 || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # After an upgrade. Running jobs keep their limits across a restart, and register again.
    [ "$1" -eq 0 ] || systemctl try-restart roceccd.service || :
fi

%files
%defattr(-, root, root, -)
%dir /etc/rocecc
%config(noreplace) /etc/rocecc/*
%config(noreplace) /etc/default/roceccd
/usr/bin/*
/usr/sbin/*
/usr/lib/rocecc
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/share/rocecc
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/rocecc
%doc /usr/share/man/man?/*
