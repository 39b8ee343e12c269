/* Gives a group the words that its program knows it by. */
#include "group/group.h"

#include <stdlib.h>

static muster_status rename_group(muster_group *group, const char *description,
                                  const int *job_ranks) {
    mu_ledger *ledger = &group->ledger;
    mu_ledger_lock(ledger);
    const mu_naming *old = ledger->naming;
    mu_naming *naming = mu_naming_create(ledger->name, description ? description : old->description,
                                         job_ranks ? job_ranks : old->job_ranks, ledger->size);
    if (naming) {
        mu_ledger_set_naming(ledger, naming);
        mu_health_set_job_ranks(group->health, naming->job_ranks);
    }
    mu_ledger_unlock(ledger);
    return naming ? MUSTER_OK : mu_out_of_memory();
}

static muster_status check_job_ranks(const int *job_ranks, int size) {
    int *sorted = malloc(size * sizeof *sorted);
    if (!sorted)
        return mu_out_of_memory();
    memcpy(sorted, job_ranks, size * sizeof *sorted);
    qsort(sorted, size, sizeof *sorted, mu_compare_ranks);
    muster_status status = MUSTER_OK;
    if (sorted[0] < 0)
        status = mu_error(MUSTER_ERR_INVALID, "job_ranks holds %d, which is negative", sorted[0]);
    for (int i = 1; i < size && status == MUSTER_OK; i++) {
        if (sorted[i] == sorted[i - 1])
            status = mu_error(MUSTER_ERR_INVALID, "job_ranks holds %d twice", sorted[i]);
    }
    free(sorted);
    return status;
}

muster_status muster_group_describe(muster_group *group, const char *description,
                                    const int *job_ranks) {
    MU_GROUP_GUARD(group);
    if (description && strlen(description) >= MU_NAME_CAPACITY)
        return mu_error(MUSTER_ERR_INVALID, "the description is longer than %d bytes",
                        MU_NAME_CAPACITY - 1);
    muster_status status = job_ranks ? check_job_ranks(job_ranks, group->ledger.size) : MUSTER_OK;
    if (status == MUSTER_OK)
        status = rename_group(group, description, job_ranks);
    if (status == MUSTER_ERR_SYSTEM)
        return mu_group_return(group, mu_ledger_fail_here(&group->ledger, status));
    return status;
}

muster_status mu_group_inherit_naming(muster_group *child, const muster_group *parent,
                                      mu_lineage lineage) {
    const mu_naming *naming = parent->ledger.naming;
    int size = child->ledger.size;
    bool is_whole_job = lineage == MU_SUCCESSOR && !naming->job_ranks;
    bool has_joiners = child->parent_ranks[size - 1] < 0;
    const char *description = lineage == MU_SUCCESSOR ? naming->description : "";
    if (is_whole_job || has_joiners)
        return *description ? rename_group(child, description, NULL) : MUSTER_OK;
    int *job_ranks = malloc(size * sizeof *job_ranks);
    if (!job_ranks)
        return mu_out_of_memory();
    for (int rank = 0; rank < size; rank++)
        job_ranks[rank] = mu_job_rank(naming->job_ranks, child->parent_ranks[rank]);
    muster_status status = rename_group(child, description, job_ranks);
    free(job_ranks);
    return status;
}
