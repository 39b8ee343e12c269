/* Hands described operations to the backends. */
#ifndef MU_GROUP_POST_H
#define MU_GROUP_POST_H

#include "group/describe.h"

muster_status mu_post(muster_group *group, const mu_arguments *arguments, const muster_call *given);

/* A suspend or a resume, on a group that the caller keeps. */
muster_status mu_post_transition(muster_group *group, mu_kind kind, const muster_call *call);

/* Operations under one handle. */
typedef struct mu_list_call {
    mu_kind kind;
    const void *entries;
    size_t length;
    muster_status (*read_entry)(const void *entries, size_t index, mu_arguments *arguments);
} mu_list_call;

muster_status mu_post_list(muster_group *group, const mu_list_call *list, const muster_call *given);

#endif
