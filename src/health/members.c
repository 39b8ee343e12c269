#include "base/clock.h"
#include "health/state.h"
#include "store/launcher_report.h"

/* For a lost rank the sentence follows, since not all who hear of it may have its card. */
typedef struct gone_note {
    int32_t rank;
    int32_t standing;
    uint64_t collectives;
} gone_note;

mu_standing mu_members_standing(const mu_health *health, int rank) {
    return health->members.ranks[rank].standing;
}

bool mu_health_is_gone(const mu_health *health, int rank) {
    return mu_members_standing(health, rank) != MU_PRESENT;
}

void mu_text_add_rank(mu_text *text, mu_health *health, int rank) {
    mu_card card = mu_links_card(&health->links, rank);
    mu_text_add(text, "rank %d", rank);
    if (card.pid != 0)
        mu_text_add(text, " (host %s, pid %d)", card.host, card.pid);
}

void mu_members_conclude(mu_health *health, const mu_verdict *verdict) {
    mu_ledger_lock(health->ledger);
    mu_ledger_drain(health->ledger);
    mu_ledger_fail_locked(health->ledger, verdict);
    mu_ledger_unlock(health->ledger);
}

static void copy_sentence(char *to, size_t capacity, const void *from, size_t length) {
    length = MU_MIN(length, capacity - 1);
    memcpy(to, from, length);
    to[length] = '\0';
}

/* The others go on without this rank, so it must not mistake their leaving for their deaths. */
static void withdraw(mu_health *health) {
    for (int rank = 0; rank < health->ledger->size; rank++)
        mu_links_shun(&health->links, rank);
}

static void learn_gone(mu_health *health, const gone_note *gone, const char *why, size_t length) {
    mu_member *member = &health->members.ranks[gone->rank];
    bool is_self = gone->rank == health->ledger->rank;
    /* One who has closed is no loss, whoever then sees its process end. */
    if (member->standing >= MU_MIN((mu_standing)gone->standing, MU_CLOSED))
        return;
    health->members.gone += member->standing == MU_PRESENT;
    member->collectives = gone->collectives;
    member->gone_ns = mu_now();
    member->standing = gone->standing;
    mu_links_announce(&health->links, MU_NOTE_WITH(MU_NOTE_GONE, gone, why, length));
    if (gone->standing == MU_LOST || (is_self && gone->standing == MU_UNREACHABLE)) {
        mu_verdict verdict = {.status = MUSTER_ERR_PEER_LOST};
        copy_sentence(verdict.text, sizeof verdict.text, why, length);
        mu_members_conclude(health, &verdict);
        if (is_self)
            withdraw(health);
        else
            mu_links_shun(&health->links, gone->rank);
    }
}

bool mu_members_receive_gone(mu_health *health, mu_note *note) {
    gone_note gone;
    if (!mu_note_take(note, &gone, sizeof gone) || gone.rank < 0 ||
        gone.rank >= health->ledger->size || gone.standing <= MU_PRESENT || gone.standing > MU_LOST)
        return false;
    learn_gone(health, &gone, note->rest, note->rest_length);
    return true;
}

void mu_members_declare_lost(mu_health *health, int rank, mu_loss loss) {
    char why[256];
    mu_text text = MU_TEXT(why);
    mu_card card = mu_links_card(&health->links, rank);
    if (loss != MU_DIED)
        mu_launcher_report_lost(card.host, card.pid);
    mu_text_add_rank(&text, health, rank);
    if (loss == MU_DIED) {
        mu_text_add(&text, " died");
    } else if (loss == MU_ABSENT_FROM_SHRINK) {
        mu_text_add(&text, " was left out, as it did not call shrink in time");
    } else {
        mu_text_add(&text, " is frozen or cut off: it was silent for ");
        mu_text_add_duration(&text, health->links.liveness_ns);
    }
    learn_gone(health, &(gone_note){.rank = rank, .standing = MU_LOST}, why, text.length);
}

void mu_members_link_ended(mu_health *health, int peer, mu_link_end end) {
    char why[256];
    mu_text text = MU_TEXT(why);
    if (end != MU_LINK_REFUSED) {
        mu_members_declare_lost(health, peer, end == MU_LINK_SILENT ? MU_FELL_SILENT : MU_DIED);
        return;
    }
    mu_text_add_rank(&text, health, peer);
    mu_text_add(&text, " could not be reached");
    learn_gone(health, &(gone_note){.rank = peer, .standing = MU_UNREACHABLE}, why, text.length);
}

void mu_health_report_death(mu_health *health, int rank) {
    health->members.ranks[rank].seen_dead = true;
    health->members.has_unread_deaths = true;
    mu_links_wake(&health->links);
}

void mu_members_read_deaths(mu_health *health) {
    for (int rank = 0; rank < health->ledger->size; rank++) {
        if (health->members.ranks[rank].seen_dead && mu_members_standing(health, rank) < MU_CLOSED)
            mu_members_declare_lost(health, rank, MU_DIED);
    }
}

void mu_members_mend_ring(mu_health *health) {
    const mu_ledger *ledger = health->ledger;
    mu_members *members = &health->members;
    if (!health->met || members->gone == 0)
        return;
    while (members->successor != ledger->rank && mu_health_is_gone(health, members->successor))
        members->successor = (members->successor + 1) % ledger->size;
    if (members->successor != ledger->rank)
        mu_links_open(&health->links, members->successor, -1);
}

void mu_members_say_goodbye(mu_health *health) {
    mu_ledger *ledger = health->ledger;
    mu_ledger_lock(ledger);
    gone_note gone = {ledger->rank, MU_CLOSED, ledger->collectives_posted};
    mu_ledger_unlock(ledger);
    learn_gone(health, &gone, "", 0);
}

void mu_members_announce_verdict(mu_health *health) {
    const mu_verdict *verdict = &health->ledger->failure.verdict;
    size_t used = offsetof(mu_verdict, text) + strlen(verdict->text);
    mu_links_announce(&health->links, &(mu_note){MU_NOTE_VERDICT, verdict, used, NULL, 0});
    /* Now, for the program may exit the moment it sees the error. */
    mu_links_flush(&health->links);
}

bool mu_members_receive_verdict(mu_health *health, mu_note *note) {
    mu_verdict verdict = {0};
    if (!mu_note_take(note, &verdict, offsetof(mu_verdict, text)) ||
        verdict.status < MUSTER_ERR_MISMATCH || verdict.status > MUSTER_ERR_SYSTEM)
        return false;
    verdict.subject[sizeof verdict.subject - 1] = '\0';
    copy_sentence(verdict.text, sizeof verdict.text, note->rest, note->rest_length);
    if (!mu_ledger_failure(health->ledger))
        mu_members_conclude(health, &verdict);
    return true;
}
