/* What a pair's lane takes, by the stand-ins' count, and when NCCL is asked to split. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

/* Without STAND_IN_NODE, each process counts only what it takes itself. */
#define COUNTED_TEST(name, size) GPU_TEST_WITH(gpu_run_on_stand_ins, name, size)

enum { MOST_RANKS = 8, SMS = 132, MIB_PER_CHANNEL = 10 + 2, MIB_PER_COMMUNICATOR = 14 };

typedef struct usage {
    int64_t mib;
    int64_t multicast_slots;
    int communicators;
} usage;

static usage read_usage(int rank) {
    return (usage){controls->node->device_bytes[rank] / MU_MIB, controls->node->multicast_slots,
                   controls->communicators};
}

/* One batch, with a transfer for each pair that `flows` chooses. Returns what it added. */
static usage exchange(muster_group *group, bool (*flows)(int from, int to)) {
    int rank = muster_group_rank(group);
    muster_transfer batch[2 * MOST_RANKS];
    int count = 0;
    for (int peer = 0; peer < job_size(); peer++) {
        if (flows(peer, rank))
            batch[count++] = (muster_transfer){MUSTER_RECV, gpu_number(-1), 1, MUSTER_I32, peer, 0};
        if (flows(rank, peer))
            batch[count++] =
                (muster_transfer){MUSTER_SEND, gpu_number(rank), 1, MUSTER_I32, peer, 0};
    }
    usage before = read_usage(rank);
    job_sync();
    CHECK_OK(muster_batch(group, batch, count, NULL));
    CHECK_OK(muster_group_flush(group));
    for (int i = 0; i < count; i++)
        CHECK(batch[i].direction == MUSTER_SEND || gpu_read_number(batch[i].data) == batch[i].peer);
    usage after = read_usage(rank);
    job_sync();
    return (usage){after.mib - before.mib, after.multicast_slots - before.multicast_slots,
                   after.communicators - before.communicators};
}

static bool all_pairs(int from, int to) {
    return from != to;
}

static bool forward(int from, int to) {
    return to == (from + 1) % job_size();
}

static bool backward(int from, int to) {
    return forward(to, from);
}

static bool into_rank_0(int from, int to) {
    return from != 0 && to == 0;
}

COUNTED_TEST(many_lanes_get_four_channels_and_one_communicator_each, 8) {
    muster_group *group = gpu_open();
    usage added = exchange(group, all_pairs);
    CHECK_EQ(added.communicators, 14);
    CHECK_EQ(added.mib, 14 * MIB_PER_COMMUNICATOR + 7 * 4 * MIB_PER_CHANNEL);
    CHECK_OK(muster_group_close(group));
}

/* Closing gives the SMs back, so the second group is as the first. */
COUNTED_TEST(a_pipeline_keeps_its_channels_and_its_quick_calls, 3) {
    for (int round = 0; round < 2; round++) {
        muster_group *group = gpu_open();
        usage added = exchange(group, forward);
        CHECK_EQ(added.communicators, 4);
        CHECK_EQ(added.mib, 4 * MIB_PER_COMMUNICATOR + 32 * MIB_PER_CHANNEL);
        CHECK_EQ(exchange(group, backward).mib, 4 * MIB_PER_COMMUNICATOR + 16 * MIB_PER_CHANNEL);
        CHECK_OK(muster_group_close(group));
    }
}

/* Each sender has one lane. Rank 0's first four may be made before it knows of the rest. */
COUNTED_TEST(both_ends_take_the_fewer_channels, 8) {
    muster_group *group = gpu_open();
    int64_t *own = (int64_t *)job_shared() + rank;
    *own = exchange(group, into_rank_0).communicators;
    job_sync();
    int64_t at_senders = 0;
    for (int sender = 1; sender < 8 && rank == 0; sender++)
        at_senders += own[sender];
    CHECK(rank > 0 || (*own == at_senders && *own <= 4 * 2 + 3));
    CHECK_OK(muster_group_close(group));
}

