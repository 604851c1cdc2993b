/* As a library (-DVENDOR), a libmlx5 whose calls all work. As a program, a user of one of them. */
#include <stddef.h>
#include <string.h>

void *mlx5dv_devx_obj_create(void *context, const void *command, size_t length, void *answer, size_t room);
int mlx5dv_init_obj(void *objects, unsigned long mask);

#ifdef VENDOR
void *mlx5dv_devx_obj_create(void *context, const void *command, size_t length, void *answer, size_t room) { return answer; }
int mlx5dv_init_obj(void *objects, unsigned long mask) { return 0; }
#else
int main(int words, char **word)
{
    char answer;
    if (!strcmp(word[1], "queues"))
        return mlx5dv_init_obj(NULL, 1);
    const char *command = strcmp(word[1], "qp") ? "\x02\x00" : "\x05\x00";
    return mlx5dv_devx_obj_create(NULL, command, 2, &answer, 1) != &answer;
}
#endif
