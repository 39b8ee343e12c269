#include "base/clock.h"
#include "base/log.h"
#include "health/diagnosis.h"
#include "health/state.h"

/* Asking starts this long before a deadline, so that the error need not come after it. */
#define LONGEST_LEAD MU_SECOND
/* A rank counts as silent only after this long. */
#define TIME_TO_ANSWER (500 * MU_MS)
#define ASK_EVERY (100 * MU_MS)
/* To tell the minority, ranks that have not made the call yet get this long. */
#define TIME_FOR_STRAGGLERS (2 * MU_SECOND)
#define SLOW_AT_THE_LATEST (30 * MU_SECOND)
/* The cause behind a symptom gets this long to surface. */
#define TIME_FOR_CAUSE (200 * MU_MS)
/* What a rank sent before it left may trail the news by this much, except in shared memory. */
#define TIME_FOR_LAST_WORDS (500 * MU_MS)
/* In the store, the forming thread keeps the deadline itself, as it can list who is missing. */
#define TIME_TO_LIST_MISSING (3 * MU_SECOND)
/* In a larger group, ranks take turns to ask and hold back while another does. */
enum { SMALL_GROUP = 16 };

static mu_case case_of(mu_concern concern, const mu_op *op, int64_t opens_ns, int64_t due_ns) {
    return (mu_case){concern,       op->record, mu_call_of(op, op->posted_ns),
                     op->posted_ns, opens_ns,   due_ns};
}

void mu_health_report_mismatch(mu_health *health, const mu_op *op) {
    int64_t now = mu_now();
    if (health->watchdog.reported.concern == MU_NO_CONCERN)
        health->watchdog.reported =
            case_of(MU_DIFFERENT, op, now, now + MU_MIN(op->timeout_ns, TIME_FOR_STRAGGLERS));
    mu_links_wake(&health->links);
}

static void set_subject(mu_verdict *verdict, const mu_call *call) {
    mu_text subject = MU_TEXT(verdict->subject);
    mu_text_add_call(&subject, &call->signature, call->sequence, call->peer);
}

/* ---- Operations that need a rank that has left ---- */

static bool is_gone_for(const mu_health *health, int rank, int64_t span) {
    return mu_health_is_gone(health, rank) && mu_now() - health->members.ranks[rank].gone_ns > span;
}

static bool is_long_gone(int rank, const void *health) {
    return is_gone_for(health, rank, TIME_FOR_LAST_WORDS);
}

/* A rank often closes because of a death that it saw in another group, so even one whose last words
 * are all here is not blamed at once. */
static bool has_nothing_more_to_say(mu_health *health, int rank) {
    const mu_card *cards = health->links.cards;
    bool said_it_here = mu_members_standing(health, rank) == MU_CLOSED && health->ledger->formed &&
                        cards[rank].machine == cards[health->ledger->rank].machine;
    return is_gone_for(health, rank, said_it_here ? TIME_FOR_CAUSE : TIME_FOR_LAST_WORDS);
}

/* Of the ranks that have left for good: the one that finished the fewest collectives, or -1. */
static int find_first_leaver(mu_health *health, int *leavers) {
    const mu_member *ranks = health->members.ranks;
    int first = -1;
    for (int rank = 0; rank < health->ledger->size && health->members.gone > 0; rank++) {
        if (!has_nothing_more_to_say(health, rank))
            continue;
        ++*leavers;
        if (first < 0 || ranks[rank].collectives < ranks[first].collectives)
            first = rank;
    }
    return first;
}

static int find_needed_leaver(mu_health *health, const mu_op *op, int first_leaver, int leavers) {
    mu_kind kind = op->signature.kind;
    if (mu_kind_is_transfer(kind) && op->peer == MUSTER_ANY_RANK)
        return leavers == health->ledger->size - 1 ? first_leaver : -1;
    if (mu_kind_is_transfer(kind))
        return !op->host.finished && has_nothing_more_to_say(health, op->peer) ? op->peer : -1;
    if (mu_kinds[kind].collective && !op->host.finished)
        return op->sequence > health->members.ranks[first_leaver].collectives ? first_leaver : -1;
    if (kind == MU_OPEN && !health->ledger->set_up)
        return first_leaver;
    if (kind == MU_OPEN || kind == MU_SUBGROUP || kind == MU_SPLIT || kind == MU_GROW)
        return mu_mailbox_awaited(&health->mailbox, is_long_gone, health);
    return -1;
}

