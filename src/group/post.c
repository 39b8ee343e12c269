#include "group/post.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/options.h"
#include "op/progress.h"

#include <stdlib.h>

enum { LONGEST_LIST = 1 << 20 };

/* A small send to a rank that has left would vanish without a sign. Left pending instead, it is
 * found by the watchdog, which has the words for it. */
static inline void submit_to_host(muster_group *group, mu_op *op) {
    if (op->signature.kind != MU_SEND || MU_LIKELY(!mu_health_is_any_gone(group->health)) ||
        !mu_health_is_gone(group->health, op->peer))
        mu_host_submit(group->host, op);
}

/* With the ledger's lock, which it drops. Close needs that lock, so the call has to keep the group
 * only if it goes on without. */
static MU_ALWAYS_INLINE muster_status run_locked(muster_group *group, mu_op *op) {
    mu_ledger *ledger = &group->ledger;
    bool is_taken = mu_group_takes_operations(group);
    if (MU_LIKELY(is_taken)) {
        mu_ledger_post(ledger, op, 1);
        submit_to_host(group, op);
        if (MU_LIKELY(mu_progress_try_call(op))) {
            mu_ledger_unlock(ledger);
            return MUSTER_OK;
        }
    }
    MU_GROUP_KEEP(group);
    if (is_taken)
        return mu_progress_finish_call(op);
    mu_ledger_unlock(ledger);
    return mu_group_return(group, mu_group_refuse(group, op));
}

static MU_NEVER_INLINE muster_status run_after_others(muster_group *group, mu_op *op) {
    MU_GROUP_KEEP(group);
    mu_ledger_lock(&group->ledger);
    return run_locked(group, op);
}

/* The operation stays on the caller's stack, and the lock is taken once. */
static MU_ALWAYS_INLINE muster_status run_on_host(muster_group *group, mu_op *op) {
    muster_status status = MU_LIKELY(mu_lock_try(&group->ledger.lock))
                               ? run_locked(group, op)
                               : run_after_others(group, op);
    if (MU_UNLIKELY(op->in_starts))
        free(op->in_starts);
    return status;
}

/* Takes over call->in_starts. The first of a family also holds the ledger. */
static muster_status copy_to_pool(mu_op *call, bool is_first, mu_op **op) {
    mu_ledger *ledger = call->ledger;
    if (is_first)
        mu_ledger_retain(ledger);
    mu_ledger_lock(ledger);
    *op = mu_ledger_copy_op(ledger, call);
    mu_ledger_unlock(ledger);
    if (*op)
        return MUSTER_OK;
    free(call->in_starts);
    mu_ledger_fail_here(ledger, mu_out_of_memory());
    if (is_first)
        mu_ledger_release(ledger);
    return MUSTER_ERR_SYSTEM;
}

/* All are pending before any is submitted, since submitting one can fail the group. */
static void post_family(muster_group *group, mu_op *root, int children) {
    mu_ledger *ledger = &group->ledger;
    bool is_parent = root->signature.kind == MU_BATCH || root->signature.kind == MU_COALESCE;
    int parts = !ledger->peers + mu_op_on_device(root);
    mu_op *first = is_parent ? root->first_child : root;
    if (is_parent)
        mu_ledger_post(ledger, root, MU_MAX(children, 1));
    if (!first)
        mu_ledger_finish_part(root);
    for (mu_op *op = first; op; op = op->next_sibling)
        mu_ledger_post(ledger, op, parts);
    if (mu_op_on_device(root))
        mu_gpu_enqueue(group->gpu, root);
    else if (MU_UNLIKELY(mu_kind_is_transition(root->signature.kind)) && group->gpu)
        mu_gpu_begin_transition(group->gpu, root);
    for (mu_op *op = first; op && !ledger->peers && !mu_ledger_failure(ledger);
         op = op->next_sibling)
        submit_to_host(group, op);
    for (mu_op *op = first; op; op = op->next_sibling)
        mu_ledger_stamp(op);
    root->posted_ns = first ? first->posted_ns : 0;
    mu_host_poll(group->host);
    mu_background_note_post(ledger);
}

/* With the ledger's lock. An error leaves nothing posted. */
static muster_status admit(muster_group *group, const mu_op *root) {
    if (!mu_group_takes_operations(group))
        return mu_group_refuse(group, root);
    if (group->gpu)
        MU_TRY(mu_gpu_check_phase(group->gpu, root));
    return mu_op_on_device(root) || root->has_handle ? mu_background_prepare(&group->ledger)
                                                     : MUSTER_OK;
}

static muster_status post_pooled(muster_group *group, mu_op *root, int children) {
    mu_ledger *ledger = &group->ledger;
    bool on_device = mu_op_on_device(root);
    if (mu_ledger_failure(ledger))
        return mu_ledger_report(ledger, root);
    if (on_device)
        MU_TRY(mu_gpu_prepare(group->gpu, root));
    mu_ledger_lock(ledger);
    muster_status status = admit(group, root);
    if (status == MUSTER_OK)
        post_family(group, root, children);
    mu_ledger_unlock(ledger);
    if (MU_UNLIKELY(status != MUSTER_OK)) {
        if (status >= MUSTER_ERR_MISMATCH && !mu_ledger_failure(ledger))
            mu_ledger_fail_here(ledger, status);
        if (on_device)
            mu_gpu_unprepare(group->gpu, root);
        return mu_ledger_failure(ledger) ? mu_ledger_report(ledger, root) : status;
    }
    if (on_device)
        return mu_gpu_launch(group->gpu, root);
    return root->has_handle ? MUSTER_OK : mu_progress_await(root, MU_DONE, MU_NEVER);
}

