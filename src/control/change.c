#include "control/control.h"

#include <stdlib.h>

/* If the call's own deadline broke the group, a rank that has completed gets this long to say so.
 */
#define TIME_TO_DECIDE (500 * MU_MS)

void mu_change_init(mu_change *change) {
    change->agreement.subject = MU_WHO_VOTED_NO;
}

void mu_change_free(mu_change *change) {
    mu_buffer_free(&change->joiners);
    mu_agreement_free(&change->agreement);
}

static void enter(mu_control *control, mu_change_state state) {
    control->change.state = state;
    control->node->stirred = true;
    control->news |= mu_change_is_over(&control->change) ? MU_NEWS_FOR_CALLERS : 0;
}

static void all_gather(mu_control *control, uint64_t key, const void *item, size_t size,
                       void *items) {
    control->change.collective = (mu_collective){.count = control->size,
                                                 .key = key,
                                                 .item = item,
                                                 .item_size = size,
                                                 .items = items,
                                                 .deadline = MU_NEVER};
    mu_mailbox_start(control, &control->change.collective);
}

uint64_t mu_change_call(mu_control *control) {
    control->change.state = MU_CHANGE_CALLED;
    return ++control->change.number;
}

void mu_change_split(mu_control *control, const mu_split_choice *own, mu_split_choice *all,
                     int64_t deadline) {
    control->change.deadline = deadline;
    enter(control, MU_CHANGE_GATHERING);
    all_gather(control, MU_KEY_SPLIT, own, sizeof *own, all);
}

void mu_change_grow(mu_control *control, int64_t deadline) {
    control->change.deadline = deadline;
    enter(control, MU_CHANGE_AWAITING_JOINERS);
}

/* It is flooded, so that no frozen rank can keep it from the others. */
static void learn_joiners(mu_control *control, uint64_t number, const void *infos, size_t length) {
    mu_change *change = &control->change;
    if (number <= change->joiners_number)
        return;
    change->joiners.length = 0;
    mu_buffer_append(&change->joiners, infos, length);
    if (change->joiners.failed) {
        mu_control_need(control, NULL);
        return;
    }
    change->joiners_number = number;
    mu_links_flood(control, MU_NOTE_WITH(MU_NOTE_JOINERS, &number, infos, length));
}

void mu_change_name_joiners(mu_control *control, const mu_peer_info *joiners, int count) {
    learn_joiners(control, control->change.number, joiners, count * sizeof *joiners);
}

bool mu_change_finish(mu_control *control) {
    bool completed = control->change.state == MU_CHANGE_COMPLETED;
    control->change.state = MU_CHANGE_IDLE;
    control->news |= MU_NEWS_FOR_CALLERS;
    return completed;
}

