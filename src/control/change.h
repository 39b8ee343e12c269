/* A split or a grow, which takes place on all ranks that go on, or on none.
 *
 * A rank is prepared once it knows the child's members: from an all-gather of the colors, or from
 * rank 0's list of the joiners. It then enters a barrier. Passing that completes the change, since
 * all are prepared. If the group breaks first, a rank that is not prepared fails at once, since
 * nobody can have passed.
 *
 * A prepared rank cannot tell, and announces that it is UNDECIDED. Any rank that has completed the
 * change says so, which settles it. Meanwhile all vote, whatever their programs are doing: it
 * completes if all who are present are prepared, and are a majority. A grow can do with fewer;
 * see change.c.
 *
 * A joiner is told its place before all this, and is admitted once an old member speaks to it in
 * the new group. */
#ifndef MU_CONTROL_CHANGE_H
#define MU_CONTROL_CHANGE_H

#include "control/agreement.h"
#include "control/mailbox.h"

/* A grown group has at most this many ranks, whose infos fit one value of the store. */
#define MU_MOST_GROWN_RANKS (1 << 16)

typedef enum mu_change_state {
    MU_CHANGE_IDLE,
    MU_CHANGE_CALLED,
    MU_CHANGE_GATHERING,
    MU_CHANGE_AWAITING_JOINERS,
    MU_CHANGE_PREPARED,
    MU_CHANGE_UNDECIDED,
    MU_CHANGE_AWAITING_ADMISSION,
    MU_CHANGE_COMPLETED,
    MU_CHANGE_FAILED
} mu_change_state;

typedef struct mu_split_choice {
    int32_t color;
    int32_t key;
    int32_t rank;
} mu_split_choice;

/* How many processes wait to join. A count is void once another change has been called. */
typedef struct mu_waiting {
    uint64_t serial;
    uint64_t changes;
    int64_t count;
} mu_waiting;

/* Changes are numbered from 1, alike on all ranks. */
typedef struct mu_change {
    mu_change_state state;
    uint64_t number; /* of the latest call; it numbers the child too */
    int64_t deadline;
    mu_collective collective;
    mu_buffer joiners; /* mu_peer_info */
    uint64_t joiners_number;

    uint64_t prepared;
    uint64_t completed; /* on any rank, as far as this one knows */
    uint64_t announced; /* as completed */
    uint64_t given_up;  /* after it was prepared */
    uint64_t voted_on;
    mu_agreement agreement;

    mu_waiting waiting;
    int old_size; /* for a joiner */
} mu_change;

void mu_change_init(mu_change *change);
void mu_change_free(mu_change *change);

/* In the state IDLE. Returns the number of the child, whose endpoint is to be opened next. */
uint64_t mu_change_call(mu_control *control);
/* One of these, once all ranks are known to have called. `all` gets each rank's choice. */
void mu_change_split(mu_control *control, const mu_split_choice *own, mu_split_choice *all,
                     int64_t deadline);
void mu_change_grow(mu_control *control, int64_t deadline);
/* On rank 0, once it has told the joiners their places. */
void mu_change_name_joiners(mu_control *control, const mu_peer_info *joiners, int count);
/* Instead of all that, on a joiner's new group. */
void mu_change_await_admission(mu_control *control, int old_size, int64_t deadline);
static inline bool mu_change_is_over(const mu_change *change) {
    return change->state >= MU_CHANGE_COMPLETED;
}
/* Once it is over, or if it is only CALLED. Returns whether it has completed. */
bool mu_change_finish(mu_control *control);
/* Sorts `all`, and fills `ranks` with those of the color, in the child's order. Returns how many.
 */
int mu_split_members(mu_split_choice *all, int size, int color, int *ranks);

/* On rank 0, with what `number` was before it counted. */
void mu_change_tell_waiting(mu_control *control, uint64_t changes, int count);
static inline int mu_change_waiting(const mu_change *change) {
    return change->waiting.changes == change->number ? (int)change->waiting.count : 0;
}
bool mu_change_receive_waiting(mu_control *control, mu_note *note);

void mu_change_heard_from(mu_control *control, int rank);
void mu_change_learn_completed(mu_control *control, uint64_t number);
bool mu_change_receive(mu_control *control, mu_note *note);
int64_t mu_change_step(mu_control *control);

#endif
