/* Making a group from a list of ranks, as every child is made. */
#include "group/group.h"

#include <stdlib.h>

mu_text mu_traits_inherit(mu_traits *traits, const muster_group *parent) {
    *traits = parent->traits;
    memset(traits->name, 0, sizeof traits->name);
    mu_text name = MU_TEXT(traits->name);
    mu_text_add(&name, "%.96s/", parent->traits.name);
    return name;
}

int mu_compare_ranks(const void *a, const void *b) {
    return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

muster_status mu_roster_reserve(mu_roster *roster, int size) {
    roster->peers = calloc(size, sizeof *roster->peers);
    roster->parent_ranks = calloc(size, sizeof *roster->parent_ranks);
    return roster->peers && roster->parent_ranks ? MUSTER_OK : mu_out_of_memory();
}

void mu_roster_fill(mu_roster *roster, muster_group *parent, int count) {
    roster->parent = parent;
    roster->size = count;
    for (int rank = 0; rank < count; rank++) {
        int parent_rank = roster->parent_ranks[rank];
        if (parent_rank == parent->ledger.rank)
            roster->rank = rank;
        if (parent_rank >= 0)
            roster->peers[rank] =
                mu_local_endpoint_sibling(&roster->endpoint, parent->health, parent_rank);
    }
}

void mu_roster_free(mu_roster *roster) {
    mu_local_endpoint_close(&roster->endpoint);
    free(roster->peers);
    free(roster->parent_ranks);
    *roster = (mu_roster){0};
}

muster_status mu_group_inherit(muster_group **child, muster_group *parent, mu_lineage lineage) {
    muster_status status = mu_group_inherit_naming(*child, parent, lineage);
    if (status == MUSTER_OK)
        status = mu_family_join(*child, parent, lineage);
    if (status != MUSTER_OK) {
        mu_group_discard(*child);
        *child = NULL;
    }
    return status;
}

muster_status mu_group_create_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                    mu_roster *roster, muster_group **child) {
    MU_TRY(mu_group_create(traits, rendezvous, roster->rank, roster->size, child));
    (*child)->parent_ranks = roster->parent_ranks;
    roster->parent_ranks = NULL;
    if (roster->parent)
        MU_TRY(mu_group_inherit(child, roster->parent, roster->lineage));
    mu_health_attach((*child)->health, &roster->endpoint);
    mu_health_meet((*child)->health, roster->peers, roster->parent ? roster->parent->health : NULL);
    return MUSTER_OK;
}
