#include "control/control.h"

/* In a group this small, all the ranks between two healthy ones may be silent. So each rank links
 * to a suspect, and the answer can come directly. */
enum { SMALL_GROUP = 32 };

/* The body of SUSPECT and ALIVE. */
typedef struct suspicion {
    int32_t rank;
    uint32_t in_group_only;
    uint64_t number;
} suspicion;

/* Far enough from overflow that the sums below are safe. */
static int64_t limit_of(const mu_control *control) {
    return MU_MIN(control->liveness_ns, MU_NEVER / 8);
}

static bool is_open(const mu_suspect *suspect) {
    return suspect && suspect->raised > suspect->answered;
}

static int64_t unanswered_for(const mu_control *control, const mu_suspect *suspect) {
    return is_open(suspect) ? mu_control_now(control) - suspect->changed_ns : 0;
}

/* A suspicion that is over still counts for a while, since the accusation may be on its way. It
 * fades, because ranks would differ about any sharp limit. */
enum { FADING = 4 };

static void remember(mu_control *control, const mu_suspect *suspect) {
    mu_map *past = &control->node->past_suspicions;
    int64_t now = mu_control_now(control);
    const mu_peer_info *info = &control->peers[suspect->rank];
    for (size_t i = past->count; i-- > 0;) {
        const mu_past_suspicion *old = mu_map_at(past, i);
        if (old->faded_ns <= now)
            mu_map_remove(past, old->process);
    }
    mu_past_suspicion *entry =
        is_open(suspect) && info->pid != 0 ? mu_map_insert(past, info->process) : NULL;
    int64_t span = MU_MIN(unanswered_for(control, suspect), limit_of(control));
    if (entry)
        entry->faded_ns = MU_MAX(entry->faded_ns, now + FADING * span);
}

void mu_liveness_free(mu_control *control) {
    for (size_t i = 0; i < control->liveness.suspects.count; i++)
        remember(control, mu_map_at(&control->liveness.suspects, i));
    mu_map_free(&control->liveness.suspects);
}

int64_t mu_liveness_suspected(const mu_control *control, int rank) {
    const mu_peer_info *wanted = &control->peers[rank];
    const mu_past_suspicion *past = mu_map_find(&control->node->past_suspicions, wanted->process);
    int64_t longest = MU_MAX(past ? (past->faded_ns - mu_control_now(control)) / FADING : 0, 1);
    MU_LIST_EACH(item, &control->node->groups) {
        const mu_control *group = mu_control_at(item);
        for (size_t i = 0; i < group->liveness.suspects.count; i++) {
            const mu_suspect *suspect = mu_map_at(&group->liveness.suspects, i);
            if (wanted->pid ? group->peers[suspect->rank].process == wanted->process
                            : group == control && (int)suspect->rank == rank)
                longest = MU_MAX(longest, unanswered_for(group, suspect));
        }
    }
    return longest;
}

bool mu_liveness_was_stopped(const mu_control *control) {
    const mu_node *node = control->node;
    return mu_run_clock_paused_since(&node->clock, node->clock.now - limit_of(control)) >=
           node->liveness_ns / 4;
}

static bool read_accusation(const mu_control *control, mu_note note, mu_gone *gone) {
    return note.type == MU_NOTE_GONE && mu_note_take(&note, gone, sizeof *gone) &&
           gone->suspected_ns > 0 && mu_control_has_rank(control, gone->rank);
}

bool mu_liveness_believes(const mu_control *control, const mu_note *note) {
    mu_gone gone;
    if (!read_accusation(control, *note, &gone))
        return true;
    /* That the accused has since closed the group does not bear the accuser out, unless this rank
     * was stopped and so could not see for itself. */
    mu_standing standing = mu_members_standing(control, gone.rank);
    if (standing == MU_LOST || standing == MU_UNREACHABLE ||
        (standing == MU_CLOSED && mu_liveness_was_stopped(control)))
        return true;
    if (control->peers[gone.rank].process == control->node->process)
        return mu_liveness_was_stopped(control);
    return mu_liveness_suspected(control, gone.rank) >=
           MU_MAX(gone.suspected_ns / 2, control->node->heartbeat_ns);
}

/* Returns whether it was news. */
static bool learn(mu_control *control, mu_note_type type, suspicion news) {
    mu_suspect *suspect =
        mu_control_need(control, mu_map_insert(&control->liveness.suspects, news.rank));
    type = news.rank == control->rank ? MU_NOTE_ALIVE : type;
    if (!suspect || news.number <= (type == MU_NOTE_ALIVE ? suspect->answered : suspect->raised))
        return false;
    remember(control, suspect);
    suspect->changed_ns = mu_control_now(control);
    suspect->in_group_only = news.in_group_only;
    suspect->raised = MU_MAX(suspect->raised, news.number);
    suspect->answered = type == MU_NOTE_ALIVE ? news.number : news.number - 1;
    control->liveness.due_ns = MU_MIN(control->liveness.due_ns, mu_control_now(control));
    mu_links_flood(control, MU_NOTE(type, &news));
    return true;
}

static void raise_in(mu_control *control, int rank, bool in_group_only) {
    const mu_suspect *suspect = mu_map_find(&control->liveness.suspects, rank);
    if (!is_open(suspect) && !mu_members_is_gone(control, rank))
        learn(control, MU_NOTE_SUSPECT,
              (suspicion){rank, in_group_only, suspect ? suspect->raised + 1 : 1});
}

