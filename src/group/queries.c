/* The calls that tell about a group or a machine, and change nothing. */
#include "group/group.h"
#include "health/dump.h"
#include "host/ucx/context.h"

#include <strings.h>

int muster_group_rank(const muster_group *group) {
    return group ? group->ledger.rank : -1;
}

int muster_group_size(const muster_group *group) {
    return group ? group->ledger.size : -1;
}

int muster_group_device(const muster_group *group) {
    if (!group || !group->gpu)
        return -1;
    MU_GROUP_KEEP((muster_group *)group);
    return mu_gpu_ordinal(group->gpu);
}

static bool has_rank(const muster_group *group, int rank) {
    return group && rank >= 0 && rank < group->ledger.size;
}

int muster_group_parent_rank(const muster_group *group, int rank) {
    return has_rank(group, rank) && group->parent_ranks ? group->parent_ranks[rank] : -1;
}

const char *muster_group_transport(muster_group *group, int peer) {
    if (mu_group_check(group) != MUSTER_OK || !has_rank(group, peer))
        return "none";
    MU_GROUP_KEEP(group);
    return mu_host_transport(group->host, peer);
}

const char *muster_group_device_transport(muster_group *group) {
    if (mu_group_check(group) != MUSTER_OK || !group->gpu)
        return "none";
    MU_GROUP_KEEP(group);
    return mu_gpu_transport(group->gpu);
}

int muster_group_straggler(muster_group *group) {
    if (mu_group_check(group) != MUSTER_OK)
        return -1;
    MU_GROUP_KEEP(group);
    return mu_health_straggler(group->health);
}

muster_status muster_group_lateness(muster_group *group, int rank, muster_lateness *lateness) {
    MU_GROUP_GUARD(group);
    if (!has_rank(group, rank) || !lateness)
        return mu_error(MUSTER_ERR_INVALID,
                        "lateness needs a rank from 0 to %d, and a place for it",
                        group->ledger.size - 1);
    *lateness = mu_health_lateness(group->health, rank);
    return MUSTER_OK;
}

muster_status muster_group_dump(muster_group *group, const char *directory) {
    MU_GROUP_GUARD(group);
    directory = directory ? directory : group->traits.settings.trace_dir;
    if (!*directory)
        return mu_error(MUSTER_ERR_INVALID,
                        "name a directory for the dump, or set MUSTER_TRACE_DIR");
    mu_peer_info own = mu_health_own_info(group->health);
    return mu_dump_write(&group->ledger, own.host, directory);
}

muster_status muster_probe(const char *component, char *text, size_t capacity) {
    mu_settings settings;
    if (!component || !text || capacity == 0)
        return mu_error(MUSTER_ERR_INVALID, "probe needs a component, and room for the text");
    mu_text found = mu_text_in(text, capacity);
    MU_TRY(mu_settings_read(&settings));
    if (!strcasecmp(component, "cuda"))
        return mu_gpu_probe_cuda(&found);
    if (!strcasecmp(component, "nccl"))
        return mu_gpu_probe_nccl(&settings, &found);
    if (!strcasecmp(component, "ucx"))
        return mu_ucx_probe(&settings, &found);
    if (!strcasecmp(component, "address"))
        return mu_rendezvous_probe_address(&settings, &found);
    return mu_error(MUSTER_ERR_INVALID,
                    "the component must be \"address\", \"cuda\", \"nccl\" or \"ucx\"");
}
