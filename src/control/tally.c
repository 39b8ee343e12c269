/* Judges the samples of stragglers.h. */
#include "control/stragglers.h"

#include <stdlib.h>

#define LONGEST_EPOCH MU_SECOND
/* Waking a rank from its sleep can take this long, so a shorter epoch would judge the scheduler. */
#define SHORTEST_EPOCH (500 * MU_US)
/* A rank that is a tenth slower costs the others an eleventh of their time. */
#define SHARE_FOR_VOTE 0.03
#define SHARE_FOR_NAMING 0.04
/* With these, chance names one of two equal ranks in a few of a million tallies. */
#define DEVIATIONS 4.5
enum { FEWEST_VOTES = 20 };

typedef struct standing {
    int votes;
    double share;
} standing;

/* Of one rank, or with -1 of all together. */
static standing standing_of(const mu_tally *tally, int rank) {
    int epochs = (int)MU_MIN(tally->epochs, MU_EPOCHS_KEPT);
    standing sum = {0, 0};
    for (const mu_vote *vote = tally->votes; vote < tally->votes + epochs; vote++) {
        if (vote->rank >= 0 && (rank < 0 || vote->rank == rank)) {
            sum.votes++;
            sum.share += vote->share / epochs;
        }
    }
    return sum;
}

static bool is_beyond_chance(int votes, int all_votes, int size) {
    double chance = 1.0 / size;
    double excess = votes - chance * all_votes;
    return votes >= FEWEST_VOTES && excess > 0 &&
           excess * excess >= DEVIATIONS * DEVIATIONS * all_votes * chance * (1 - chance);
}

static bool name_if_straggler(mu_tally *tally, int size, int rank) {
    standing own = standing_of(tally, rank);
    standing all = standing_of(tally, -1);
    double share = own.share - (all.share - own.share) / (size - 1);
    if (rank < 0 || share < SHARE_FOR_NAMING || !is_beyond_chance(own.votes, all.votes, size))
        return false;
    tally->straggler = rank;
    tally->share = share;
    return true;
}

static void close_epoch(mu_tally *tally, int size) {
    const mu_lateness *leader = &tally->ranks[tally->leader];
    double share = MU_MIN((double)leader->epoch_cost_ns / (double)tally->epoch_ns, 1.0);
    mu_vote vote = {share >= SHARE_FOR_VOTE ? tally->leader : -1, share};
    tally->votes[tally->epochs++ % MU_EPOCHS_KEPT] = vote;
    if (!name_if_straggler(tally, size, tally->straggler) &&
        !name_if_straggler(tally, size, vote.rank)) {
        tally->straggler = -1;
        tally->share = 0;
    }
    /* Most of the longest stretch of work, so that an epoch takes in one such stretch and the small
     * collectives around it. It shrinks slowly, as some epochs will have none. */
    int64_t target = MU_MAX(tally->longest_work_ns / 4 * 3, tally->epoch_target_ns / 2);
    tally->epoch_target_ns = MU_MIN(target, LONGEST_EPOCH);
    tally->epoch_ns = tally->longest_work_ns = 0;
}

static void charge(mu_tally *tally, int rank, int64_t wait_ns) {
    mu_lateness *late = &tally->ranks[rank];
    late->times_last++;
    late->cost_ns = MU_MIN(late->cost_ns + wait_ns, MU_NEVER);
    late->epoch_cost_ns = wait_ns + (late->epoch == tally->epochs ? late->epoch_cost_ns : 0);
    late->epoch_cost_ns = MU_MIN(late->epoch_cost_ns, MU_NEVER);
    late->epoch = tally->epochs;
    const mu_lateness *leader = &tally->ranks[tally->leader];
    if (leader->epoch != tally->epochs || late->epoch_cost_ns > leader->epoch_cost_ns)
        tally->leader = rank;
}

void mu_tally_add(mu_tally *tally, int size, const mu_sample *sample) {
    if (!tally->ranks)
        tally->ranks = calloc(size, sizeof *tally->ranks);
    if (!tally->ranks)
        return;
    int64_t wait_ns = (sample->total_ns - sample->shortest_ns) / (size - 1) - sample->shortest_ns;
    wait_ns = MU_MAX(wait_ns, 0);
    charge(tally, (int)sample->last, wait_ns);
    tally->compared++;
    tally->epoch_ns += sample->span_ns;
    tally->longest_work_ns = MU_MAX(tally->longest_work_ns, sample->span_ns - wait_ns);
    if (tally->epoch_ns >= MU_MAX(tally->epoch_target_ns, SHORTEST_EPOCH))
        close_epoch(tally, size);
}
