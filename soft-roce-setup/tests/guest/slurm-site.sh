#!/bin/bash
# With the plug-in, jobs that never mention rocecc obey a cap on their Slurm job id. It runs in
# the guest, with the package as its argument.
set -euo pipefail
here=$(dirname "$0")
if [[ $1 == *.deb ]]; then
    dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C / ./usr/lib/rocecc
    mkdir -p /etc/slurm
    printf '%s\n' "required $PWD/container.so" 'optional /usr/lib/rocecc/librocecc_slurm.so' >/etc/slurm/site-plugins.conf
    export SITE_CONFIG=$'PlugStackConfig=/etc/slurm/site-plugins.conf\nFirstJobId=700'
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
echo "== a container without the library runs unpaced and without a warning, in a paced step too"
[[ $(srun env HIDE=/usr/lib/rocecc srun --overlap printenv LD_PRELOAD HIDE 2>&1 | head -n 1) == /usr/lib/rocecc ]]
echo "== the task prolog still serves a site that has no containers"
[[ $(/usr/lib/rocecc/slurm-task-prolog) == 'export LD_PRELOAD=/usr/lib/rocecc/librocecc_verbs.so'* ]]
echo "== a node without the package runs the job unpaced"
rm -r /usr/lib/rocecc
srun "$here/write.sh" 12 20
