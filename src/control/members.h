/* Who is still in the group: news that is announced to every rank. */
#ifndef MU_CONTROL_MEMBERS_H
#define MU_CONTROL_MEMBERS_H

#include "control/calls.h"
#include "control/node.h"

/* A rank that is unreachable may turn out to be closed or lost; those two are final. Only a loss
 * breaks the group at once. The others do when an operation needs the rank. */
typedef enum mu_standing {
    MU_PRESENT,
    MU_UNREACHABLE, /* it has closed or died, and which is not known */
    MU_CLOSED,
    MU_LOST
} mu_standing;

typedef enum mu_loss {
    MU_DIED,
    MU_FELL_SILENT,
    MU_ACCUSED_FALSELY,
    MU_PARTLY_CUT_OFF,
    MU_ABSENT_FROM_SHRINK,
    MU_LEFT_BEHIND,
    MU_GARBLED,
    MU_LOSS_COUNT
} mu_loss;

/* The head of a GONE note. For a lost rank the sentence follows, since not all who hear of it may
 * know its host. */
typedef struct mu_gone {
    int32_t rank;
    uint16_t standing;
    uint16_t loss;
    int64_t suspected_ns; /* 0: the loss is a fact. Else an accusation; see liveness.h */
    mu_farewell farewell;
} mu_gone;

typedef struct mu_gone_member {
    uint64_t rank;
    mu_gone gone;
    int64_t gone_ns;
} mu_gone_member;

typedef struct mu_membership {
    mu_map gone; /* of the other ranks */
    mu_standing own;
    mu_loss own_loss;      /* if it is lost */
    _Atomic bool any_gone; /* for readers without the lock */
    uint64_t own_collectives;
    int lowest;    /* all below it are gone */
    int successor; /* the next rank present, when the ring was last checked */
} mu_membership;

mu_standing mu_members_standing(const mu_control *control, int rank);
bool mu_members_is_gone(const mu_control *control, int rank);
/* Counting this rank. */
int mu_members_present(const mu_control *control);
/* The lowest rank present, but at most this one. */
int mu_members_lowest(mu_control *control);
/* The number that messages give a rank of the group. */
int mu_members_job_rank(const mu_control *control, int rank);
/* As mu_text_add_job_ranks and mu_text_add_call do. */
int mu_text_add_members(mu_text *text, const mu_control *control,
                        bool (*chosen)(int rank, const void *arg), const void *arg);
void mu_text_add_members_call(mu_text *text, const mu_control *control, const mu_call *call);
/* "rank 3 (host n2, pid 811)", or "rank 3 (group rank 1, host n2, pid 811)". */
void mu_text_add_rank(mu_text *text, const mu_control *control, int rank);

void mu_members_declare_lost(mu_control *control, int rank, mu_loss loss, int64_t suspected_ns);
/* If the rank never spoke on its link, it may have closed before its process ended. */
void mu_members_process_ended(mu_control *control, int rank, bool had_spoken);
/* A new child takes over the losses of whole processes that its parent knows of. */
void mu_members_inherit(mu_control *child, const mu_control *parent);
void mu_members_leave(mu_control *control, uint64_t collectives);
mu_farewell mu_members_farewell(const mu_control *control);

bool mu_members_is_farewell(const mu_note *note);
/* For a note to a rank that has closed its group. One that wakes can finish a split and close the
 * parent before it reads that it was put out, and must not then go on in the child. */
void mu_members_hear_after_close(mu_node *node, uint64_t sender, int own_rank, mu_note note);
bool mu_members_receive(mu_control *control, mu_note *note);
/* Keeps a link to the next rank present, so that those present stay connected and watched. */
int64_t mu_members_step(mu_control *control);

#endif
