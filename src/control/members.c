#include "control/control.h"

mu_standing mu_members_standing(const mu_control *control, int rank) {
    if (rank == control->rank)
        return control->members.own;
    const mu_gone_member *member = mu_map_find(&control->members.gone, rank);
    return member ? member->gone.standing : MU_PRESENT;
}

bool mu_members_is_gone(const mu_control *control, int rank) {
    return mu_members_standing(control, rank) != MU_PRESENT;
}

int mu_members_present(const mu_control *control) {
    return control->size - (int)control->members.gone.count;
}

int mu_members_lowest(mu_control *control) {
    mu_membership *members = &control->members;
    while (members->lowest < control->rank && mu_members_is_gone(control, members->lowest))
        members->lowest++;
    return members->lowest;
}

int mu_members_job_rank(const mu_control *control, int rank) {
    return mu_job_rank(control->job_ranks, rank);
}

int mu_text_add_members(mu_text *text, const mu_control *control,
                        bool (*chosen)(int rank, const void *arg), const void *arg) {
    return mu_text_add_job_ranks(text, control->job_ranks, control->size, chosen, arg);
}

void mu_text_add_members_call(mu_text *text, const mu_control *control, const mu_call *call) {
    int peer = mu_control_has_rank(control, call->peer) ? call->peer : MUSTER_ANY_RANK;
    mu_text_add_call(text, &call->signature, call->sequence, mu_members_job_rank(control, peer));
}

void mu_text_add_rank(mu_text *text, const mu_control *control, int rank) {
    const mu_peer_info *info = &control->peers[rank];
    bool numbers_differ = mu_members_job_rank(control, rank) != rank;
    mu_text_add(text, "rank %d", mu_members_job_rank(control, rank));
    if (numbers_differ)
        mu_text_add(text, " (group rank %d%s", rank, info->pid ? ", " : ")");
    if (info->pid != 0)
        mu_text_add(text, "%shost %s, pid %d)", numbers_differ ? "" : " (", info->host, info->pid);
}

static void add_loss(mu_text *text, const mu_control *control, int rank, mu_loss loss) {
    static const char *const sequels[MU_LOSS_COUNT] = {
        [MU_DIED] = "died",
        [MU_FELL_SILENT] = "is frozen or cut off: it was silent for ",
        [MU_ACCUSED_FALSELY] = "was cut off for so long that it took healthy ranks for lost",
        [MU_PARTLY_CUT_OFF] = "is cut off from some of the other ranks",
        [MU_ABSENT_FROM_SHRINK] = "was left out, as it did not call shrink in time",
        [MU_LEFT_BEHIND] = "was taken for lost, and the others went on without it",
        [MU_GARBLED] = "sent a message that makes no sense; does it run another version?"};
    mu_text_add_rank(text, control, rank);
    mu_text_add(text, " %s", sequels[loss]);
    if (loss == MU_FELL_SILENT)
        mu_text_add_duration(text, control->liveness_ns);
}

static bool record(mu_control *control, const mu_gone *gone) {
    control->members.any_gone = true;
    if (gone->rank == control->rank) {
        control->members.own = gone->standing;
        control->members.own_loss = gone->loss;
        return true;
    }
    mu_gone_member *member =
        mu_control_need(control, mu_map_insert(&control->members.gone, gone->rank));
    if (member)
        *member = (mu_gone_member){gone->rank, *gone, mu_control_now(control)};
    return member;
}

/* Returns whether it was news. The rank itself is told before its link is dropped. */
static bool learn(mu_control *control, const mu_gone *gone, const char *why, size_t length) {
    /* One who has closed is no loss, whoever then sees its process end. */
    if (mu_members_standing(control, gone->rank) >= MU_MIN(gone->standing, MU_CLOSED) ||
        !record(control, gone))
        return false;
    control->news |= MU_NEWS_FOR_CALLERS | MU_NEWS_REVIEW_DUE;
    control->node->stirred = true;
    /* Or ranks that close together would each relay the farewells of all. */
    if (gone->rank == control->rank || gone->standing == MU_LOST || !control->closed)
        mu_links_announce(control, MU_NOTE_WITH(MU_NOTE_GONE, gone, why, length));
    mu_links_drop(control, gone->rank);
    if (gone->standing != MU_LOST)
        return true;
    mu_verdict verdict = {.status = MUSTER_ERR_PEER_LOST};
    memcpy(verdict.text, why, MU_MIN(length, sizeof verdict.text - 1));
    mu_control_fail(control, &verdict);
    /* The others go on without this rank, so it must not mistake their leaving for their deaths. */
    while (gone->rank == control->rank && control->links.map.count > 0)
        mu_links_drop(control, (int)mu_link_at(&control->links, 0)->rank);
    return true;
}

static bool lose(mu_control *control, int rank, mu_loss loss, int64_t suspected_ns) {
    char why[256];
    mu_text text = MU_TEXT(why);
    mu_gone gone = {.rank = rank, .standing = MU_LOST, .loss = loss, .suspected_ns = suspected_ns};
    if (mu_members_standing(control, rank) >= MU_CLOSED)
        return false;
    /* The others say nothing more to a rank that has left, not even that they close. */
    if (rank != control->rank && control->members.own != MU_PRESENT) {
        mu_links_drop(control, rank);
        return false;
    }
    add_loss(&text, control, rank, loss);
    return learn(control, &gone, why, text.length);
}