/* The caller's reference becomes the handle's, or goes. */
static muster_status hand_over(muster_group *group, mu_op *root, muster_status status,
                               muster_work **work) {
    if (MU_UNLIKELY(status >= MUSTER_ERR_MISMATCH) && !mu_ledger_failure(&group->ledger))
        mu_ledger_fail_here(&group->ledger, status);
    status = mu_group_return(group, status);
    if (status == MUSTER_OK && work)
        *work = root;
    else
        mu_ledger_release_op(root);
    return status;
}

static inline muster_status read_call(const muster_call *given, muster_call *call) {
    MU_TRY(mu_call_read(given, call));
    if (call->work)
        *call->work = NULL;
    return MUSTER_OK;
}

/* Calls could outrun stderr, and the log would then drop lines of the trace. */
static inline void keep_pace_with_trace(const muster_group *group) {
    if (MU_UNLIKELY(group->ledger.traces))
        mu_log_flush();
}

static MU_NEVER_INLINE muster_status post_copy(muster_group *group, mu_op *op, muster_work **work) {
    mu_op *pooled = NULL;
    MU_TRY(copy_to_pool(op, true, &pooled));
    return hand_over(group, pooled, post_pooled(group, pooled, 0), work);
}

static MU_ALWAYS_INLINE muster_status post(muster_group *group, const mu_arguments *arguments,
                                           const muster_call *call) {
    mu_op op;
    MU_TRY(mu_describe(group, arguments, call, &op));
    if (!op.has_handle && !mu_op_on_device(&op))
        return run_on_host(group, &op);
    return post_copy(group, &op, call->work);
}

static MU_NEVER_INLINE muster_status post_after_waiting(muster_group *group,
                                                        const mu_arguments *arguments,
                                                        const muster_call *call) {
    MU_GROUP_KEEP(group);
    keep_pace_with_trace(group);
    return post(group, arguments, call);
}

/* Keeping the group costs two atomic instructions. Most calls are spared them, as they wait for
 * nothing until they hold the ledger's lock or a reference to it, and either keeps the memory. */
muster_status mu_post(muster_group *group, const mu_arguments *arguments,
                      const muster_call *given) {
    muster_call call;
    MU_TRY(read_call(given, &call));
    MU_TRY(mu_group_check(group));
    if (MU_UNLIKELY(group->ledger.traces || group->traits.checks_nan))
        return post_after_waiting(group, arguments, &call);
    return post(group, arguments, &call);
}

muster_status mu_post_transition(muster_group *group, mu_kind kind, const muster_call *call) {
    mu_op op;
    MU_TRY(mu_describe(group, &(mu_arguments){.kind = kind}, call, &op));
    return post_copy(group, &op, call->work);
}

static muster_status add_children(muster_group *group, const mu_list_call *list,
                                  const muster_call *call, mu_op *root) {
    mu_op **end = &root->first_child;
    for (size_t index = 0; index < list->length; index++) {
        mu_arguments arguments;
        mu_op child;
        muster_status status = list->read_entry(list->entries, index, &arguments);
        if (status == MUSTER_OK)
            status = mu_describe(group, &arguments, call, &child);
        if (status != MUSTER_OK)
            return mu_error(status, "entry %zu of the list: %s", index, muster_last_error());
        /* NCCL plans a launch as a whole, so the ranks must also agree on what is in it. */
        if (list->kind == MU_COALESCE && list->length > 1 && mu_op_on_device(&child))
            child.signature.digest = mu_hash_word(list->length, index << 32);
        child.parent = root;
        MU_TRY(copy_to_pool(&child, false, end));
        end = &(*end)->next_sibling;
    }
    return MUSTER_OK;
}

muster_status mu_post_list(muster_group *group, const mu_list_call *list,
                           const muster_call *given) {
    muster_call call;
    mu_op parent;
    mu_op *root = NULL;
    MU_TRY(read_call(given, &call));
    MU_GROUP_GUARD(group);
    keep_pace_with_trace(group);
    if (list->length > LONGEST_LIST || (list->length > 0 && !list->entries))
        return mu_error(MUSTER_ERR_INVALID, "the list is NULL, or has more than %d entries",
                        LONGEST_LIST);
    MU_TRY(mu_describe(group, &(mu_arguments){.kind = list->kind}, &call, &parent));
    if (list->length == 0)
        parent.signature.flags = 0;
    MU_TRY(copy_to_pool(&parent, true, &root));
    muster_status status = add_children(group, list, &call, root);
    if (status == MUSTER_OK)
        status = post_pooled(group, root, (int)list->length);
    return hand_over(group, root, status, call.work);
}
