/* Matching takes constant time for each message. Nothing here is timed: a search through all that
 * waits would take so many minutes at these counts that the test would count as hung. */
#include "base/compiler.h"
#include "host/queue_map.h"
#include "support/job.h"

#include <stdlib.h>

typedef struct element {
    mu_list link;
    uint64_t key;
    int64_t appended; /* 0: not in the map */
} element;

enum { ELEMENTS = 300 };

static element *earliest_with(element *all, uint64_t key) {
    element *earliest = NULL;
    for (element *next = all; next < all + ELEMENTS; next++) {
        if (next->appended && next->key == key &&
            (!earliest || next->appended < earliest->appended))
            earliest = next;
    }
    return earliest;
}

static void compare_with_a_search(uint64_t keys, int elements, uint64_t seed) {
    element *all = test_alloc(ELEMENTS * sizeof *all);
    mu_queue_map map = {0};
    mu_list left;
    int count = 0;
    for (int64_t step = 1; step < 5000; step++) {
        element *chosen = &all[test_random(&seed) % elements];
        uint64_t key = test_random(&seed) % keys << 34;
        count += chosen->appended ? -1 : 1;
        if (chosen->appended) {
            mu_queue_map_remove(&map, mu_queue_map_find(&map, chosen->key), &chosen->link);
            chosen->appended = 0;
        } else {
            *chosen = (element){.key = key, .appended = step};
            CHECK(mu_queue_map_append(&map, key, &chosen->link));
        }
        const mu_keyed_queue *queue = mu_queue_map_find(&map, key);
        CHECK((queue ? MU_CONTAINER(queue->first, element, link) : NULL) ==
              earliest_with(all, key));
    }
    mu_list_init(&left);
    mu_queue_map_drain(&map, &left);
    MU_LIST_EACH(node, &left) {
        count--;
    }
    CHECK_EQ(count, 0);
    free(all);
}

TEST(the_map_of_queues_agrees_with_a_search) {
    for (uint64_t keys = 1; keys < 1000; keys *= 3) {
        compare_with_a_search(keys, 3, keys);
        compare_with_a_search(keys, ELEMENTS, keys);
    }
}

static muster_work *post_all(muster_group *group, int64_t *values, int count, int source) {
    bool sends = muster_group_rank(group) == 1;
    muster_transfer *list = test_alloc(count * sizeof *list);
    muster_work *work = NULL;
    for (int i = 0; i < count; i++) {
        int tag = sends ? i : count - 1 - i;
        values[tag] = sends ? tag : -1;
        list[i] = (muster_transfer){sends ? MUSTER_SEND : MUSTER_RECV,
                                    values + tag,
                                    1,
                                    MUSTER_I64,
                                    sends ? 0 : source,
                                    tag};
    }
    CHECK_OK(muster_batch(group, list, count, MUSTER_CALL(.work = &work)));
    free(list);
    return work;
}

/* Most of the sends are beyond the credit, so they are offered, and cleared in reverse too. */
static void match_in_reverse(bool receives_first, int source) {
    /* The sanitizer runs ask for few steps, and look for other faults. */
    int count = getenv("TEST_STEPS") ? 10000 : 100000;
    muster_group *group = job_open(NULL);
    int rank = muster_group_rank(group);
    const muster_call *marker = MUSTER_CALL(.tag = count);
    bool goes_first = rank == (receives_first ? 0 : 1);
    int64_t *values = test_alloc(count * sizeof *values);
    if (!goes_first)
        CHECK_OK(muster_recv(group, NULL, 0, MUSTER_U8, 1 - rank, marker));
    muster_work *work = post_all(group, values, count, source);
    if (goes_first)
        CHECK_OK(muster_send(group, NULL, 0, MUSTER_U8, 1 - rank, marker));
    CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    for (int i = 0; i < count; i++)
        CHECK_EQ(values[i], i);
    muster_work_release(work);
    free(values);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(many_early_sends_match_in_reverse, 2) {
    match_in_reverse(false, 1);
}

RANKS_TEST(many_early_receives_match_in_reverse, 2) {
    match_in_reverse(true, 1);
}

RANKS_TEST(many_receives_from_any_rank_match_in_reverse, 2) {
    match_in_reverse(false, MUSTER_ANY_RANK);
    match_in_reverse(true, MUSTER_ANY_RANK);
}
