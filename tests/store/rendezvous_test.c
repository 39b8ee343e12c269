/* The rendezvous alone, with infos that are process ids. */
#include "base/clock.h"
#include "store/rendezvous.h"
#include "support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PATIENT_MS = 60000, BRIEF_MS = 1000 };

typedef struct info {
    int pid;
    int rank;
    int label;
} info;

typedef struct opening {
    mu_rendezvous *rendezvous;
    mu_place place;
    int label;
    int64_t timeout_ms;
    info infos[8];
} opening;

static mu_wait_limit limit_of(int64_t ms) {
    return (mu_wait_limit){.deadline = mu_deadline_in(ms), .cancel_fd = -1};
}

static bool is_never_held(const void *other) {
    (void)other;
    return false;
}

static opening begin(const muster_options *options, bool joiner, int label) {
    mu_settings settings;
    opening made = {.label = label, .timeout_ms = PATIENT_MS};
    CHECK_OK(mu_settings_read(&settings));
    CHECK_OK(mu_rendezvous_create(options, &settings, joiner, &made.rendezvous, &made.place));
    return made;
}

static muster_status meet(opening *own) {
    mu_wait_limit limit = limit_of(own->timeout_ms);
    mu_address local;
    info mine = {getpid(), own->place.rank, own->label};
    int wanted[MU_LENGTH(own->infos)];
    mu_exchange exchange = {&mine, sizeof mine, wanted, 0, own->infos, is_never_held};
    for (int rank = 0; rank < own->place.size; rank++) {
        if (rank != own->place.rank)
            wanted[exchange.wanted_count++] = rank;
    }
    muster_status status = mu_rendezvous_reach(own->rendezvous, limit, &local);
    if (status == MUSTER_OK)
        status = mu_rendezvous_exchange(own->rendezvous, &exchange, limit);
    for (int i = 0; status == MUSTER_OK && i < exchange.wanted_count; i++) {
        CHECK_EQ(own->infos[i].rank, wanted[i]);
        CHECK_EQ(own->infos[i].label, own->label);
    }
    return status;
}

static void end(opening *own) {
    mu_rendezvous_leave(own->rendezvous);
    mu_rendezvous_release(own->rendezvous);
}

static void meet_once(const muster_options *options, int label) {
    opening own = begin(options, false, label);
    CHECK_OK(meet(&own));
    job_sync();
    end(&own);
}

RANKS_TEST(rank_0_may_close_its_store_between_opens, 4) {
    for (int round = 0; round < 50; round++)
        meet_once(NULL, round);
}

RANKS_TEST(a_file_serves_open_after_open_and_is_removed, 3) {
    char address[128];
    snprintf(address, sizeof address, "file://%s/store", test_folder());
    for (int round = 0; round < 20; round++)
        meet_once(MUSTER_OPTIONS(.rendezvous = address), round);
    job_sync();
    if (rank == 0)
        CHECK_EQ(rmdir(test_folder()), 0);
}

static void *meet_on_thread(void *own) {
    CHECK_OK(meet(own));
    return NULL;
}

RANKS_TEST(concurrent_opens_pair_up_in_the_order_of_creation, 3) {
    enum { OPENS = 6 };
    opening all[OPENS];
    pthread_t threads[OPENS];
    for (int i = 0; i < OPENS; i++)
        all[i] = begin(NULL, false, i);
    for (int i = 0; i < OPENS; i++)
        CHECK(!pthread_create(&threads[i], NULL, meet_on_thread, &all[rank ? OPENS - 1 - i : i]));
    for (int i = 0; i < OPENS; i++)
        pthread_join(threads[i], NULL);
    job_sync();
    for (int i = 0; i < OPENS; i++)
        end(&all[i]);
}

RANKS_TEST(an_open_that_is_only_released_blocks_no_later_one, 2) {
    mu_rendezvous_release(begin(NULL, false, 0).rendezvous);
    meet_once(NULL, 1);
}

RANKS_TEST(a_rank_that_gave_up_before_the_store_was_there_catches_up, 2) {
    opening first = begin(NULL, false, 0);
    if (rank == 1)
        mu_rendezvous_leave(first.rendezvous);
    job_sync();
    if (rank == 0) {
        CHECK_OK(mu_rendezvous_reach(first.rendezvous, limit_of(PATIENT_MS), &(mu_address){0}));
        mu_rendezvous_leave(first.rendezvous);
    }
    job_sync();
    meet_once(NULL, 1);
    mu_rendezvous_release(first.rendezvous);
}