COUNTED_TEST(one_end_may_insist_on_blocking_communicators, 4) {
    setenv("MUSTER_NCCL_MODE", rank == 0 ? "blocking" : "auto", 1);
    muster_group *group = gpu_open();
    CHECK_EQ(exchange(group, all_pairs).communicators, rank == 0 ? 12 : 8);
    CHECK_OK(muster_group_close(group));
}

COUNTED_TEST(lanes_take_no_multicast_slot_where_nccl_allows_that, 4) {
    gpu_set_flavour("23203", "auto");
    muster_group *group = gpu_open();
    CHECK(rank > 0 || read_usage(rank).multicast_slots > 0);
    CHECK_EQ(exchange(group, all_pairs).multicast_slots, 0);
    CHECK_OK(muster_group_close(group));
}

/* With 16 blocks each, the receives would leave no SM for the sum. */
COUNTED_TEST(waiting_receives_of_many_groups_leave_room_for_others, 2) {
    enum { GROUPS = 10 };
    muster_group *groups[GROUPS] = {gpu_open()};
    muster_work *works[GROUPS];
    char *data = gpu_alloc(GROUPS * MU_MIB);
    for (int i = 1; i < GROUPS; i++)
        CHECK_OK(muster_group_split(groups[0], 0, 0, &groups[i]));
    for (int i = 0; i < GROUPS && rank == 1; i++) {
        CHECK_OK(muster_recv(groups[i], data + i * MU_MIB, MU_MIB, MUSTER_U8, 0,
                             MUSTER_CALL(.work = &works[i])));
        CHECK_OK(muster_work_wait_queued(works[i], MUSTER_FOREVER));
    }
    gpu_check_sum(groups[0]);
    for (int i = 0; i < GROUPS; i++) {
        CHECK_OK(rank ? gpu_finish(works[i])
                      : muster_send(groups[i], data, MU_MIB, MUSTER_U8, 1, NULL));
        CHECK_OK(muster_group_close(groups[i]));
    }
    CHECK(controls->most_blocks <= SMS);
}

COUNTED_TEST(a_lane_that_lacks_dev_shm_names_the_cure, 2) {
    setenv("NCCL_HOSTID", rank ? "far" : "near", 1);
    setenv("STAND_IN_SHM_MIB", "64", 1);
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(0);
    gpu_check_sum(group);
    job_sync();
    rank ? muster_recv(group, number, 1, MUSTER_I32, 0, NULL)
         : muster_send(group, number, 1, MUSTER_I32, 1, NULL);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_DEVICE, "/dev/shm", "MUSTER_GPU_LANES=group");
    muster_group_close(group);
}

COUNTED_TEST(a_split_waits_for_the_collectives_of_its_communicator, 2) {
    gpu_set_flavour("22501", "auto");
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    int32_t *number = gpu_number(1);
    gpu_check_sum(group);
    mu_stream *stream = gpu_stream();
    _Atomic uint32_t *gate = gpu_gate(stream);
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream)));
    CHECK_OK(muster_group_split(group, 0, 0, &child));
    CHECK_STATUS(muster_group_ready(child, 100), MUSTER_PENDING);
    CHECK_EQ(controls->splits, 0);
    job_sync();
    *gate = 1;
    gpu_check_sum(child);
    CHECK_EQ(controls->splits, 1);
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
}

static void count_warning(muster_log_level level, const char *line, void *count) {
    if (level == MUSTER_LOG_WARN && strstr(line, "NCCL_LAUNCH_ORDER_IMPLICIT"))
        ++*(_Atomic int *)count;
}

COUNTED_TEST(an_implicit_order_of_launches_is_warned_of_once, 2) {
    static _Atomic int warnings;
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
    muster_set_log(count_warning, (void *)&warnings);
    for (int round = 0; round < 2; round++)
        CHECK_OK(muster_group_close(gpu_open()));
    CHECK_EQ(warnings, 1);
}
