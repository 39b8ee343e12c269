/* Streams count rounds in words of 32 bits. Here those start just short of 2^31 and 2^32. */
#include "harness.h"

#include "gpu/ipc/state.h"
#include "group/group.h"

enum { SIZE = 3, SHORT_BY = 10, ROUNDS = 3 * SHORT_BY };

/* For a group that has made no call yet. Each rank sets its own areas. */
static void start_late(mu_ipc *ipc, uint64_t count) {
    CHECK(ipc);
    for (mu_team *team = ipc->teams; team < ipc->teams + ipc->team_count; team++) {
        mu_member_area *area = mu_team_area(team, team->self);
        team->buffered = team->rounds = team->exchanges = count;
        area->offered = count;
        for (int counter = 0; counter < MU_COUNTERS; counter++) {
            area->promised[counter] = count;
            ipc->words[team->first_area + team->self].reached[counter] = (uint32_t)count;
        }
    }
    for (int mark = 0; mark < MU_MARK_COUNT * ROUNDS; mark++)
        ipc->marks[mark] = (uint32_t)count;
    job_sync();
}

/* One rank's stream is held, so that the others' must really wait for its word. */
static void add_up_behind_a_gate(muster_group *group, int rank, int round, mu_stream *stream) {
    int32_t *sum = gpu_number(-1);
    int32_t *value = gpu_number(round + rank);
    muster_work *work = NULL;
    _Atomic uint32_t *gate = gpu_gate(stream);
    CU(cuMemcpyAsync, sum, value, sizeof *sum, stream);
    CHECK_OK(muster_all_reduce(group, sum, sum, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream, .work = &work)));
    if (round % SIZE == rank)
        test_sleep_ms(5);
    *gate = 1;
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(sum), SIZE * round + 3);
}

static void pass_on(muster_group *group, int rank, int round) {
    int previous = (rank + SIZE - 1) % SIZE;
    muster_transfer ring[] = {
        {MUSTER_SEND, gpu_number(SIZE * round + rank), 1, MUSTER_I32, (rank + 1) % SIZE, 0},
        {MUSTER_RECV, gpu_number(-1), 1, MUSTER_I32, previous, 0}};
    CHECK_OK(muster_batch(group, ring, MU_LENGTH(ring), NULL));
    CHECK_EQ(gpu_read_number(ring[1].data), SIZE * round + previous);
}

SHARED_TEST(the_words_of_streams_wrap, SIZE) {
    mu_stream *stream = gpu_stream();
    for (int bits = 31; bits <= 32; bits++) {
        muster_group *group = gpu_open();
        start_late(group->gpu->ipc, (UINT64_C(1) << bits) - SHORT_BY);
        for (int round = 0; round < ROUNDS; round++) {
            add_up_behind_a_gate(group, rank, round, stream);
            mu_ipc_buffered_bytes = round % 2 ? 0 : sizeof(int32_t);
            pass_on(group, rank, round);
            CHECK_OK(muster_group_flush(group));
        }
        CHECK_OK(muster_group_close(group));
    }
}
