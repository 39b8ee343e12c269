/* Waiting for the first of several works. */
#include "group/group.h"
#include "op/progress.h"

/* A thread can sleep for only one group, so it looks at the others after a part of the time that it
 * has waited, and at least this often. */
#define LONGEST_TURN MU_MS

typedef struct candidates {
    muster_work *const *works;
    size_t count;
} candidates;

/* `count` if none is. */
static size_t find_over(const candidates *list) {
    size_t index = 0;
    while (index < list->count && !(list->works[index] && mu_op_is_over(list->works[index])))
        index++;
    return index;
}

static bool has_one_over(const void *list) {
    return find_over(list) < ((const candidates *)list)->count;
}

static void wait_in_turns(const candidates *list, int64_t deadline) {
    int64_t started = mu_now();
    for (int64_t now = started; !has_one_over(list); now = mu_now()) {
        int64_t turn = MU_MIN((now - started) / 16, LONGEST_TURN);
        const mu_ledger *previous = NULL;
        for (size_t i = 0; i < list->count; i++) {
            mu_ledger *ledger = list->works[i] ? list->works[i]->ledger : NULL;
            if (!ledger || ledger == previous)
                continue;
            mu_progress_until(ledger, has_one_over, list,
                              previous ? 0 : MU_MIN(deadline, now + turn));
            previous = ledger;
        }
        if (now >= deadline)
            return;
    }
}

muster_status muster_work_wait_any(muster_work *const *works, size_t count, int64_t wait_ms,
                                   size_t *index) {
    candidates list = {works, count};
    mu_ledger *ledger = NULL;
    bool has_one_group = true;
    if (!index || (count > 0 && !works))
        return mu_error(MUSTER_ERR_INVALID, "wait_any needs a list, and a place for the index");
    *index = count;
    for (size_t i = 0; i < count; i++) {
        if (!works[i])
            continue;
        MU_TRY(mu_group_check(MU_CONTAINER(works[i]->ledger, muster_group, ledger)));
        atomic_store_explicit(&works[i]->awaited, true, memory_order_relaxed);
        has_one_group &= !ledger || ledger == works[i]->ledger;
        ledger = works[i]->ledger;
    }
    if (!ledger)
        return mu_error(MUSTER_ERR_INVALID, "the list holds no work to wait for");
    if (has_one_group)
        mu_progress_until(ledger, has_one_over, &list, mu_deadline_in(wait_ms));
    else
        wait_in_turns(&list, mu_deadline_in(wait_ms));
    *index = find_over(&list);
    return *index < count ? muster_work_wait(works[*index], 0) : MUSTER_PENDING;
}
