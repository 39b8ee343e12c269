#include "control/control.h"
#include "control/diagnosis.h"

/* Asking starts this long before a deadline, so that the error need not come after it. */
#define LONGEST_LEAD MU_SECOND
/* A rank counts as silent only after this long. If the others were slow to answer, as on crowded
 * cores, it gets several times as long as the slowest, up to a little more for each rank. */
#define TIME_TO_ANSWER (500 * MU_MS)
#define TIME_PER_RANK (10 * MU_MS)
enum { TIMES_THE_SLOWEST = 4 };
#define ASK_EVERY (100 * MU_MS)
/* To tell the minority, ranks that have not made the call yet get this long. */
#define TIME_FOR_STRAGGLERS (2 * MU_SECOND)
#define SLOW_AT_THE_LATEST (30 * MU_SECOND)
/* A rank often closes because of a death that it saw in another group, which gets this long to
 * surface here. */
#define TIME_FOR_CAUSE (200 * MU_MS)
/* What a rank sent before it left may trail the news by this much, except in shared memory. */
#define TIME_FOR_LAST_WORDS (500 * MU_MS)
/* In the store, the forming thread keeps the deadline itself, as it can list who is missing. */
#define TIME_TO_LIST_MISSING (3 * MU_SECOND)
/* In a larger group, ranks take turns to ask and hold back while another does. */
enum { SMALL_GROUP = 16 };

static void review_by(mu_control *control, int64_t due) {
    control->watchdog.review_ns = MU_MIN(control->watchdog.review_ns, due);
}

static int64_t posted_at(const mu_control *control, const mu_pending *op) {
    return mu_run_clock_at(&control->node->clock, op->posted_ns);
}

static bool is_collective(const mu_call *call) {
    return mu_kinds[call->signature.kind].collective;
}

void mu_watchdog_report_mismatch(mu_control *control, const mu_pending *collective) {
    int64_t now = mu_control_now(control);
    if (control->watchdog.reported.concern == MU_NO_CONCERN)
        control->watchdog.reported =
            (mu_case){.concern = MU_DIFFERENT,
                      .record = collective->record,
                      .call = collective->call,
                      .posted_ns = now,
                      .opens_ns = now,
                      .due_ns = now + MU_MIN(collective->timeout_ns, TIME_FOR_STRAGGLERS)};
    control->news |= MU_NEWS_REVIEW_DUE;
}

/* ---- Operations that need a rank that has left ---- */

static bool is_long_gone(const mu_control *control, int rank) {
    const mu_gone_member *member = mu_map_find(&control->members.gone, rank);
    return member && mu_control_now(control) >= member->gone_ns + TIME_FOR_LAST_WORDS;
}

static int64_t last_words_end(const mu_control *control, const mu_calls *calls,
                              const mu_gone_member *member) {
    bool said_them_here =
        member->gone.standing == MU_CLOSED && calls->formed &&
        control->peers[member->rank].machine == control->peers[control->rank].machine;
    return member->gone_ns + (said_them_here ? TIME_FOR_CAUSE : TIME_FOR_LAST_WORDS);
}

/* The ranks that have left and have nothing more to say. */
typedef struct leavers {
    int count;
    const mu_gone *first; /* the one that finished the fewest collectives */
} leavers;

static leavers find_leavers(mu_control *control, const mu_calls *calls) {
    leavers found = {0};
    for (size_t i = 0; i < control->members.gone.count; i++) {
        const mu_gone_member *member = mu_map_at(&control->members.gone, i);
        if (mu_control_now(control) < member->gone_ns + TIME_FOR_LAST_WORDS)
            review_by(control, mu_control_now(control) + ASK_EVERY);
        if (mu_control_now(control) < last_words_end(control, calls, member))
            continue;
        found.count++;
        if (!found.first || member->gone.farewell.collectives < found.first->farewell.collectives)
            found.first = &member->gone;
    }
    return found;
}

/* -1 if it needs none of them. */
static int find_needed(const mu_control *control, const mu_calls *calls, const mu_call *call,
                       leavers left) {
    mu_kind kind = call->signature.kind;
    if (mu_kind_is_transfer(kind) && call->peer == MUSTER_ANY_RANK)
        return left.count == control->size - 1 ? left.first->rank : -1;
    if (mu_kind_is_transfer(kind)) {
        const mu_gone_member *peer = mu_map_find(&control->members.gone, call->peer);
        bool is_over = peer && mu_control_now(control) >= last_words_end(control, calls, peer);
        return is_over && !call->checked ? call->peer : -1;
    }
    if (is_collective(call) && !call->checked)
        return call->sequence > left.first->farewell.collectives ? left.first->rank : -1;
    if (kind == MU_OPEN && !calls->set_up)
        return left.first->rank;
    if (mu_kind_grows(kind) && control->change.state == MU_CHANGE_AWAITING_JOINERS)
        return is_long_gone(control, 0) ? 0 : -1;
    if (kind == MU_OPEN || kind == MU_SUBGROUP || kind == MU_SPLIT || mu_kind_grows(kind))
        return mu_mailbox_awaited(control, is_long_gone);
    return -1;
}

