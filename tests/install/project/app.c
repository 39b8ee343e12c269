/* A user's program in C99, with both kinds of initialiser. */
#include <muster.h>
#include <stdio.h>

/* muster has a function of this name inside, which a static link must not mind. */
int mu_log(void);

int mu_log(void) {
    return fprintf(stderr, "%s\n", muster_last_error());
}

int main(void) {
    muster_options options = MUSTER_OPTIONS_INIT;
    muster_group *group = NULL;
    options.name = "app";
    muster_status status = muster_group_open(&options, &group);
    int rank = muster_group_rank(group), sum = 0;
    if (status == MUSTER_OK)
        status = muster_all_reduce(group, &rank, &sum, 1, MUSTER_I32, MUSTER_SUM,
                                   MUSTER_CALL(.timeout_ms = 60000));
    if (status != MUSTER_OK)
        mu_log();
    else if (rank == 0)
        printf("%d ranks add up to %d\n", muster_group_size(group), sum);
    muster_group_close(group);
    return status != MUSTER_OK;
}