RANKS_TEST(a_failure_reaches_the_ranks_that_wait, 4) {
    opening own = begin(NULL, false, 0);
    mu_address local;
    CHECK_OK(mu_rendezvous_reach(own.rendezvous, limit_of(PATIENT_MS), &local));
    job_sync();
    if (rank == 2)
        CHECK_ERROR(mu_rendezvous_fail(own.rendezvous, MUSTER_ERR_DEVICE, "rank 2 has no GPU"),
                    MUSTER_ERR_DEVICE, "rank 2 has no GPU");
    else
        CHECK_ERROR(meet(&own), MUSTER_ERR_DEVICE, "rank 2 has no GPU");
    CHECK_ERROR(mu_rendezvous_fail(own.rendezvous, MUSTER_ERR_PEER_LOST, "later"),
                MUSTER_ERR_DEVICE, "rank 2 has no GPU");
    job_sync();
    mu_rendezvous_leave(own.rendezvous);
    meet_once(NULL, 1);
    mu_rendezvous_release(own.rendezvous);
}

RANKS_TEST(a_frozen_store_is_blamed_on_the_rank_0_that_hosts_it, 2) {
    opening own = begin(NULL, false, 0);
    CHECK_OK(mu_rendezvous_reach(own.rendezvous, limit_of(PATIENT_MS), &(mu_address){0}));
    job_sync();
    if (rank == 0)
        job_raise(SIGSTOP);
    own.timeout_ms = 50;
    CHECK_ERROR(meet(&own), MUSTER_ERR_TIMEOUT, "rank 0");
    end(&own);
}

static void apply_to_join(int rank) {
    opening own = begin(NULL, true, 0);
    info mine = {getpid(), rank, 0};
    void *answer = NULL;
    size_t size = 0;
    CHECK_OK(mu_rendezvous_apply(own.rendezvous, &mine, sizeof mine, limit_of(PATIENT_MS), &answer,
                                 &size));
    CHECK(size == sizeof mine && memcmp(answer, &mine, size) == 0);
    free(answer);
    end(&own);
}

static void echo_application(mu_rendezvous *rendezvous) {
    info theirs;
    int64_t ticket = 0;
    mu_wait_limit limit = limit_of(PATIENT_MS);
    CHECK_OK(
        mu_rendezvous_take_application(rendezvous, limit, true, &theirs, sizeof theirs, &ticket));
    CHECK_EQ(theirs.label, 0);
    CHECK_OK(mu_rendezvous_answer(rendezvous, ticket, &theirs, sizeof theirs, limit));
}

RANKS_TEST(a_growing_group_hosts_the_store_anew_for_its_joiners, 4) {
    if (rank >= 2) {
        job_sync();
        apply_to_join(rank);
        job_sync();
        return;
    }
    opening own = begin(MUSTER_OPTIONS(.rank = rank, .world_size = 2), false, 0);
    CHECK_OK(meet(&own));
    mu_rendezvous_leave(own.rendezvous);
    job_sync();
    if (rank == 0)
        job_raise(SIGKILL);
    while (kill(job_pid(0), 0) == 0)
        test_sleep_ms(1);
    echo_application(own.rendezvous);
    echo_application(own.rendezvous);
    job_sync();
    end(&own);
}

RANKS_TEST(a_withdrawn_application_is_passed_over, 2) {
    opening own = begin(MUSTER_OPTIONS(.rank = rank, .world_size = 2), false, 0);
    CHECK_OK(meet(&own));
    mu_rendezvous_leave(own.rendezvous);
    if (rank == 1) {
        opening early = begin(NULL, true, 0);
        CHECK_ERROR(mu_rendezvous_apply(early.rendezvous, &(info){.label = 1}, sizeof(info),
                                        limit_of(BRIEF_MS), &(void *){NULL}, &(size_t){0}),
                    MUSTER_ERR_TIMEOUT, "no group of this name grew");
        end(&early);
    }
    job_sync();
    if (rank == 0)
        echo_application(own.rendezvous);
    else
        apply_to_join(rank);
    job_sync();
    end(&own);
}

TEST(a_damaged_counter_is_refused) {
    static const int64_t values[] = {INT64_MIN, -1, INT64_MAX - 1};
    muster_store *store = NULL;
    CHECK_OK(muster_store_serve("tcp://127.0.0.1:0", &store));
    for (size_t i = 0; i < MU_LENGTH(values); i++) {
        CHECK_OK(muster_store_remove(store, "muster/1/0/0:/0/ticket/0"));
        CHECK_OK(muster_store_add(store, "muster/1/0/0:/0/ticket/0", values[i], NULL));
        opening own = begin(MUSTER_OPTIONS(.store = store, .world_size = 2), false, 0);
        own.timeout_ms = BRIEF_MS;
        CHECK_ERROR(meet(&own), MUSTER_ERR_RENDEZVOUS, "damaged counter");
        end(&own);
    }
    muster_store_close(store);
}
