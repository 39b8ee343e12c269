/* A rank that opens its group, sums the ranks' numbers and prints the result. Its argument adds:
 *   crash    on torchrun's first attempt, the ranks fall out of step in the store and one dies
 *   heal     rank 0 dies, and the others shrink and take in its replacement
 *   linger   the same, and the replacement outlasts them
 *   quit     as heal, but rank 0 exits with 3 */
#include <muster.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void must(muster_status status) {
    if (status == MUSTER_OK)
        return;
    fprintf(stderr, "%s: %s\n", muster_status_name(status), muster_last_error());
    _exit(EXIT_FAILURE);
}

static bool is_zero(const char *variable) {
    const char *value = getenv(variable);
    return !value || strcmp(value, "0") == 0;
}

static muster_group *open_group(void) {
    muster_group *group = NULL;
    must(muster_group_open(NULL, &group));
    must(muster_group_ready(group, MUSTER_FOREVER));
    return group;
}

static void sum_and_close(muster_group *group) {
    int32_t sum = muster_group_rank(group) + 1;
    must(muster_all_reduce(group, &sum, &sum, 1, MUSTER_I32, MUSTER_SUM, NULL));
    printf("rank %d of %d: sum %d\n", muster_group_rank(group), muster_group_size(group), sum);
    fflush(stdout);
    must(muster_group_close(group));
}

/* Rank 0 dies only when the others are past opening. Their barrier may fail of that. */
static void crash_out_of_step(muster_group *group) {
    muster_group *unanswered = NULL;
    muster_barrier(group, NULL);
    if (muster_group_rank(group) == 0) {
        must(muster_group_open(NULL, &unanswered));
        muster_group_ready(unanswered, 100);
        raise(SIGKILL);
    }
    pause();
}

static muster_group *heal(muster_group *broken, bool quits) {
    muster_group *survivors = NULL;
    muster_group *grown = NULL;
    muster_barrier(broken, NULL);
    if (muster_group_rank(broken) == 0 && quits)
        _exit(3);
    if (muster_group_rank(broken) == 0)
        raise(SIGKILL);
    while (muster_group_lost(broken, NULL, 0) == 0)
        usleep(1000);
    must(muster_group_shrink(broken, 1, &survivors));
    must(muster_group_grow(survivors, muster_group_size(broken), &grown));
    muster_group_close(broken);
    must(muster_group_close(survivors));
    return grown;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    bool lingers = strcmp(mode, "linger") == 0;
    bool quits = strcmp(mode, "quit") == 0;
    muster_group *group = NULL;
    if (!is_zero("MUSTER_RESTART_COUNT")) {
        must(muster_group_join(NULL, &group));
        sum_and_close(group);
        usleep(lingers ? 500000 : 0);
        puts("the replacement has finished");
        return EXIT_SUCCESS;
    }
    group = open_group();
    if (strcmp(mode, "crash") == 0 && is_zero("TORCHELASTIC_RESTART_COUNT"))
        crash_out_of_step(group);
    sum_and_close(lingers || quits || strcmp(mode, "heal") == 0 ? heal(group, quits) : group);
    return EXIT_SUCCESS;
}
