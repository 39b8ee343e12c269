/* Memory that the ranks of a machine read in place. */
#include "base/log.h"
#include "group/process.h"
#include "host/heap/heap.h"

muster_status muster_alloc(size_t bytes, void **data) {
    if (!data)
        return mu_error(MUSTER_ERR_INVALID, "the place for the memory is NULL");
    *data = NULL;
    return mu_heap_allocate(MU_MAX(bytes, 1), data);
}

typedef struct region {
    uintptr_t start;
    size_t bytes;
} region;

static bool overlaps(const region *freed, const void *buffer, size_t bytes) {
    return buffer && (uintptr_t)buffer < freed->start + freed->bytes &&
           freed->start < (uintptr_t)buffer + bytes;
}

/* With the ledger's lock. */
static const mu_op *find_user(const mu_ledger *ledger, const region *freed) {
    MU_LIST_EACH(node, &ledger->pending) {
        const mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        if (!op->device.places && (overlaps(freed, op->in, mu_op_in_bytes(op)) ||
                                   overlaps(freed, op->out, mu_op_out_bytes(op))))
            return op;
    }
    return NULL;
}

static bool break_if_using(muster_group *group, void *freed) {
    mu_ledger *ledger = &group->ledger;
    mu_ledger_lock(ledger);
    const mu_op *user = find_user(ledger, freed);
    if (user) {
        mu_verdict verdict = {.status = MUSTER_ERR_ABORTED};
        mu_text text = MU_TEXT(verdict.text);
        mu_text_add_culprit(&text, ledger, ledger->rank);
        mu_text_add(&text, " freed a buffer of its pending ");
        mu_text_add_op(&text, user);
        mu_ledger_fail_locked(ledger, &verdict);
    }
    mu_ledger_unlock(ledger);
    if (mu_ledger_failure(ledger))
        mu_ledger_await_buffers(ledger);
    return true;
}

void muster_free(void *data) {
    region freed = {(uintptr_t)data, mu_heap_reach(data)};
    if (freed.bytes > 0) {
        mu_process_each(break_if_using, &freed);
        mu_heap_free(data);
    } else if (data && mu_fork_generation() == 0) {
        mu_log(MUSTER_LOG_WARN,
               "muster_free ignores %p, which muster_alloc did not give or which is free already",
               data);
    }
}
