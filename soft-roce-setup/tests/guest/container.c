/* Stands in for Pyxis, which enters its container in this hook. HIDE names a folder that the image lacks. */
#define _GNU_SOURCE
#include <sched.h>
#include <slurm/spank.h>
#include <stddef.h>
#include <sys/mount.h>

SPANK_PLUGIN(container, 1);

int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
    char folder[256];
    (void)count, (void)arguments;
    if (spank_getenv(spank, "HIDE", folder, sizeof folder) != ESPANK_SUCCESS)
        return 0;
    if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
        return -1;
    return mount("none", folder, "tmpfs", 0, NULL);
}
