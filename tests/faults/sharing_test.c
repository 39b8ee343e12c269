/* The groups of a process share one control plane. */
#include "base/socket.h"
#include "support/job.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static int count_control_threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "re");
        count += file && fgets(name, sizeof name, file) && !strcmp(name, "muster-control\n");
        if (file)
            fclose(file);
    }
    closedir(tasks);
    return count;
}

static int count_sockets(void) {
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        mu_address address;
        count += mu_tcp_local_address(fd, &address);
    }
    return count;
}

RANKS_TEST(more_groups_add_no_control_thread_or_socket, 4) {
    muster_group *groups[20] = {job_open(NULL)};
    int sockets = count_sockets();
    for (size_t i = 1; i < MU_LENGTH(groups); i++) {
        CHECK_OK(muster_group_split(groups[0], 0, rank * (int)i % 3, &groups[i]));
        CHECK_OK(muster_barrier(groups[i], NULL));
    }
    CHECK_EQ(count_control_threads(), 1);
    /* A peer that is slow to answer is dialled again, and the spare connection then closed. */
    while (count_sockets() > sockets + 3)
        test_sleep_ms(10);
    for (size_t i = 0; i < MU_LENGTH(groups); i++)
        CHECK_OK(muster_group_close(groups[i]));
}

enum { THREADS = 3 };
static muster_store *store;

static void *be_a_rank(void *arg) {
    int rank = *(const int *)arg;
    muster_group *group = NULL, *survivors = NULL;
    int32_t count = 1;
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.store = store, .rank = rank, .world_size = THREADS),
                               &group));
    CHECK_OK(muster_barrier(group, NULL));
    if (rank == 1) {
        CHECK_OK(muster_group_close(group));
        return NULL;
    }
    CHECK_ERROR(muster_barrier(group, NULL), MUSTER_ERR_PEER_LOST, "rank 1", "closed the group");
    CHECK_OK(muster_group_shrink(group, 2, &survivors));
    muster_group_close(group);
    CHECK_OK(muster_all_reduce(survivors, &count, &count, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_EQ(count, 2);
    CHECK_OK(muster_group_close(survivors));
    return NULL;
}

TEST(ranks_that_are_threads_of_one_process_leave_and_shrink) {
    static const int ranks[THREADS] = {0, 1, 2};
    pthread_t threads[THREADS];
    CHECK_OK(muster_store_serve("tcp://127.0.0.1:0", &store));
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, be_a_rank, (void *)&ranks[i]));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    muster_store_close(store);
}

/* Rank 2 misses a shrink of the parent, but is healthy. */
RANKS_TEST(a_rank_that_is_left_out_of_one_group_stays_in_the_others, 3) {
    job_sync();
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 4000));
    muster_group *sibling = job_open(MUSTER_OPTIONS(.name = "sibling")), *survivors = NULL;
    if (rank < 2) {
        CHECK_OK(muster_group_shrink(group, 2, &survivors));
        CHECK_EQ(muster_group_size(survivors), 2);
    }
    CHECK_OK(muster_barrier(sibling, NULL));
    muster_group_close(group);
    CHECK_OK(muster_group_close(survivors));
    CHECK_OK(muster_group_close(sibling));
}
