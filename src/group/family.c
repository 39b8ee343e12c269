#include "group/process.h"

/* With its ledger's lock. */
static bool descends_from(const muster_group *group, uint64_t ancestor) {
    const mu_buffer *ancestors = &group->family.ancestors;
    for (size_t at = 0; at < ancestors->length; at += sizeof ancestor) {
        if (memcmp(ancestors->data + at, &ancestor, sizeof ancestor) == 0)
            return true;
    }
    return false;
}

static bool is_in_tree(const muster_group *group, const muster_group *root) {
    return group == root || descends_from(group, root->serial);
}

/* ---- Aborting a tree ---- */

typedef struct tree {
    muster_group *root;
    mu_verdict cause;
    int64_t failed_ns;
} tree;

/* With its ledger's lock. */
static void abort_member(muster_group *group, const mu_verdict *cause) {
    if (!group->family.is_aborted)
        group->family.cause = *cause;
    group->family.is_aborted = true;
    group->is_recovering = true;
    mu_ledger_fail_locked(&group->ledger, cause);
}

static bool abort_if_in_tree(muster_group *group, void *arg) {
    const tree *aborted = arg;
    mu_ledger_lock(&group->ledger);
    if (is_in_tree(group, aborted->root))
        abort_member(group, &aborted->cause);
    mu_ledger_unlock(&group->ledger);
    return true;
}

static void abort_here(void *root, const mu_verdict *cause) {
    mu_process_each(abort_if_in_tree, &(tree){.root = root, .cause = *cause});
}

void mu_family_init(muster_group *group) {
    mu_health_on_tree_abort(group->health, abort_here, group);
}

static void quote_failure(const muster_group *group, mu_verdict *cause) {
    if (group->family.is_aborted) {
        *cause = group->family.cause;
        return;
    }
    *cause = (mu_verdict){.status = mu_ledger_report(&group->ledger, NULL)};
    mu_text text = MU_TEXT(cause->text);
    mu_text_add(&text, "the job recovers from a failure of %s", muster_last_error());
}

static bool keep_first_failure(muster_group *group, void *arg) {
    tree *first = arg;
    mu_ledger_lock(&group->ledger);
    if (is_in_tree(group, first->root) && mu_ledger_failure(&group->ledger) &&
        group->family.failed_ns < first->failed_ns) {
        first->failed_ns = group->family.failed_ns;
        quote_failure(group, &first->cause);
    }
    mu_ledger_unlock(&group->ledger);
    return true;
}

muster_status muster_group_abort_tree(muster_group *group, const char *reason) {
    MU_GROUP_GUARD(group);
    tree aborted = {.root = group, .failed_ns = MU_NEVER};
    mu_write_abort(&aborted.cause, group, reason);
    mu_process_each(keep_first_failure, &aborted);
    mu_health_abort_tree(group->health, &aborted.cause);
    abort_here(group, &aborted.cause);
    mu_group_return(group, MUSTER_ERR_ABORTED);
    return MUSTER_OK;
}

/* ---- Joining a tree ---- */

typedef struct search {
    muster_group *parent;
    mu_lineage lineage;
    mu_buffer ancestors;
} search;

/* Closed ancestors are left out, or the lists would grow with every generation. */
static bool keep_if_ancestor(muster_group *group, void *arg) {
    search *found = arg;
    mu_ledger_lock(&found->parent->ledger);
    if (group == found->parent ? found->lineage == MU_PART
                               : descends_from(found->parent, group->serial))
        mu_buffer_append(&found->ancestors, &group->serial, sizeof group->serial);
    mu_ledger_unlock(&found->parent->ledger);
    return true;
}

/* An abort that came by before the child was in the tree has left its mark on the parent. */
static void share_abort(muster_group *child, muster_group *parent) {
    mu_ledger_lock(&parent->ledger);
    bool is_aborted = parent->family.is_aborted; /* after which the cause is fixed */
    mu_ledger_unlock(&parent->ledger);
    mu_ledger_lock(&child->ledger);
    if (is_aborted)
        abort_member(child, &parent->family.cause);
    mu_ledger_unlock(&child->ledger);
}

muster_status mu_family_join(muster_group *child, muster_group *parent, mu_lineage lineage) {
    search found = {.parent = parent, .lineage = lineage};
    mu_process_each(keep_if_ancestor, &found);
    if (found.ancestors.failed) {
        mu_buffer_free(&found.ancestors);
        return mu_out_of_memory();
    }
    mu_ledger_lock(&child->ledger);
    mu_buffer_free(&child->family.ancestors);
    child->family.ancestors = found.ancestors;
    mu_ledger_unlock(&child->ledger);
    if (lineage == MU_PART)
        share_abort(child, parent);
    return MUSTER_OK;
}

muster_status muster_group_adopt(muster_group *group, muster_group *child) {
    MU_TRY(mu_group_check(child));
    MU_GROUP_GUARD(group);
    mu_ledger_lock(&group->ledger);
    bool is_cycle = is_in_tree(group, child);
    mu_ledger_unlock(&group->ledger);
    if (is_cycle)
        return mu_error(MUSTER_ERR_INVALID, "group %s cannot descend from itself",
                        child->ledger.label);
    muster_status status = mu_family_join(child, group, MU_PART);
    return status == MUSTER_OK ? status : mu_ledger_fail_here(&child->ledger, status);
}