static bool needs_a_leaver(mu_control *control, const mu_calls *calls, mu_verdict *verdict) {
    leavers left = find_leavers(control, calls);
    mu_pending next;
    for (void *cursor = NULL; left.first && calls->next(calls->self, &cursor, &next);) {
        int needed = find_needed(control, calls, &next.call, left);
        if (needed < 0)
            continue;
        *verdict = (mu_verdict){.status = MUSTER_ERR_PEER_LOST};
        mu_text text = MU_TEXT(verdict->text);
        mu_text_add_rank(&text, control, needed);
        mu_text_add(&text, mu_members_standing(control, needed) == MU_CLOSED
                               ? " closed the group"
                               : " died, or closed the group,");
        mu_text_add(&text, " while rank %d needed it for ",
                    mu_members_job_rank(control, control->rank));
        mu_text_add_members_call(&text, control, &next.call);
        return true;
    }
    return false;
}

/* ---- Choosing what to ask about ---- */

static void keep_earlier(mu_case *kept, mu_concern concern, const mu_pending *op, int64_t posted_ns,
                         int64_t opens_ns, int64_t due_ns) {
    if (kept->concern == MU_NO_CONCERN || due_ns < kept->due_ns)
        *kept = (mu_case){concern, op->record, op->call, posted_ns, opens_ns, due_ns};
}

static mu_case choose_case(const mu_control *control, const mu_calls *calls) {
    const mu_watchdog *watchdog = &control->watchdog;
    mu_case late = {.concern = MU_NO_CONCERN};
    mu_case slow = {.concern = MU_NO_CONCERN};
    mu_pending op;
    if (watchdog->reported.concern != MU_NO_CONCERN)
        return watchdog->reported;
    for (void *cursor = NULL; calls->next(calls->self, &cursor, &op);) {
        if (op.timeout_ns == MU_NEVER && calls->timeout_ns != MU_NEVER)
            continue; /* the program expects it to take long, so it gets no warning either */
        int64_t posted = posted_at(control, &op);
        int64_t deadline = posted + op.timeout_ns;
        int64_t slow_ns = posted + MU_MIN(op.timeout_ns / 4, SLOW_AT_THE_LATEST);
        if (!control->met && !calls->peers && op.timeout_ns >= calls->timeout_ns)
            deadline += TIME_TO_LIST_MISSING;
        keep_earlier(&late, MU_LATE, &op, posted,
                     deadline - MU_MIN(op.timeout_ns / 4, LONGEST_LEAD), deadline);
        if (op.record > watchdog->warned_record)
            keep_earlier(&slow, MU_SLOW, &op, posted, slow_ns, slow_ns);
    }
    bool warns = slow.concern != MU_NO_CONCERN && mu_control_now(control) < late.opens_ns &&
                 slow.due_ns < late.opens_ns;
    return warns ? slow : late;
}

static int64_t turn_to_ask(const mu_control *control, const mu_case *next) {
    if (control->size <= SMALL_GROUP)
        return next->opens_ns;
    int64_t turn = next->opens_ns + TIME_TO_ANSWER / control->size * control->rank;
    int64_t quiet = control->inquiry.others_asked_ns + TIME_TO_ANSWER;
    return MU_MIN(MU_MAX(turn, quiet), next->due_ns + TIME_TO_ANSWER);
}

/* ---- Concluding ---- */

static void add_cause(mu_text *text, const mu_control *control, const mu_calls *calls,
                      const mu_case *open) {
    if (control->met)
        mu_diagnose_wait(text, control, &open->call, control->watchdog.opened_ns);
    else if (calls->peers)
        mu_text_add(text, "the other ranks are PyTorch's, and cannot be asked why; %s",
                    calls->peers == MU_LAZY_TORCH_PEERS
                        ? "they must make the same calls, and pass no device_id"
                        : "they must make the same calls, and pass a device_id");
    else
        mu_text_add(text, "the group is still forming, and not all of its ranks have come");
}

static void write_warning(mu_text text, const mu_control *control, const mu_calls *calls,
                          const mu_case *open) {
    mu_text_add_members_call(&text, control, &open->call);
    mu_text_add(&text, " on group %s has waited ", calls->label);
    mu_text_add_duration(&text, mu_control_now(control) - open->posted_ns);
    mu_text_add(&text, " on rank %d: ", mu_members_job_rank(control, control->rank));
    add_cause(&text, control, calls, open);
}