static void fail_for_leaver(mu_health *health, const mu_op *op, int leaver) {
    mu_verdict verdict = {.status = MUSTER_ERR_PEER_LOST};
    mu_text text = MU_TEXT(verdict.text);
    mu_text_add_rank(&text, health, leaver);
    mu_text_add(&text, mu_members_standing(health, leaver) == MU_CLOSED
                           ? " closed the group"
                           : " died, or closed the group,");
    mu_text_add(&text, " while rank %d needed it for ", health->ledger->rank);
    mu_text_add_call(&text, &op->signature, op->sequence, op->peer);
    mu_ledger_fail_locked(health->ledger, &verdict);
}

static void check_leavers(mu_health *health) {
    int leavers = 0;
    int first_leaver = find_first_leaver(health, &leavers);
    if (first_leaver < 0)
        return;
    mu_ledger_drain(health->ledger);
    MU_LIST_EACH(node, &health->ledger->pending) {
        const mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        int leaver = find_needed_leaver(health, op, first_leaver, leavers);
        if (leaver >= 0) {
            fail_for_leaver(health, op, leaver);
            return;
        }
    }
}

/* ---- Choosing what to ask about ---- */

static void keep_earlier(mu_case *kept, mu_concern concern, const mu_op *op, int64_t opens_ns,
                         int64_t due_ns) {
    if (kept->concern == MU_NO_CONCERN || due_ns < kept->due_ns)
        *kept = case_of(concern, op, opens_ns, due_ns);
}

static mu_case choose_case(mu_health *health, int64_t now) {
    const mu_watchdog *watchdog = &health->watchdog;
    mu_case late = {.concern = MU_NO_CONCERN};
    mu_case slow = {.concern = MU_NO_CONCERN};
    if (watchdog->reported.concern != MU_NO_CONCERN)
        return watchdog->reported;
    MU_LIST_EACH(node, &health->ledger->pending) {
        mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        mu_ledger_stamp(op);
        int64_t deadline = op->posted_ns + op->timeout_ns;
        int64_t slow_ns = op->posted_ns + MU_MIN(op->timeout_ns / 4, SLOW_AT_THE_LATEST);
        if (!health->met && !health->ledger->peers && op->timeout_ns >= health->ledger->timeout_ns)
            deadline += TIME_TO_LIST_MISSING;
        keep_earlier(&late, MU_LATE, op, deadline - MU_MIN(op->timeout_ns / 4, LONGEST_LEAD),
                     deadline);
        if (op->record > watchdog->warned_record)
            keep_earlier(&slow, MU_SLOW, op, slow_ns, slow_ns);
    }
    bool warns =
        slow.concern != MU_NO_CONCERN && now < late.opens_ns && slow.due_ns < late.opens_ns;
    return warns ? slow : late;
}

static int64_t turn_to_ask(const mu_health *health, const mu_case *next) {
    const mu_ledger *ledger = health->ledger;
    if (ledger->size <= SMALL_GROUP)
        return next->opens_ns;
    int64_t turn = next->opens_ns + TIME_TO_ANSWER / ledger->size * ledger->rank;
    int64_t quiet = health->inquiry.others_asked_ns + TIME_TO_ANSWER;
    return MU_MIN(MU_MAX(turn, quiet), next->due_ns + TIME_TO_ANSWER);
}

/* ---- Concluding ---- */

static void add_cause(mu_text *text, mu_health *health, const mu_case *open) {
    if (health->met)
        mu_diagnose_wait(text, health, &open->call, health->watchdog.opened_ns);
    else if (health->ledger->peers)
        mu_text_add(text, "the other ranks are PyTorch's, and cannot be asked why; %s",
                    health->ledger->peers == MU_LAZY_TORCH_PEERS
                        ? "they must make the same calls, and pass no device_id"
                        : "they must make the same calls, and pass a device_id");
    else
        mu_text_add(text, "the group is still forming, and not all of its ranks have come");
}

static void warn(mu_health *health, const mu_case *open, int64_t now) {
    char line[MU_VERDICT_CAPACITY];
    mu_text text = MU_TEXT(line);
    mu_text_add_call(&text, &open->call.signature, open->call.sequence, open->call.peer);
    mu_text_add(&text, " on group %s has waited ", health->ledger->label);
    mu_text_add_duration(&text, now - open->posted_ns);
    mu_text_add(&text, " on rank %d: ", health->ledger->rank);
    add_cause(&text, health, open);
    mu_log(MUSTER_LOG_WARN, "%s", line);
}