static int compare_choices(const void *left, const void *right) {
    const mu_split_choice *a = left;
    const mu_split_choice *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

int mu_split_members(mu_split_choice *all, int size, int color, int *ranks) {
    int count = 0;
    for (int rank = 0; rank < size; rank++)
        all[rank].rank = rank; /* and not what a peer may have sent */
    qsort(all, size, sizeof *all, compare_choices);
    for (int i = 0; i < size; i++) {
        if (all[i].color == color)
            ranks[count++] = all[i].rank;
    }
    return count;
}

/* ---- Deciding, once the group has broken ---- */

void mu_change_learn_completed(mu_control *control, uint64_t number) {
    control->change.completed = MU_MAX(control->change.completed, number);
}

/* All have called a change before any is prepared for it, so a group votes on one at most. */
static void call_vote(mu_control *control, uint64_t number) {
    mu_change *change = &control->change;
    if (change->voted_on)
        return;
    change->voted_on = number;
    mu_links_announce(control, MU_NOTE(MU_NOTE_UNDECIDED, &number));
    mu_agreement_join(&change->agreement, change->prepared < number, MU_NEVER);
}

bool mu_change_receive(mu_control *control, mu_note *note) {
    uint64_t number = 0;
    if (!mu_note_take(note, &number, sizeof number) || number == 0 ||
        note->rest_length % sizeof(mu_peer_info) != 0 ||
        note->rest_length / sizeof(mu_peer_info) > MU_MOST_GROWN_RANKS)
        return false;
    if (note->type == MU_NOTE_JOINERS)
        learn_joiners(control, number, note->rest, note->rest_length);
    else if (note->type == MU_NOTE_UNDECIDED)
        call_vote(control, number);
    else
        mu_change_learn_completed(control, number);
    return true;
}

static void announce_if_completed(mu_control *control) {
    mu_change *change = &control->change;
    const mu_agreement *vote = &change->agreement;
    if (vote->round > 0 && vote->committed.length == 0 && vote->backers > control->size / 2)
        mu_change_learn_completed(control, change->voted_on);
    if (!change->voted_on || change->completed < change->voted_on || change->announced)
        return;
    change->announced = change->completed;
    mu_links_announce(control, MU_NOTE(MU_NOTE_COMPLETED, &change->completed));
}

/* The ranks that are lost may have admitted a joiner, which would go on alone if the rest shrank
 * the parent. So a grow needs no majority, unless there could then be one in each group: the absent
 * in the parent, and the backers with the joiners in the child. This is not announced as COMPLETED,
 * since it must not bind ranks beyond a cut. */
static bool grows_without_majority(const mu_control *control) {
    const mu_change *change = &control->change;
    const mu_agreement *vote = &change->agreement;
    int joiners = (int)(change->joiners.length / sizeof(mu_peer_info));
    int64_t absent = (int64_t)control->size - vote->backers;
    if (vote->round == 0 || vote->committed.length > 0 || joiners == 0 ||
        change->joiners_number != change->voted_on)
        return false;
    return absent <= vote->backers || joiners <= absent - vote->backers;
}

static bool has_taken_place(const mu_control *control, uint64_t number) {
    return control->change.completed >= number ||
           (control->change.voted_on == number && grows_without_majority(control));
}

static void decide(mu_control *control) {
    mu_change *change = &control->change;
    bool is_out = mu_members_is_gone(control, control->rank);
    if (!is_out && has_taken_place(control, change->number)) {
        enter(control, MU_CHANGE_COMPLETED);
    } else if (is_out || change->agreement.round > 0 ||
               mu_control_now(control) >= change->deadline) {
        change->given_up = change->number;
        if (change->agreement.round == 0)
            mu_agreement_join(&change->agreement, true, MU_NEVER);
        enter(control, MU_CHANGE_FAILED);
    }
}

/* ---- Those who wait to join ---- */

static void learn_waiting(mu_control *control, mu_waiting news) {
    if (news.serial <= control->change.waiting.serial)
        return;
    control->change.waiting = news;
    mu_links_flood(control, MU_NOTE(MU_NOTE_WAITING, &news));
}

void mu_change_tell_waiting(mu_control *control, uint64_t changes, int count) {
    const mu_change *change = &control->change;
    if (changes == change->number && change->state == MU_CHANGE_IDLE &&
        count != mu_change_waiting(change))
        learn_waiting(control, (mu_waiting){change->waiting.serial + 1, changes, count});
}

bool mu_change_receive_waiting(mu_control *control, mu_note *note) {
    mu_waiting news;
    if (!mu_note_take(note, &news, sizeof news) || news.count < 0 ||
        news.count > MU_MOST_GROWN_RANKS)
        return false;
    learn_waiting(control, news);
    return true;
}

/* ---- A joiner ---- */

void mu_change_await_admission(mu_control *control, int old_size, int64_t deadline) {
    control->change.old_size = old_size;
    control->change.deadline = deadline;
    enter(control, MU_CHANGE_AWAITING_ADMISSION);
    for (size_t i = 0; i < control->links.map.count; i++) {
        if (mu_link_at(&control->links, i)->has_spoken)
            mu_change_heard_from(control, (int)mu_link_at(&control->links, i)->rank);
    }
}

void mu_change_heard_from(mu_control *control, int rank) {
    if (control->change.state == MU_CHANGE_AWAITING_ADMISSION && rank < control->change.old_size)
        enter(control, MU_CHANGE_COMPLETED);
}

static void seek_admission(mu_control *control) {
    int member = mu_members_lowest(control);
    if (member >= control->change.old_size || mu_members_is_gone(control, control->rank) ||
        mu_control_now(control) >= control->change.deadline)
        enter(control, MU_CHANGE_FAILED);
    else
        mu_links_open(control, member);
}

/* ---- The steps ---- */

static void prepare_if(mu_control *control, bool knows_members) {
    if (control->failed) {
        enter(control, MU_CHANGE_FAILED);
    } else if (knows_members) {
        control->change.prepared = control->change.number;
        enter(control, MU_CHANGE_PREPARED);
        all_gather(control, MU_KEY_PREPARED, NULL, 0, NULL);
    }
}

static void pass_barrier(mu_control *control) {
    mu_change *change = &control->change;
    if (change->collective.state == MU_COLLECTIVE_DONE || change->completed >= change->number) {
        mu_mailbox_cancel(&change->collective); /* the news that ended it reaches all the others */
        mu_change_learn_completed(control, change->number);
        enter(control, control->members.own == MU_LOST ? MU_CHANGE_FAILED : MU_CHANGE_COMPLETED);
    } else if (change->collective.state == MU_COLLECTIVE_FAILED && control->failed) {
        change->deadline = MU_MAX(change->deadline, mu_control_now(control) + TIME_TO_DECIDE);
        enter(control, MU_CHANGE_UNDECIDED);
        call_vote(control, change->number);
    }
}

int64_t mu_change_step(mu_control *control) {
    mu_change *change = &control->change;
    if (change->state == MU_CHANGE_GATHERING && change->collective.state != MU_COLLECTIVE_RUNNING)
        prepare_if(control, change->collective.state == MU_COLLECTIVE_DONE);
    else if (change->state == MU_CHANGE_AWAITING_JOINERS)
        prepare_if(control, change->joiners_number == change->number);
    else if (change->state == MU_CHANGE_PREPARED)
        pass_barrier(control);
    else if (change->state == MU_CHANGE_AWAITING_ADMISSION)
        seek_admission(control);
    announce_if_completed(control);
    if (change->state == MU_CHANGE_UNDECIDED)
        decide(control);
    /* The others are in the child, so this rank must not shrink the parent and go on alone. */
    if (change->given_up && has_taken_place(control, change->given_up))
        mu_members_declare_lost(control, control->rank, MU_LEFT_BEHIND, 0);
    mu_agreement_step(control, &change->agreement);
    bool has_deadline =
        change->state == MU_CHANGE_UNDECIDED || change->state == MU_CHANGE_AWAITING_ADMISSION;
    return has_deadline ? change->deadline : MU_NEVER;
}
