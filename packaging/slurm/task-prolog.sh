#!/bin/sh
# Paces every Slurm task on a node that runs no Pyxis containers. In slurm.conf:
#   TaskProlog=/usr/lib/rocecc/slurm-task-prolog
# Slurm applies what this prints to the task's environment, and fails the task unless it exits with 0.
library=${0%/*}/librocecc_verbs.so
[ -r "$library" ] || exit 0
case ${LD_PRELOAD-} in
    # A step inherits it from its batch script.
    *librocecc_verbs.so*) ;;
    # After the user's own, because a sanitizer insists on being first.
    *) printf 'export LD_PRELOAD=%s\n' "${LD_PRELOAD:+$LD_PRELOAD:}$library" ;;
esac
# It forbids the pacer's thread, so the job would run unpaced.
echo 'unset MLX5_SINGLE_THREADED'
