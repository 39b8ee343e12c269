#include "control/diagnosis.h"

#include "control/control.h"

enum { LONGEST_CHAIN = 64, LINKS_SHOWN = 8, MOST_VARIANTS = 8 };

typedef enum condition { ANY, GONE, SILENT, STUCK, ELSEWHERE, BLOCKED } condition;

/* One rank waiting in one call, and a condition to pick from those it waits for. */
typedef struct wait {
    const mu_control *control;
    int64_t since;
    int rank;
    const mu_call *call;
    condition picked;
} wait;

static const mu_position *position_of(const wait *waiting, int rank) {
    return mu_inquiry_position(waiting->control, rank, waiting->since);
}

static condition condition_of(const wait *waiting, int rank) {
    const mu_position *position = position_of(waiting, rank);
    if (mu_members_is_gone(waiting->control, rank))
        return GONE;
    if (!position)
        return SILENT;
    if (position->is_stuck)
        return STUCK;
    return position->current.exists && position->current.blocks ? BLOCKED : ELSEWHERE;
}

static bool tags_match(int32_t a, int32_t b) {
    return a == b || MU_MIN(a, b) == MUSTER_ANY_TAG;
}

static bool is_other_half(const wait *waiting, const mu_call *theirs) {
    const mu_signature *ours = &waiting->call->signature;
    return theirs->exists && mu_kind_is_transfer(theirs->signature.kind) &&
           (theirs->signature.kind == MU_SEND) != (ours->kind == MU_SEND) &&
           theirs->signature.kind != MU_PEEK && theirs->peer == waiting->rank &&
           tags_match(theirs->signature.tag, ours->tag) &&
           !((theirs->signature.flags ^ ours->flags) & MU_ON_DEVICE);
}

/* On a GPU the other half may be posted, and yet queued behind the peer's current call. */
static bool has_done_its_part(const wait *waiting, const mu_call *theirs) {
    bool holds_a_stream = theirs->exists && (theirs->signature.flags & MU_ON_DEVICE);
    return is_other_half(waiting, theirs) || (waiting->call->checked && !holds_a_stream);
}

static bool waits_for(const wait *waiting, int rank) {
    const mu_call *call = waiting->call;
    const mu_position *own = position_of(waiting, waiting->rank);
    const mu_position *position = position_of(waiting, rank);
    if (mu_kind_is_transfer(call->signature.kind)) {
        if (call->peer == MUSTER_ANY_RANK)
            return rank != waiting->rank && !mu_members_is_gone(waiting->control, rank);
        return rank == call->peer && !(position && has_done_its_part(waiting, &position->current));
    }
    if (rank == waiting->rank)
        return false;
    if (own && own->awaited == rank)
        return true;
    if (call->signature.kind == MU_SUBGROUP)
        return false;
    if (!position)
        return !mu_members_is_gone(waiting->control, rank);
    return position->collectives_posted < call->sequence;
}

static bool is_picked(int rank, const void *arg) {
    const wait *waiting = arg;
    return waits_for(waiting, rank) &&
           (waiting->picked == ANY || condition_of(waiting, rank) == waiting->picked);
}

/* The first of the ranks waited for that are in that condition, or -1; and how many there are. */
static int find(wait *waiting, condition picked, int *count) {
    int first = -1;
    waiting->picked = picked;
    *count = 0;
    for (int rank = waiting->control->size - 1; rank >= 0; rank--) {
        if (is_picked(rank, waiting)) {
            first = rank;
            ++*count;
        }
    }
    return first;
}

void mu_diagnose_awaited(mu_text *text, const mu_control *control, int rank, const mu_call *call,
                         int64_t since) {
    wait waiting = {control, since, rank, call, ANY};
    mu_text_add_members(text, control, is_picked, &waiting);
}

static void add_what_is_missing(mu_text *text, const mu_control *control, const mu_call *call) {
    if (mu_kind_is_transfer(call->signature.kind)) {
        mu_text_add(text, "posted the matching %s",
                    call->signature.kind == MU_SEND ? "recv" : "send");
    } else {
        mu_text_add(text, "entered ");
        mu_text_add_members_call(text, control, call);
    }
}

