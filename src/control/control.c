#include "control/control.h"

#include "base/hash.h"

void mu_control_init(mu_control *control) {
    control->links.map = MU_MAP_OF(mu_link);
    control->members.gone = MU_MAP_OF(mu_gone_member);
    control->members.successor = (control->rank + 1) % control->size;
    control->liveness.suspects = MU_MAP_OF(mu_suspect);
    control->inquiry.askers = MU_MAP_OF(mu_asker);
    control->stragglers.tally = MU_EMPTY_TALLY;
    mu_mailbox_init(&control->mailbox);
    mu_shrink_init(&control->shrink);
    mu_change_init(&control->change);
    mu_list_append(&control->node->groups, &control->in_node);
}

void mu_control_attach(mu_control *control) {
    control->attached = true;
    mu_node_attach(control->node, control->peers[control->rank].endpoint, control);
}

int mu_control_neighbours(const mu_control *control, int *ranks) {
    int count = 0;
    for (int64_t distance = 1; distance < control->size; distance *= 2)
        ranks[count++] = (int)((control->rank + distance) % control->size);
    return count;
}

void mu_control_learn_peer(mu_control *control, int rank, const mu_peer_info *info) {
    mu_peer_info *kept = &control->peers[rank];
    if (kept->pid != 0)
        return;
    *kept = *info;
    kept->host[sizeof kept->host - 1] = '\0';
}

void mu_control_meet(mu_control *control) {
    int ranks[MU_MOST_NEIGHBOURS];
    int count = mu_control_neighbours(control, ranks);
    control->met = true;
    for (int i = 0; i < count; i++)
        mu_links_open(control, ranks[i]);
}

uint64_t mu_child_endpoint(uint64_t parent_endpoint, mu_child_kind kind, uint64_t number) {
    return mu_hash_word(mu_hash_word(mu_hash_word(0, parent_endpoint), kind), number);
}

static void announce_verdict(mu_control *control, mu_note_type type, const mu_verdict *verdict) {
    size_t used = offsetof(mu_verdict, text) + strlen(verdict->text);
    control->news |= MU_NEWS_FOR_CALLERS | MU_NEWS_FOR_BACKENDS;
    control->node->stirred = true;
    mu_links_announce(control, &(mu_note){type, verdict, used, NULL, 0});
}

void mu_control_fail(mu_control *control, const mu_verdict *verdict) {
    if (control->failed)
        return;
    control->failed = true;
    control->verdict = *verdict;
    announce_verdict(control, MU_NOTE_VERDICT, verdict);
}

void mu_control_abort_tree(mu_control *control, const mu_verdict *cause) {
    mu_control_fail(control, cause);
    if (control->tree_cause.status)
        return;
    control->tree_cause = *cause;
    announce_verdict(control, MU_NOTE_TREE_ABORT, cause);
}

void mu_control_fail_for_shortage(mu_control *control, const char *cause) {
    mu_verdict verdict = {.status = MUSTER_ERR_SYSTEM};
    mu_text text = MU_TEXT(verdict.text);
    mu_text_add(&text, "rank %d: cannot keep up a control link: %s",
                mu_members_job_rank(control, control->rank), cause);
    mu_control_fail(control, &verdict);
}

void *mu_control_need(mu_control *control, void *allocation) {
    if (!allocation && !control->out_of_memory)
        control->out_of_memory = control->node->stirred = true;
    return allocation;
}

static bool receive_verdict(mu_control *control, mu_note *note) {
    mu_verdict verdict = {0};
    if (!mu_note_take(note, &verdict, offsetof(mu_verdict, text)) ||
        verdict.status < MUSTER_ERR_MISMATCH || verdict.status > MUSTER_ERR_SYSTEM)
        return false;
    verdict.subject[sizeof verdict.subject - 1] = '\0';
    memcpy(verdict.text, note->rest, MU_MIN(note->rest_length, sizeof verdict.text - 1));
    (note->type == MU_NOTE_VERDICT ? mu_control_fail : mu_control_abort_tree)(control, &verdict);
    return true;
}

bool mu_control_receive(mu_control *control, int sender, mu_note *note) {
    switch (note->type) {
    case MU_NOTE_GONE:
        return mu_members_receive(control, note);
    case MU_NOTE_VERDICT:
        return control->failed || receive_verdict(control, note);
    case MU_NOTE_TREE_ABORT:
        return control->tree_cause.status || receive_verdict(control, note);
    case MU_NOTE_SUSPECT:
    case MU_NOTE_ALIVE:
        return mu_liveness_receive(control, note);
    case MU_NOTE_MAIL:
    case MU_NOTE_TOPIC:
        return mu_mailbox_receive(control, sender, note);
    case MU_NOTE_QUESTION:
        return mu_inquiry_receive_question(control, sender, note);
    case MU_NOTE_ANSWER:
        return mu_inquiry_receive_answer(control, note);
    case MU_NOTE_JOIN:
    case MU_NOTE_PROPOSE:
    case MU_NOTE_ACCEPT:
    case MU_NOTE_COMMIT:
        return mu_agreement_receive(control, sender, note);
    case MU_NOTE_JOINERS:
    case MU_NOTE_UNDECIDED:
    case MU_NOTE_COMPLETED:
        return mu_change_receive(control, note);
    case MU_NOTE_INFORMED:
        return mu_informed_receive(control, note);
    case MU_NOTE_WAITING:
        return mu_change_receive_waiting(control, note);
    case MU_NOTE_SURVEY:
    case MU_NOTE_SURVEY_ANSWER:
    case MU_NOTE_SURVEY_RESULT:
        return mu_stragglers_receive(control, sender, note);
    default:
        return false;
    }
}

int64_t mu_control_step(mu_control *control) {
    static int64_t (*const steps[])(mu_control *) = {
        mu_links_step,  mu_liveness_step, mu_members_step,  mu_mailbox_step, mu_change_step,
        mu_shrink_step, mu_inquiry_step,  mu_informed_step, mu_watchdog_step};
    int64_t next = MU_NEVER;
    if (control->out_of_memory && !mu_members_is_gone(control, control->rank)) {
        mu_control_fail_for_shortage(control, "out of memory");
        mu_members_leave(control, 0);
    }
    for (size_t i = 0; i < MU_LENGTH(steps); i++) {
        int64_t due = steps[i](control);
        next = MU_MIN(next, due);
    }
    return next;
}

void mu_control_close(mu_control *control, uint64_t collectives) {
    control->closed = true;
    mu_members_leave(control, collectives);
    mu_links_review_held(control);
    mu_links_flood(control, &(mu_note){.type = MU_NOTE_PING});
    control->links.farewell_serial = control->node->serial;
}

void mu_control_free(mu_control *control) {
    mu_farewell farewell = mu_members_farewell(control);
    mu_list_remove(&control->in_node);
    if (control->attached)
        mu_node_close_endpoint(control->node, control->peers[control->rank].endpoint, &farewell);
    mu_links_free(control);
    mu_map_free(&control->members.gone);
    mu_liveness_free(control);
    mu_mailbox_free(&control->mailbox);
    mu_inquiry_free(&control->inquiry);
    mu_shrink_free(&control->shrink);
    mu_change_free(&control->change);
    mu_stragglers_free(&control->stragglers);
    mu_informed_free(&control->informed);
}
