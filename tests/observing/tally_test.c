/* Whom the tally names, in jobs whose steps are drawn at random. */
#include "control/stragglers.h"
#include "support/test.h"

#include <stdlib.h>

#define STEP_NS (20 * MU_MS)
#define TRANSFER_NS (100 * MU_US)

typedef struct job {
    int size;
    int slow_rank; /* or -1 */
    double slowdown;
    double noise; /* the deviation of a rank's time, as a part of it */
    int small_collectives;
    uint64_t random;
    mu_tally tally;
} job;

/* Close to normal, with a deviation of 1. */
static double draw(job *run) {
    double sum = 0;
    for (int i = 0; i < 12; i++)
        sum += (double)(test_random(&run->random) % 1000) / 1000;
    return sum - 6;
}

static void add_collective(job *run, int64_t work_ns, double slowdown) {
    mu_sample sample = {.shortest_ns = TRANSFER_NS};
    double latest = 0;
    double sum = 0;
    for (int rank = 0; rank < run->size; rank++) {
        double own = 1 + run->noise * draw(run) + (rank == run->slow_rank ? slowdown : 0);
        sample.last = own > latest ? rank : sample.last;
        latest = MU_MAX(latest, own);
        sum += own;
    }
    sample.span_ns = (int64_t)(latest * (double)work_ns) + TRANSFER_NS;
    sample.total_ns = run->size * sample.span_ns - (int64_t)(sum * (double)work_ns);
    mu_tally_add(&run->tally, run->size, &sample);
}

static void take_step(job *run) {
    add_collective(run, STEP_NS, run->slowdown);
    for (int i = 0; i < run->small_collectives; i++)
        add_collective(run, 50 * MU_US, 0);
}

static job draw_job(uint64_t seed) {
    static const int sizes[] = {2, 3, 4, 8, 32};
    job run = {.random = seed, .slow_rank = -1, .tally = MU_EMPTY_TALLY};
    run.size = sizes[seed % MU_LENGTH(sizes)];
    run.noise = 0.01 * (double)(test_random(&run.random) % 4);
    run.small_collectives = test_random(&run.random) % 2 ? 0 : 30;
    return run;
}

TEST(a_rank_that_is_a_tenth_slower_is_named_within_100_steps_and_later_cleared) {
    for (uint64_t seed = 1; seed <= 100; seed++) {
        job run = draw_job(seed);
        run.slow_rank = (int)(seed / 5 % run.size);
        run.slowdown = 0.1;
        for (int step = 0; step < 100; step++)
            take_step(&run);
        CHECK_EQ(run.tally.straggler, run.slow_rank);
        CHECK(run.tally.share > 0.04 && run.tally.share < 0.12);
        run.slowdown = 0;
        for (int step = 0; step < 100; step++)
            take_step(&run);
        CHECK_EQ(run.tally.straggler, -1);
        free(run.tally.ranks);
    }
}

TEST(an_even_job_names_nobody_however_noisy_and_despite_stalls) {
    for (uint64_t seed = 1; seed <= 40; seed++) {
        job run = draw_job(seed);
        run.noise *= 5;
        run.slow_rank = 1;
        for (int step = 0; step < 400; step++) {
            run.slowdown = step % 50 == 7 ? 100 : 0;
            take_step(&run);
            CHECK_EQ(run.tally.straggler, -1);
        }
        free(run.tally.ranks);
    }
}