static void add_last_call(mu_text *text, const mu_control *control, const mu_position *position) {
    const mu_call *call = position->current.exists ? &position->current : &position->last;
    if (!call->exists)
        return;
    mu_text_add(text, "; the last call of rank %d, ", position->rank);
    mu_text_add_members_call(text, control, call);
    mu_text_add(text, position->current.exists ? ", was posted " : ", ended ");
    mu_text_add_duration(text, call->age_ns);
    mu_text_add(text, " ago");
}

/* Those who hold up the call and wait for nobody themselves. Returns whether there are any. */
static bool add_culprits(mu_text *text, const mu_control *control, wait *waiting) {
    size_t start = text->length;
    for (condition picked = GONE; picked < BLOCKED; picked++) {
        int count = 0;
        int first = find(waiting, picked, &count);
        if (count == 0)
            continue;
        mu_text_add(text, "%s", text->length > start ? "; " : "");
        if (count == 1 && picked != ELSEWHERE)
            mu_text_add_rank(text, control, first);
        else
            mu_text_add_members(text, control, is_picked, waiting);
        if (picked == GONE) {
            mu_text_add(text, " left the group");
        } else if (picked == SILENT) {
            mu_text_add(text, count == 1 ? " is frozen or cut off: it does not answer"
                                         : " are frozen or cut off: they do not answer");
            if (count > 1 && count > control->size / 2)
                mu_text_add(text, ", or else rank %d is the one that is cut off",
                            mu_members_job_rank(control, control->rank));
        } else if (picked == STUCK) {
            mu_text_add(text, " %s alive, but stuck inside muster or a library that it calls",
                        count == 1 ? "is" : "are");
        } else {
            mu_text_add(text, count == 1 ? " is alive but has not " : " are alive but have not ");
            add_what_is_missing(text, control, waiting->call);
            add_last_call(text, control, position_of(waiting, first));
        }
    }
    return text->length > start;
}

static void add_no_culprit(mu_text *text, const mu_call *call) {
    if (call->signature.kind == MU_OPEN)
        mu_text_add(text, "all ranks have met, but are still setting up their devices or links");
    else if (call->signature.kind == MU_GROW)
        mu_text_add(text, "every rank has made the call, but too few processes have come to join");
    else if (mu_kind_is_transition(call->signature.kind))
        mu_text_add(text, "every rank has made the call, but earlier work holds up a GPU, or NCCL "
                          "is stuck");
    else if (call->signature.flags & MU_ON_DEVICE)
        mu_text_add(text, "every rank has made the call, but its kernel has not finished: earlier "
                          "work holds up a stream, or NCCL is stuck");
    else
        mu_text_add(text, "every rank has made the call, but its data is still on the way");
}

typedef struct chain {
    wait waits[LONGEST_CHAIN];
    int length;
    int cycle_start; /* -1: none */
} chain;

static bool has_culprits(wait *waiting) {
    int all = 0;
    int blocked = 0;
    find(waiting, ANY, &all);
    find(waiting, BLOCKED, &blocked);
    return all > blocked;
}

/* Follows who waits for whom, to a rank that waits for nobody or to one met before. */
static void follow(chain *path) {
    while (path->length < LONGEST_CHAIN && !has_culprits(&path->waits[path->length - 1])) {
        wait *last = &path->waits[path->length - 1];
        int count = 0;
        int next = find(last, BLOCKED, &count);
        if (count == 0)
            return;
        for (int i = 0; i < path->length; i++) {
            if (path->waits[i].rank == next) {
                path->cycle_start = i;
                return;
            }
        }
        path->waits[path->length++] =
            (wait){last->control, last->since, next, &position_of(last, next)->current, ANY};
    }
}

static bool is_in_cycle(int rank, const void *arg) {
    const chain *path = arg;
    for (int i = path->cycle_start; i < path->length; i++) {
        if (path->waits[i].rank == rank)
            return true;
    }
    return false;
}

