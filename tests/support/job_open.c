#include "support/job.h"

muster_group *job_open(const muster_options *options) {
    muster_group *group = NULL;
    CHECK_OK(muster_group_open(options, &group));
    CHECK_OK(muster_group_ready(group, MUSTER_FOREVER));
    return group;
}
