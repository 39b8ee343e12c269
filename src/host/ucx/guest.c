/* As it loads, UCX takes SIGHUP and the crash signals, and rewrites the code of mmap and its kin
 * under threads that may be running it. Its CUDA module starts the driver, which fixes
 * CUDA_VISIBLE_DEVICES and makes CUDA useless in forked children. Only the environment can stop
 * all that. setenv is not safe beside the program's threads, as it frees the array that they may be
 * reading, so a longer copy takes the array's place, and is cut back afterwards. */
#include "host/ucx/guest.h"

#include "base/error.h"
#include "host/ucx/devices.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct restraint {
    const char *variable;
    char *entry;
    bool even_with_rdma; /* whose registration cache depends on the rewriting */
} restraint;

#define RESTRAINT(variable, value, even_with_rdma) \
    { variable, variable "=" value, even_with_rdma }

static const restraint restraints[] = {
    RESTRAINT("UCX_HANDLE_ERRORS", "none", true),
    RESTRAINT("UCX_DEBUG_SIGNO", "0", true),
    RESTRAINT("UCX_VFS_ENABLE", "n", true),
    RESTRAINT("UCX_MODULES", "^cuda,rocm", true),
    RESTRAINT("UCX_MEM_EVENTS", "n", false),
    RESTRAINT("UCX_MEM_MMAP_HOOK_MODE", "none", false),
    RESTRAINT("UCX_MEM_CUDA_HOOK_MODE", "none", false),
};

/* Never released, since any thread may be reading it. */
static char **copy;

static size_t count_entries(char *const *entries) {
    size_t count = 0;
    while (entries && entries[count])
        count++;
    return count;
}

static muster_status add_restraints(void) {
    bool has_rdma = mu_machine_has_rdma();
    size_t count = count_entries(environ);
    /* After an attempt that failed, the last copy has room again. */
    if (!copy || environ != copy) {
        char **room = mmap(NULL, (count + MU_LENGTH(restraints) + 1) * sizeof *room,
                           PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (room == MAP_FAILED)
            return mu_out_of_memory();
        for (size_t i = 0; i < count; i++)
            room[i] = environ[i];
        copy = room;
        __atomic_store_n(&environ, copy, __ATOMIC_RELEASE);
    }
    for (const restraint *next = restraints; next < restraints + MU_LENGTH(restraints); next++) {
        if (!getenv(next->variable) && (next->even_with_rdma || !has_rdma))
            copy[count++] = next->entry;
    }
    return MUSTER_OK;
}

/* unsetenv frees nothing. */
static void remove_restraints(void) {
    for (size_t i = MU_LENGTH(restraints); i-- > 0;) {
        const restraint *next = &restraints[i];
        if (getenv(next->variable) == next->entry + strlen(next->variable) + 1)
            unsetenv(next->variable);
    }
}

muster_status mu_ucx_dlopen(const char *file, void **handle) {
    MU_TRY(add_restraints());
    *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    remove_restraints();
    return MUSTER_OK;
}
