#!/bin/bash
# With the task prolog, jobs that never mention rocecc obey a cap on their Slurm job id. It runs in
# the guest, with the package as its argument.
set -euo pipefail
here=$(dirname "$0")
if [[ $1 == *.deb ]]; then
    dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C / ./usr/lib/rocecc
    export SITE_CONFIG=$'TaskProlog=/usr/lib/rocecc/slurm-task-prolog\nFirstJobId=700'
    exec "$here/slurm.sh" "$0" jobs
fi

rocecc set --job '70*' --max-rate 4Mbps >/dev/null
capped=("$here/write.sh" 3.6 4.2)
echo "== outside Slurm, the same name is not paced"
SLURM_JOB_ID=700 "$here/write.sh" 12 20
echo "== srun"
srun "${capped[@]}"
echo "== srun, with no environment"
srun --export=NONE "${capped[@]}"
echo "== a batch script"
sbatch --wait --output /run/batch.log --wrap "${capped[*]}"
cat /run/batch.log
echo "== a step in a step keeps the user's library first, and gets ours once"
preloads=$(LD_PRELOAD=libm.so.6 srun srun --overlap printenv LD_PRELOAD)
[[ $preloads == libm.so.6:/usr/lib/rocecc/librocecc_verbs.so ]]
echo "== a node without the library runs the job unpaced"
rm /usr/lib/rocecc/librocecc_verbs.so
srun "$here/write.sh" 12 20
