#include "run/environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_OWN_VARIABLES = 32 };

static bool set_text(run_environment *self, const char *variable, const char *value) {
    if (asprintf(&self->entries[self->own_count], "%s=%s", variable, value) < 0)
        return false;
    self->own_count++;
    return true;
}

static bool set_default(run_environment *self, const char *variable, const char *value) {
    return getenv(variable) || set_text(self, variable, value);
}

static bool set_number(run_environment *self, const char *variable, int value) {
    char digits[16];
    snprintf(digits, sizeof digits, "%d", value);
    return set_text(self, variable, digits);
}

static bool set_torchrun_variables(run_environment *self, const run_options *options,
                                   const run_cluster *cluster, int local_rank) {
    int rank = run_cluster_rank(cluster, local_rank);
    return set_number(self, "RANK", rank) && set_number(self, "WORLD_SIZE", cluster->world_size) &&
           set_number(self, "LOCAL_RANK", local_rank) &&
           set_number(self, "LOCAL_WORLD_SIZE", options->ranks) &&
           set_number(self, "GROUP_RANK", options->node_rank) &&
           set_number(self, "GROUP_WORLD_SIZE", options->nodes) &&
           set_text(self, "ROLE_NAME", "default") && set_number(self, "ROLE_RANK", rank) &&
           set_number(self, "ROLE_WORLD_SIZE", cluster->world_size) &&
           set_text(self, "MASTER_ADDR", cluster->host) &&
           set_number(self, "MASTER_PORT", cluster->port) &&
           set_text(self, "TORCHELASTIC_USE_AGENT_STORE", "True") &&
           set_text(self, "TORCHELASTIC_RUN_ID", "muster") &&
           set_number(self, "TORCHELASTIC_RESTART_COUNT", 0) &&
           set_number(self, "TORCHELASTIC_MAX_RESTARTS", 0) &&
           (options->ranks == 1 || set_default(self, "OMP_NUM_THREADS", "1"));
}

/* NCCL refuses two ranks on one GPU unless it takes them for different machines, between which it
 * then uses sockets. */
static bool set_gpu_sharing(run_environment *self, const run_options *options, int rank) {
    char host[32];
    snprintf(host, sizeof host, "muster-rank-%d", rank);
    return set_text(self, "NCCL_HOSTID", host) && set_default(self, "NCCL_IB_DISABLE", "1") &&
           set_default(self, "NCCL_RAS_ENABLE", "0") &&
           (options->nodes > 1 || set_default(self, "NCCL_SOCKET_IFNAME", "lo"));
}

static bool is_overridden(const run_environment *self, const char *inherited) {
    for (int i = 0; i < self->own_count; i++) {
        if (strncmp(self->entries[i], inherited, strcspn(self->entries[i], "=") + 1) == 0)
            return true;
    }
    return false;
}

static void inherit(run_environment *self) {
    char **next = self->entries + self->own_count;
    for (char **inherited = environ; *inherited; inherited++) {
        if (!is_overridden(self, *inherited))
            *next++ = *inherited;
    }
}

bool run_environment_make(run_environment *self, const run_options *options,
                          const run_cluster *cluster, const char *socket_name, int local_rank,
                          int restart_count) {
    size_t inherited = 0;
    while (environ[inherited])
        inherited++;
    *self = (run_environment){calloc(MOST_OWN_VARIABLES + inherited + 1, sizeof(char *)), 0};
    bool is_made = self->entries && set_torchrun_variables(self, options, cluster, local_rank) &&
                   set_number(self, "MUSTER_RESTART_COUNT", restart_count) &&
                   set_number(self, "MUSTER_SPARE", restart_count > 0 && cluster->has_spares) &&
                   set_text(self, "MUSTER_LAUNCHER_SOCKET", socket_name) &&
                   (!options->label || set_default(self, "PYTHONUNBUFFERED", "1")) &&
                   (!options->torch || set_text(self, "MUSTER_TORCH_REPLACE", "nccl,gloo")) &&
                   (!options->share_gpu ||
                    set_gpu_sharing(self, options, run_cluster_rank(cluster, local_rank)));
    if (is_made)
        inherit(self);
    return is_made;
}

void run_environment_free(run_environment *self) {
    for (int i = 0; i < self->own_count; i++)
        free(self->entries[i]);
    free(self->entries);
}
