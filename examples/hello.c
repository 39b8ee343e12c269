/* muster run -n 4 -- example_hello */
#include <muster.h>
#include <stdio.h>

int main(void) {
    muster_group *group = NULL;
    muster_status status = muster_group_open(NULL, &group);
    int rank = muster_group_rank(group), sum = 0;
    if (status == MUSTER_OK)
        status = muster_all_reduce(group, &rank, &sum, 1, MUSTER_I32, MUSTER_SUM, NULL);
    if (status == MUSTER_OK)
        printf("rank %d of %d: the ranks add up to %d\n", rank, muster_group_size(group), sum);
    else
        fprintf(stderr, "%s\n", muster_last_error());
    muster_group_close(group);
    return status != MUSTER_OK;
}