static void lose_process(mu_control *control, uint64_t process, const mu_gone *gone) {
    bool has_others = false;
    for (int rank = 0; rank < control->size && !has_others; rank++)
        has_others = control->peers[rank].pid != 0 && control->peers[rank].process != process;
    for (int rank = 0; rank < control->size && has_others; rank++) {
        if (control->peers[rank].pid != 0 && control->peers[rank].process == process)
            lose(control, rank, gone->loss, gone->suspected_ns);
    }
}

/* A silent process is lost to all its groups at once. A death needs no such help, as it ends the
 * links of all groups; and only its own links can tell whether a group was closed first. */
static void spread_loss(mu_control *origin, const mu_gone *gone) {
    if (gone->standing != MU_LOST || gone->loss != MU_FELL_SILENT)
        return;
    MU_LIST_EACH(item, &origin->node->groups) {
        lose_process(mu_control_at(item), origin->peers[gone->rank].process, gone);
    }
}

void mu_members_declare_lost(mu_control *control, int rank, mu_loss loss, int64_t suspected_ns) {
    if (!lose(control, rank, loss, suspected_ns))
        return;
    spread_loss(control, &(mu_gone){rank, MU_LOST, loss, suspected_ns, {0}});
    if (loss != MU_DIED && control->node->on_put_out)
        control->node->on_put_out(control->peers[rank].host, control->peers[rank].pid);
}

void mu_members_inherit(mu_control *child, const mu_control *parent) {
    if (parent->members.own == MU_LOST && parent->members.own_loss == MU_FELL_SILENT)
        lose_process(child, parent->node->process, &(mu_gone){.loss = MU_FELL_SILENT});
    for (size_t i = 0; i < parent->members.gone.count; i++) {
        const mu_gone *gone = &((mu_gone_member *)mu_map_at(&parent->members.gone, i))->gone;
        if (gone->standing == MU_LOST && (gone->loss == MU_DIED || gone->loss == MU_FELL_SILENT))
            lose_process(child, parent->peers[gone->rank].process, gone);
    }
}

static bool listens_to(const mu_control *control, uint64_t process) {
    for (int rank = 0; rank < control->size; rank++) {
        if (control->peers[rank].pid != 0 && control->peers[rank].process == process)
            return mu_members_standing(control, rank) != MU_LOST;
    }
    return false;
}

void mu_members_hear_after_close(mu_node *node, uint64_t sender, int own_rank, mu_note note) {
    mu_gone gone;
    if (note.type != MU_NOTE_GONE || !mu_note_take(&note, &gone, sizeof gone) ||
        gone.rank != own_rank || gone.standing != MU_LOST || gone.loss != MU_FELL_SILENT)
        return;
    MU_LIST_EACH(item, &node->groups) {
        mu_control *control = mu_control_at(item);
        if (!control->closed && mu_liveness_was_stopped(control) && listens_to(control, sender))
            lose_process(control, node->process, &(mu_gone){.loss = MU_FELL_SILENT});
    }
}

void mu_members_process_ended(mu_control *control, int rank, bool had_spoken) {
    if (had_spoken)
        lose(control, rank, MU_DIED, 0);
    else
        learn(control, &(mu_gone){.rank = rank, .standing = MU_UNREACHABLE}, "", 0);
    mu_links_drop(control, rank);
}

mu_farewell mu_members_farewell(const mu_control *control) {
    const mu_agreement *shrinks = &control->shrink.agreement;
    return (mu_farewell){control->members.own_collectives, control->change.completed,
                         shrinks->round, shrinks->committed_digest, shrinks->backers};
}

void mu_members_leave(mu_control *control, uint64_t collectives) {
    control->members.own_collectives = collectives;
    mu_gone gone = {
        .rank = control->rank, .standing = MU_CLOSED, .farewell = mu_members_farewell(control)};
    learn(control, &gone, "", 0);
}

bool mu_members_is_farewell(const mu_note *note) {
    mu_gone gone;
    mu_note copy = *note;
    return note->type == MU_NOTE_GONE && mu_note_take(&copy, &gone, sizeof gone) &&
           gone.standing == MU_CLOSED;
}

bool mu_members_receive(mu_control *control, mu_note *note) {
    mu_gone gone;
    if (!mu_note_take(note, &gone, sizeof gone) || !mu_control_has_rank(control, gone.rank) ||
        gone.standing == MU_PRESENT || gone.standing > MU_LOST || gone.loss >= MU_LOSS_COUNT ||
        gone.suspected_ns < 0)
        return false;
    if (gone.rank == control->rank && gone.standing != MU_LOST) {
        lose(control, gone.rank, MU_PARTLY_CUT_OFF, 0); /* somebody was refused a connection */
        return true;
    }
    if (gone.standing == MU_CLOSED) {
        mu_change_learn_completed(control, gone.farewell.changes);
        mu_shrink_learn_farewell(control, &gone.farewell);
    }
    if (gone.suspected_ns > 0 && gone.rank == control->rank)
        gone.suspected_ns = 0; /* it admits it, and so nobody need doubt it */
    else if (gone.suspected_ns > 0)
        gone.suspected_ns = MU_MIN(gone.suspected_ns, mu_liveness_suspected(control, gone.rank));
    if (learn(control, &gone, note->rest, note->rest_length))
        spread_loss(control, &gone);
    return true;
}

int64_t mu_members_step(mu_control *control) {
    mu_membership *members = &control->members;
    if (!control->met || members->gone.count == 0 || members->own != MU_PRESENT)
        return MU_NEVER;
    while (members->successor != control->rank && mu_members_is_gone(control, members->successor))
        members->successor = (members->successor + 1) % control->size;
    mu_links_open(control, members->successor);
    return MU_NEVER;
}
