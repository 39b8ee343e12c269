/* Counters that start just short of 2^31 and 2^32. Those of 32 bits wrap there, and the others
 * would show a narrow copy; they themselves last for centuries. */
#include "host/network/remote_state.h"
#include "host/shm/coll.h"
#include "network/machines.h"
#include "soak/late.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 3, SHORT_BY = 10, ROUNDS = 40, LARGE = 200000 };

uint64_t late_count;

__typeof__(mu_ledger_init) __real_mu_ledger_init, __wrap_mu_ledger_init;
__typeof__(mu_shm_coll_init) __real_mu_shm_coll_init, __wrap_mu_shm_coll_init;
__typeof__(mu_remote_create) __real_mu_remote_create, __wrap_mu_remote_create;

static uint32_t late_wakeups(void) {
    return (uint32_t)late_count & ~1U;
}

muster_status __wrap_mu_ledger_init(mu_ledger *ledger, void (*destroy)(mu_ledger *)) {
    ledger->collectives_posted = ledger->transfers_posted = late_count;
    ledger->recorder.over = ledger->recorder.written = late_count;
    ledger->own_wakeups.word = late_wakeups();
    return __real_mu_ledger_init(ledger, destroy);
}

muster_status __wrap_mu_shm_coll_init(mu_shm_coll *coll, mu_views *views, mu_health *health) {
    coll->rounds_published = coll->rounds_done = coll->slot_turn = late_count;
    mu_segment_head(views->segment, views->segment->index)->wakeups.word = late_wakeups();
    return __real_mu_shm_coll_init(coll, views, health);
}

muster_status __wrap_mu_remote_create(mu_ledger *ledger, mu_health *health, mu_match *match,
                                      mu_remote **remote) {
    CHECK_OK(__real_mu_remote_create(ledger, health, match, remote));
    (*remote)->watch.polls = (unsigned)late_count;
    for (mu_remote_peer *peer = (*remote)->peers; peer < (*remote)->peers + ledger->size; peer++)
        peer->frames_sent = peer->frames_received = (uint32_t)late_count;
    return MUSTER_OK;
}

/* Two large messages are under way at once, so that their tickets must differ. */
static void pass_on(muster_group *group, int rank, int round) {
    static char sent[3][LARGE], received[3][LARGE];
    const size_t bytes[] = {LARGE, 1 + 40 * round, LARGE / 2};
    int next = (rank + 1) % SIZE, previous = (rank + SIZE - 1) % SIZE;
    muster_transfer ring[6];
    for (int i = 0; i < 3; i++) {
        test_fill(sent[i], bytes[i], (round * SIZE + rank) * 3 + i);
        ring[i] = (muster_transfer){MUSTER_SEND, sent[i], bytes[i], MUSTER_U8, next, i};
        ring[5 - i] = (muster_transfer){MUSTER_RECV, received[i], bytes[i], MUSTER_U8, previous, i};
    }
    CHECK_OK(muster_batch(group, ring, MU_LENGTH(ring), NULL));
    for (int i = 0; i < 3; i++)
        CHECK(test_holds(received[i], bytes[i], (round * SIZE + previous) * 3 + i));
}

static void cross(int rank) {
    muster_group *group = job_open(NULL);
    char blamed[64];
    for (int round = 0; round < ROUNDS; round++) {
        int64_t value = round + rank, sum = 0;
        /* The others fall asleep, so that they have to be woken. */
        if (round % SIZE == rank)
            test_sleep_ms(1);
        CHECK_OK(muster_all_reduce(group, &value, &sum, 1, MUSTER_I64, MUSTER_SUM, NULL));
        CHECK_EQ(sum, SIZE * round + 3);
        CHECK_OK(muster_broadcast(group, &value, 1, MUSTER_I64, 1, NULL));
        CHECK_EQ(value, round + 1);
        pass_on(group, rank, round);
    }
    CHECK_OK(muster_group_flush(group));
    job_sync();
    snprintf(blamed, sizeof blamed, "all_reduce #%" PRIu64, late_count + 2 * ROUNDS + 1);
    CHECK_ERROR(muster_all_reduce(group, (int32_t[2]){0}, (int32_t[2]){0}, rank == 2 ? 2 : 1,
                                  MUSTER_I32, MUSTER_SUM, NULL),
                MUSTER_ERR_MISMATCH, blamed, "rank 2 passed 2 x i32");
    muster_group_close(group);
}

static void cross_both(void) {
    for (int bits = 31; bits <= 32; bits++) {
        late_count = (UINT64_C(1) << bits) - SHORT_BY;
        job_run(SIZE, cross);
    }
}

TEST(counters_wrap_in_shared_memory) {
    cross_both();
}

TEST(counters_wrap_across_machines) {
    machines_need_ucx();
    setenv("TEST_RANKS_PER_HOST", "1", 1);
    cross_both();
}