static void add_links(mu_text *text, const chain *path, int first) {
    const mu_control *control = path->waits[0].control;
    for (int i = first; i < path->length; i++) {
        if (i == first + LINKS_SHOWN && i < path->length - 1) {
            mu_text_add(text, ", ...");
            i = path->length - 1;
        }
        mu_text_add(text, "%srank %d waits in ", i > first ? ", " : "",
                    mu_members_job_rank(control, path->waits[i].rank));
        mu_text_add_members_call(text, control, path->waits[i].call);
    }
}

void mu_diagnose_wait(mu_text *text, const mu_control *control, const mu_call *call,
                      int64_t since) {
    chain path = {{{control, since, control->rank, call, ANY}}, 1, -1};
    follow(&path);
    if (path.cycle_start >= 0) {
        int count = mu_text_add_members(text, control, is_in_cycle, &path);
        mu_text_add(text, " %s in a cycle: ", count > 1 ? "wait on each other" : "waits on itself");
        add_links(text, &path, 0);
        return;
    }
    add_links(text, &path, 1);
    mu_text_add(text, "%s", path.length > 1 ? ", and " : "");
    if (!add_culprits(text, control, &path.waits[path.length - 1]))
        add_no_culprit(text, path.waits[path.length - 1].call);
}

/* ---- Mismatches ---- */

/* The ranks that passed the same thing. */
typedef struct variant {
    const mu_control *control;
    uint64_t sequence;
    int64_t since;
    const mu_signature *signature;
    int count;
} variant;

static const mu_signature *signature_of(const variant *poll, int rank) {
    const mu_position *position = mu_inquiry_position(poll->control, rank, poll->since);
    if (!position || !position->asked.exists || position->asked.sequence != poll->sequence)
        return NULL;
    return &position->asked.signature;
}

static bool is_in_variant(int rank, const void *arg) {
    const variant *side = arg;
    const mu_signature *signature = signature_of(side, rank);
    return signature && mu_signatures_equal(signature, side->signature);
}

bool mu_diagnose_has_all_signatures(const mu_control *control, uint64_t sequence, int64_t since) {
    variant poll = {control, sequence, since, NULL, 0};
    for (int rank = 0; rank < control->size; rank++) {
        if (!mu_members_is_gone(control, rank) && !signature_of(&poll, rank))
            return false;
    }
    return true;
}

static int find_variants(const variant *poll, variant *variants) {
    int count = 0;
    for (int rank = 0; rank < poll->control->size; rank++) {
        int side = 0;
        while (side < count && !is_in_variant(rank, &variants[side]))
            side++;
        if (side == count && count < MOST_VARIANTS && signature_of(poll, rank)) {
            variants[count] = *poll;
            variants[count++].signature = signature_of(poll, rank);
        }
        if (side < count)
            variants[side].count++;
    }
    return count;
}

static mu_signature with_job_root(const variant *side) {
    mu_signature signature = *side->signature;
    if (mu_kinds[signature.kind].collective && mu_control_has_rank(side->control, signature.root))
        signature.root = mu_members_job_rank(side->control, signature.root);
    return signature;
}

static void add_variant(mu_text *text, const variant *side, const variant *against) {
    mu_text_add_members(text, side->control, is_in_variant, side);
    mu_text_add(text, " ");
    mu_signature mine = with_job_root(side);
    mu_signature other = with_job_root(against);
    mu_text_add_difference(text, &mine, &other);
}

bool mu_diagnose_mismatch(mu_text *text, const mu_control *control, uint64_t sequence,
                          int64_t since) {
    variant variants[MOST_VARIANTS];
    int count = find_variants(&(variant){control, sequence, since, NULL, 0}, variants);
    int majority = 0;
    if (count < 2)
        return false;
    for (int side = 1; side < count; side++)
        majority = variants[side].count > variants[majority].count ? side : majority;
    for (int side = 0; side < count; side++) {
        if (side != majority) {
            add_variant(text, &variants[side], &variants[majority]);
            mu_text_add(text, ", ");
        }
    }
    add_variant(text, &variants[majority], &variants[majority == 0]);
    return true;
}