static void write_verdict(mu_verdict *verdict, mu_health *health, const mu_case *open) {
    const mu_call *call = &open->call;
    mu_text text = MU_TEXT(verdict->text);
    bool collective = mu_kinds[call->signature.kind].collective;
    verdict->status = MUSTER_ERR_MISMATCH;
    if (collective)
        set_subject(verdict, call);
    if (collective &&
        mu_diagnose_mismatch(&text, health, call->sequence, health->watchdog.opened_ns))
        return;
    if (open->concern == MU_DIFFERENT) {
        mu_text_add(&text, "rank %d and a rank that no longer answers made different calls",
                    health->ledger->rank);
        return;
    }
    verdict->status = MUSTER_ERR_TIMEOUT;
    mu_text_add(&text, "timed out after ");
    mu_text_add_duration(&text, open->due_ns - open->posted_ns);
    if (!collective) {
        mu_text_add(&text, " in rank %d's ", health->ledger->rank);
        mu_text_add_call(&text, &call->signature, call->sequence, call->peer);
    }
    mu_text_add(&text, ": ");
    add_cause(&text, health, open);
}

static bool is_pending(mu_ledger *ledger, uint64_t record) {
    MU_LIST_EACH(node, &ledger->pending) {
        if (MU_CONTAINER(node, mu_op, in_ledger)->record == record)
            return true;
    }
    return false;
}

static void conclude(mu_health *health, const mu_case *open, int64_t now) {
    mu_ledger *ledger = health->ledger;
    mu_verdict verdict = {0};
    if (open->concern == MU_SLOW)
        warn(health, open, now);
    else
        write_verdict(&verdict, health, open);
    mu_ledger_lock(ledger);
    /* One warning stands for all that is queued behind the operation. */
    health->watchdog.warned_record = ledger->recorder.written;
    mu_ledger_drain(ledger);
    if (open->concern != MU_SLOW && is_pending(ledger, open->record))
        mu_ledger_fail_locked(ledger, &verdict);
    mu_ledger_unlock(ledger);
    health->watchdog.concern = MU_NO_CONCERN;
}

static int64_t time_to_conclude(mu_health *health, const mu_case *open) {
    int64_t opened = health->watchdog.opened_ns;
    if (open->concern == MU_DIFFERENT &&
        mu_diagnose_has_all_signatures(health, open->call.sequence, opened))
        return opened;
    if (!health->met || mu_inquiry_all_answered(health, opened))
        return open->due_ns;
    return MU_MAX(open->due_ns, opened + TIME_TO_ANSWER);
}

static int64_t pursue(mu_health *health, const mu_case *open, int64_t now) {
    mu_watchdog *watchdog = &health->watchdog;
    if (watchdog->concern != open->concern || watchdog->record != open->record) {
        int64_t turn = turn_to_ask(health, open);
        if (now < turn)
            return turn;
        watchdog->concern = open->concern;
        watchdog->record = open->record;
        watchdog->opened_ns = now;
        watchdog->asked_ns = 0;
    }
    if (now - watchdog->asked_ns >= ASK_EVERY) {
        watchdog->asked_ns = now;
        mu_inquiry_ask(health,
                       mu_kinds[open->call.signature.kind].collective ? open->call.sequence : 0);
    }
    int64_t due = time_to_conclude(health, open);
    if (now < due)
        return due;
    conclude(health, open, now);
    return now;
}

int64_t mu_watchdog_look(mu_health *health) {
    mu_ledger *ledger = health->ledger;
    if (mu_ledger_failure(ledger))
        return MU_NEVER;
    mu_ledger_lock(ledger);
    int64_t now = mu_now();
    if (ledger->failure.suspected_ns && now - ledger->failure.suspected_ns > TIME_FOR_CAUSE)
        mu_ledger_fail_locked(ledger, &ledger->failure.suspicion);
    if (!mu_list_empty(&ledger->pending))
        check_leavers(health);
    mu_case open = choose_case(health, now);
    mu_ledger_unlock(ledger);
    return open.concern == MU_NO_CONCERN ? MU_NEVER : pursue(health, &open, now);
}
