/* What a wire between machines must do when its ends are idle, leaving or broken. */
#include "base/compiler.h"
#include "group/group.h"
#include "host/network/remote_state.h"
#include "network/machines.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SMALL = 30000, BURST = 20 };

static void send_burst(muster_group *group) {
    char data[SMALL];
    for (int i = 0; i < BURST; i++) {
        test_fill(data, SMALL, i);
        CHECK_OK(muster_send(group, data, SMALL, MUSTER_U8, 1, NULL));
    }
}

static void receive_burst(muster_group *group) {
    char data[SMALL];
    for (int i = 0; i < BURST; i++) {
        CHECK_OK(muster_recv(group, data, SMALL, MUSTER_U8, 0, MUSTER_CALL(.timeout_ms = 60000)));
        CHECK(test_holds(data, SMALL, i));
    }
}

MACHINES_TEST(a_send_arrives_while_its_sender_is_elsewhere, "ab") {
    muster_group *group = job_open(NULL);
    if (rank == 0) {
        test_sleep_ms(100); /* for the receiver to fall asleep */
        send_burst(group);
    } else {
        receive_burst(group);
    }
    job_sync();
    CHECK_OK(muster_group_close(group));
}

MACHINES_TEST(a_send_outlives_its_senders_close, "abc") {
    muster_group *group = job_open(NULL);
    int32_t value = rank;
    if (rank == 0) {
        send_burst(group);
        CHECK_OK(muster_group_close(group));
    }
    job_sync();
    if (rank == 0)
        return;
    if (rank == 1)
        receive_burst(group);
    test_sleep_ms(500); /* for a closed connection to be taken for a failure */
    CHECK_OK(rank == 1 ? muster_send(group, &value, 1, MUSTER_I32, 2, NULL)
                       : muster_recv(group, &value, 1, MUSTER_I32, 1, NULL));
    CHECK_EQ(value, 1);
    CHECK_OK(muster_group_close(group));
}

#define LARGE (256 * MU_MIB)

static char *map_large(void) {
    char *data = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(data != MAP_FAILED);
    return data;
}

static size_t count_resident_pages(char *data) {
    static unsigned char pages[LARGE / 4096];
    size_t count = 0;
    CHECK(mincore(data, LARGE, pages) == 0);
    for (size_t i = 0; i < sizeof pages; i++)
        count += pages[i] & 1;
    return count;
}

static int quitter;

/* One end is stopped in mid-message while the other gives up. A receive that
 * went on would bring in more pages, and a use of the unmapped buffer would crash. */
static void abort_in_mid_message(int rank) {
    setenv("MUSTER_LIVENESS_MS", "100000", 1);
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    char *data = map_large();
    CHECK_OK(rank == 0 ? muster_send(group, data, LARGE, MUSTER_U8, 1, MUSTER_CALL(.work = &work))
                       : muster_recv(group, data, LARGE, MUSTER_U8, 0, MUSTER_CALL(.work = &work)));
    while (rank == 1 && count_resident_pages(data) == 0)
        test_sleep_ms(1);
    job_sync();
    if (rank == quitter) {
        kill(job_pid(1 - rank), SIGSTOP);
        CHECK_OK(muster_group_abort(group, "enough"));
        kill(job_pid(1 - rank), SIGCONT);
    }
    muster_status status = muster_work_wait(work, MUSTER_FOREVER);
    CHECK(status == MUSTER_ERR_ABORTED || status == MUSTER_OK);
    size_t pages = count_resident_pages(data);
    test_sleep_ms(100);
    CHECK_EQ(count_resident_pages(data), pages);
    CHECK(munmap(data, LARGE) == 0);
    muster_work_release(work);
    job_sync();
    muster_group_close(group);
}

TEST(a_failed_transfer_lets_go_of_its_buffer) {
    machines_need_ucx();
    for (quitter = 0; quitter < 2; quitter++)
        machines_run("ab", abort_in_mid_message);
}

MACHINES_TEST(a_death_in_mid_collective_is_named, "abc") {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    char *data = map_large();
    CHECK_OK(muster_all_reduce(group, data, data, LARGE, MUSTER_U8, MUSTER_MAX,
                               MUSTER_CALL(.work = &work)));
    while (rank == 1 && count_resident_pages(data) == 0)
        test_sleep_ms(1);
    if (rank == 1)
        job_raise(SIGKILL);
    muster_status status = muster_work_wait(work, MUSTER_FOREVER);
    CHECK_ERROR(status == MUSTER_OK ? muster_barrier(group, NULL) : status, MUSTER_ERR_PEER_LOST,
                "rank 1");
    CHECK(munmap(data, LARGE) == 0);
    muster_work_release(work);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
}

static void send_stray_chunk(int rank) {
    muster_group *group = job_open(NULL);
    mu_envelope chunk = {.frame = {.type = MU_FRAME_CHUNK}};
    job_sync();
    if (rank == 0)
        mu_health_send(group->health, 1, MU_TOPIC_HOST, &chunk, sizeof chunk);
    CHECK_ERROR(muster_recv(group, (char[8]){0}, 8, MUSTER_U8, !rank, NULL), MUSTER_ERR_SYSTEM,
                "makes no sense");
    muster_group_close(group);
}

TEST(a_chunk_that_no_receive_waits_for_is_refused) {
    setenv("MUSTER_UCX_LIBRARY", MACHINES_NO_UCX, 1);
    machines_run("ab", send_stray_chunk);
}
