/* Which links `muster check` times, and how it judges them. */
#include "check/links.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

/* How often each rank meets each other one, as a matrix. */
static int *count_meetings(int ranks, bool all_pairs) {
    int *meetings = test_alloc(sizeof(int) * ranks * ranks);
    for (int round = 0; round < check_count_rounds(ranks, all_pairs); round++) {
        for (int rank = 0; rank < ranks; rank++) {
            int partner = check_partner(rank, round, ranks, all_pairs);
            if (partner < 0)
                continue;
            CHECK_EQ(check_partner(partner, round, ranks, all_pairs), rank);
            meetings[rank * ranks + partner]++;
        }
    }
    return meetings;
}

TEST(every_pair_meets_once) {
    for (int ranks = 1; ranks <= 70; ranks++) {
        int *meetings = count_meetings(ranks, ranks > CHECK_MOST_RANKS_FOR_ALL_PAIRS);
        for (int i = 0; i < ranks * ranks; i++)
            CHECK_EQ(meetings[i], i / ranks != i % ranks);
        free(meetings);
    }
}

TEST(in_a_large_job_a_rank_meets_its_machine_and_others) {
    enum { PER_MACHINE = 8 };
    for (int ranks = 40; ranks <= 1100; ranks += 7 * PER_MACHINE) {
        int *meetings = count_meetings(ranks, false);
        for (int rank = 0; rank < ranks; rank++) {
            int counts[2] = {0};
            for (int peer = 0; peer < ranks; peer++)
                counts[peer / PER_MACHINE == rank / PER_MACHINE] += meetings[rank * ranks + peer];
            CHECK_EQ(counts[true], PER_MACHINE - 1);
            CHECK(counts[false] > 0 && counts[false] < CHECK_MOST_RANKS_FOR_ALL_PAIRS);
        }
        free(meetings);
    }
}

enum { RANKS = 8, LINKS = RANKS * (RANKS - 1) };

/* Two machines of four ranks, with a network twenty times slower than their insides. */
static void make_links(check_link *links, double (*factor)(int from, int to)) {
    for (int i = 0; i < RANKS * RANKS; i++) {
        int from = i / RANKS;
        int to = i % RANKS;
        bool is_local = from / 4 == to / 4;
        double speed = (is_local ? 400 : 20) * (1 + i % 5 / 10.0) * factor(from, to);
        if (from != to)
            *links++ = (check_link){from, to, is_local, "nccl", speed, 0, false};
    }
}

static double healthy(int from, int to) {
    return from == 1 && to == 2 ? 0.5 : 1;
}

static double with_one_slow_inside(int from, int to) {
    return from == 1 && to == 2 ? 0.2 : 1;
}

static double with_a_bad_adapter(int from, int to) {
    return from / 4 != to / 4 && (from == 5 || to == 5) ? 0.1 : 1;
}

TEST(a_link_is_compared_only_with_its_like) {
    check_link links[LINKS];
    make_links(links, healthy);
    CHECK_EQ(check_judge_links(links, LINKS), 0);
    make_links(links, with_one_slow_inside);
    CHECK_EQ(check_judge_links(links, LINKS), 1);
    CHECK(links[0].is_slow && links[0].from == 1 && links[0].to == 2 && links[0].usual >= 400);
    CHECK_EQ(check_common_rank(links, LINKS), -1);
}

TEST(the_rank_that_all_slow_links_share_is_found) {
    check_link links[LINKS];
    make_links(links, with_a_bad_adapter);
    CHECK_EQ(check_judge_links(links, LINKS), 8);
    CHECK_EQ(check_common_rank(links, LINKS), 5);
}

TEST(a_lone_pairs_directions_are_compared_with_each_other) {
    check_link links[] = {{0, 1, false, "ucx", 10, 0, false},
                          {1, 0, false, "ucx", 1, 0, false},
                          {2, 0, false, "tcp", 0.1, 0, false}};
    CHECK_EQ(check_judge_links(links, 3), 1);
    for (int i = 0; i < 3; i++)
        CHECK_EQ(links[i].is_slow, links[i].from == 1);
}