/* A suspicion is about a process, so it goes out in each group that could carry the answer. */
static void raise_suspicion(mu_control *origin, int rank) {
    const mu_peer_info *wanted = &origin->peers[rank];
    raise_in(origin, rank, false);
    MU_LIST_EACH(item, &origin->node->groups) {
        mu_control *group = mu_control_at(item);
        for (int other = 0; other < group->size && group != origin && wanted->pid != 0; other++) {
            if (group->peers[other].process == wanted->process && other != group->rank)
                raise_in(group, other, false);
        }
    }
}

/* And an answer in one group counts for all. */
static void share_answer(mu_node *node, const mu_peer_info *alive) {
    MU_LIST_EACH(item, &node->groups) {
        mu_control *group = mu_control_at(item);
        for (size_t i = 0; i < group->liveness.suspects.count && alive->pid != 0; i++) {
            const mu_suspect *suspect = mu_map_at(&group->liveness.suspects, i);
            if (is_open(suspect) && !suspect->in_group_only &&
                group->peers[suspect->rank].process == alive->process)
                learn(group, MU_NOTE_ALIVE,
                      (suspicion){(int)suspect->rank, false, suspect->raised});
        }
    }
}

void mu_liveness_check_accusation(mu_control *control, const mu_note *note) {
    mu_gone gone;
    if (!read_accusation(control, *note, &gone) || gone.rank == control->rank)
        return;
    raise_suspicion(control, gone.rank);
    mu_links_open(control, gone.rank); /* all the ranks in between may be lost or silent */
}

void mu_liveness_tell_new_link(mu_control *control, int rank) {
    for (size_t i = 0; i < control->liveness.suspects.count; i++) {
        const mu_suspect *suspect = mu_map_at(&control->liveness.suspects, i);
        suspicion news = {(int)suspect->rank, suspect->in_group_only, suspect->raised};
        if (!mu_members_is_gone(control, news.rank))
            mu_links_send(control, rank,
                          MU_NOTE(is_open(suspect) ? MU_NOTE_SUSPECT : MU_NOTE_ALIVE, &news));
    }
}

bool mu_liveness_receive(mu_control *control, mu_note *note) {
    suspicion news;
    if (!mu_note_take(note, &news, sizeof news) || !mu_control_has_rank(control, news.rank))
        return false;
    if (mu_members_is_gone(control, news.rank) || !learn(control, note->type, news))
        return true;
    if (note->type == MU_NOTE_ALIVE)
        share_answer(control->node, &control->peers[news.rank]);
    else if (control->size <= SMALL_GROUP)
        mu_links_open(control, news.rank);
    return true;
}

/* Returns when to look at the link again. */
static int64_t watch(mu_control *control, const mu_link *link) {
    int rank = (int)link->rank;
    bool is_held = link->held.length > 0;
    int64_t heard_ns = is_held ? link->held_ns : link->peer->heard_ns;
    int64_t limit = limit_of(control);
    const mu_suspect *suspect = mu_map_find(&control->liveness.suspects, rank);
    int64_t due = MU_MAX(heard_ns + (is_open(suspect) ? limit : limit / 2),
                         suspect ? suspect->changed_ns + limit / 2 : 0);
    if (mu_control_now(control) < due)
        return due;
    if (is_open(suspect))
        mu_members_declare_lost(
            control, rank, suspect->in_group_only ? MU_ACCUSED_FALSELY : MU_FELL_SILENT, limit / 2);
    else if (is_held)
        raise_in(control, rank, true);
    else
        raise_suspicion(control, rank);
    return mu_control_now(control) + limit / 2;
}

/* A rank that still answers after its link has been silent for the limit does so by other paths.
 * The rank with several such links leaves first, and else the higher of the two. */
static int64_t leave_if_partly_cut_off(mu_control *control) {
    int64_t limit = limit_of(control);
    int64_t now = mu_control_now(control);
    int64_t due = MU_NEVER;
    int broken = 0;
    for (size_t i = 0; i < control->links.map.count; i++) {
        const mu_link *link = mu_link_at(&control->links, i);
        const mu_suspect *suspect = mu_map_find(&control->liveness.suspects, link->rank);
        int64_t heard_ns = link->peer->heard_ns;
        if (link->peer->process == control->node->process || !suspect || is_open(suspect) ||
            suspect->changed_ns - heard_ns < limit / 8 * 9)
            continue;
        int64_t wait = ++broken > 1                      ? limit
                       : (int)link->rank < control->rank ? 2 * limit
                                                         : 3 * limit;
        /* If an outage has only just ended, the link gets time to reconnect. */
        due = MU_MIN(due, MU_MAX(heard_ns + wait, suspect->changed_ns + limit / 4));
    }
    if (now < due)
        return due;
    mu_members_declare_lost(control, control->rank, MU_PARTLY_CUT_OFF, 0);
    return MU_NEVER;
}

int64_t mu_liveness_step(mu_control *control) {
    mu_liveness *liveness = &control->liveness;
    int64_t due = mu_control_now(control) + limit_of(control) / 2;
    if (mu_control_now(control) < liveness->due_ns)
        return liveness->due_ns;
    const mu_link *link = NULL;
    for (uint64_t rank = 0; (link = mu_map_from(&control->links.map, rank)); rank++) {
        rank = link->rank;
        if (link->held.length == 0 && link->peer->process == control->node->process)
            continue;
        int64_t next = watch(control, link);
        due = MU_MIN(due, next);
    }
    int64_t leaving = leave_if_partly_cut_off(control);
    return liveness->due_ns = MU_MIN(due, leaving);
}
