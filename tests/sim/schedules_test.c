#include "sim/sim.h"
#include "support/test.h"

#include <inttypes.h>
#include <stdio.h>

/* The last check shows that the schedules reach the protocol's corners. */
TEST(random_schedules_keep_every_promise) {
    uint64_t first = test_knob("TEST_SEED", 1);
    int64_t count = 100 * test_knob("TEST_RUNS", 50);
    sim_result sum = {0};
    for (uint64_t seed = first; seed < first + count; seed++) {
        sim_result result = sim_run(seed);
        if (result.breach)
            FAIL("%s; see `simulate replay %" PRIu64 "`", result.text, seed);
        sum.shrinks += result.shrinks;
        sum.splits += result.splits;
        sum.grows += result.grows;
        sum.votes += result.votes;
        sum.losses += result.losses;
        sum.accusations_held += result.accusations_held;
        sum.finished += result.finished;
    }
    CHECK(sum.shrinks && sum.splits && sum.grows && sum.votes && sum.losses &&
          sum.accusations_held && sum.finished);
}

/* Rank 0 of two admits the joiner and dies, before rank 1 has finished the grow. */
TEST(an_admitted_joiner_is_not_left_alone) {
    sim_result result = sim_run(555415);
    CHECK_EQ(result.breach, SIM_CLEAN);
    CHECK(result.votes && result.grows == 2);
}

/* Rank 0 is frozen in a split and put out. It wakes, finishes the split and closes the parent. */
TEST(a_rank_that_wakes_into_a_child_stays_lost) {
    sim_result result = sim_run(924506);
    CHECK_EQ(result.breach, SIM_CLEAN);
    CHECK(result.splits && result.losses);
}

TEST(a_seed_replays_its_run) {
    for (uint64_t seed = 1; seed <= 50; seed++) {
        uint64_t fingerprint = sim_run(seed).fingerprint;
        CHECK(fingerprint != sim_run(seed + 1).fingerprint);
        CHECK(fingerprint == sim_run(seed).fingerprint);
    }
}

TEST(notes_grow_with_the_logarithm_of_the_size) {
    sim_figures small = sim_measure(24);
    sim_figures large = sim_measure(24 * 8);
    CHECK(!small.result.breach && !large.result.breach);
    CHECK(large.form.mean_notes < 3 * small.form.mean_notes);
    CHECK(large.name_dead.mean_notes < 3 * small.name_dead.mean_notes);
    CHECK(large.name_frozen.mean_notes < 3 * small.name_frozen.mean_notes);
}

/* The same schedule must be clean without the defect. */
static void check_found(sim_defect defect, sim_breach breach) {
    for (uint64_t seed = 1; seed <= 20000; seed++) {
        sim_planted = defect;
        sim_result result = sim_run(seed);
        sim_planted = SIM_NO_DEFECT;
        if (result.breach == breach) {
            printf("seed %" PRIu64 ": %s\n", seed, result.text);
            CHECK_EQ(sim_run(seed).breach, SIM_CLEAN);
            return;
        }
    }
    FAIL("the defect was not found");
}

TEST(it_finds_a_rank_that_wakes_and_shrinks_alone) {
    check_found(SIM_LOST_RANK_NOT_TOLD, SIM_MEMBERS_DIFFER);
}

TEST(it_finds_a_split_or_grow_that_only_some_ranks_make) {
    check_found(SIM_CHANGE_NOT_AGREED, SIM_TWO_GROUPS);
}

TEST(it_finds_healthy_ranks_put_out_by_one_that_was_cut_off) {
    check_found(SIM_ONE_ACCUSER_BELIEVED, SIM_FALSE_BLAME);
}

TEST(it_finds_a_short_outage_that_back_off_stretches) {
    check_found(SIM_NO_SECOND_CONNECTION, SIM_FALSE_BLAME);
}

TEST(it_finds_a_pause_that_counts_against_a_deadline) {
    check_found(SIM_PAUSE_COUNTS, SIM_FALSE_FAILURE);
}
