#!/bin/bash
# Starts a one-node Slurm in the guest from the packages in the current folder, and runs the arguments.
# SITE_CONFIG is added to slurm.conf.
set -euo pipefail
shopt -s nullglob
for package in *.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C /; done
for program in slurmctld slurmd slurmstepd; do
    [[ -e /usr/sbin/$program ]] || ln -s $program-wlm /usr/sbin/$program
done

mount -t tmpfs cgroup /sys/fs/cgroup
mkdir -p /etc/slurm /run/slurm/{controller,node}
echo 'CgroupPlugin=cgroup/v1' >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<CONFIG
ClusterName=lab
SlurmctldHost=$HOSTNAME
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MessageTimeout=60
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm/controller
SlurmdSpoolDir=/run/slurm/node
NodeName=$HOSTNAME CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
${SITE_CONFIG-}
CONFIG
slurmctld
slurmd
until [[ $(sinfo --noheader --format %T) == idle ]]; do
    ((SECONDS < 300)) || { echo "the node did not come up" >&2; exit 1; }
    sleep 1
done
"$@"