static void write_verdict(mu_verdict *verdict, const mu_control *control, const mu_calls *calls,
                          const mu_case *open) {
    const mu_call *call = &open->call;
    *verdict = (mu_verdict){.status = MUSTER_ERR_MISMATCH};
    mu_text subject = MU_TEXT(verdict->subject);
    mu_text text = MU_TEXT(verdict->text);
    if (is_collective(call))
        mu_text_add_members_call(&subject, control, call);
    if (is_collective(call) &&
        mu_diagnose_mismatch(&text, control, call->sequence, control->watchdog.opened_ns))
        return;
    if (open->concern == MU_DIFFERENT) {
        mu_text_add(&text, "rank %d and a rank that no longer answers made different calls",
                    mu_members_job_rank(control, control->rank));
        return;
    }
    verdict->status = MUSTER_ERR_TIMEOUT;
    mu_text_add(&text, "timed out after ");
    mu_text_add_duration(&text, open->due_ns - open->posted_ns);
    if (!is_collective(call)) {
        mu_text_add(&text, " in rank %d's ", mu_members_job_rank(control, control->rank));
        mu_text_add_members_call(&text, control, call);
    }
    mu_text_add(&text, ": ");
    add_cause(&text, control, calls, open);
}

void mu_watchdog_note_answer(mu_control *control, int64_t previous_ns) {
    mu_watchdog *watchdog = &control->watchdog;
    if (previous_ns < watchdog->opened_ns)
        watchdog->slowest_answer_ns = mu_control_now(control) - watchdog->opened_ns;
}

static int64_t time_to_conclude(const mu_control *control, const mu_case *open) {
    int64_t opened = control->watchdog.opened_ns;
    if (open->concern == MU_DIFFERENT &&
        mu_diagnose_has_all_signatures(control, open->call.sequence, opened))
        return opened;
    if (!control->met || mu_inquiry_all_answered(control, opened))
        return open->due_ns;
    int64_t most = MU_MIN(TIME_TO_ANSWER + control->size * TIME_PER_RANK, control->liveness_ns);
    int64_t wait = MU_MIN(TIMES_THE_SLOWEST * control->watchdog.slowest_answer_ns, most);
    return MU_MAX(open->due_ns, opened + MU_MAX(TIME_TO_ANSWER, wait));
}

/* Returns whether it is time to conclude. */
static bool pursue(mu_control *control, const mu_calls *calls, const mu_case *open) {
    mu_watchdog *watchdog = &control->watchdog;
    const mu_inquiry *inquiry = &control->inquiry;
    int64_t now = mu_control_now(control);
    bool is_new = watchdog->concern != open->concern || watchdog->record != open->record;
    if (is_new && now < turn_to_ask(control, open)) {
        review_by(control, turn_to_ask(control, open));
        return false;
    }
    if (is_new) {
        watchdog->concern = open->concern;
        watchdog->record = open->record;
        watchdog->opened_ns = now;
        watchdog->slowest_answer_ns = 0;
    }
    /* While answers still come in, asking again would only slow them down. */
    if (is_new || now >= MU_MAX(inquiry->asked_ns, inquiry->answered_ns) + ASK_EVERY) {
        mu_inquiry_ask(control, is_collective(&open->call) ? open->call.sequence : 0);
        mu_inquiry_answer(control, calls);
    }
    int64_t due = time_to_conclude(control, open);
    if (now < due)
        review_by(control,
                  MU_MIN(due, MU_MAX(inquiry->asked_ns, inquiry->answered_ns) + ASK_EVERY));
    return now >= due;
}

mu_finding mu_watchdog_review(mu_control *control, const mu_calls *calls, mu_verdict *verdict) {
    mu_watchdog *watchdog = &control->watchdog;
    watchdog->review_ns = MU_NEVER;
    mu_inquiry_answer(control, calls);
    if (control->failed)
        return MU_FOUND_NOTHING;
    if (needs_a_leaver(control, calls, verdict))
        return MU_FOUND_FAILURE;
    mu_case open = choose_case(control, calls);
    if (open.concern == MU_NO_CONCERN || !pursue(control, calls, &open))
        return MU_FOUND_NOTHING;
    if (open.concern != MU_SLOW) {
        write_verdict(verdict, control, calls, &open);
        return MU_FOUND_FAILURE;
    }
    write_warning(MU_TEXT(verdict->text), control, calls, &open);
    watchdog->warned_record = calls->last_record; /* it stands for all that is queued behind */
    watchdog->concern = MU_NO_CONCERN;
    review_by(control, mu_control_now(control));
    return MU_FOUND_SLOW;
}

int64_t mu_watchdog_step(mu_control *control) {
    if (mu_control_now(control) >= control->watchdog.review_ns) {
        control->watchdog.review_ns = MU_NEVER;
        control->news |= MU_NEWS_REVIEW_DUE;
    }
    return control->watchdog.review_ns;
}
