#include "control/control.h"

#include <stdlib.h>

#define SURVEY_EVERY (100 * MU_MS)
/* So that a process spends no more on surveys for having many groups. */
#define PAUSE_PER_GROUP (20 * MU_MS)
/* Durations are cut to this, which keeps the sum over any group from overflowing. */
#define LONGEST_DURATION (1000 * MU_SECOND)

/* The head of all three notes. The answer and the result have a sample for each collective. */
typedef struct range {
    uint64_t first;
    uint64_t count;
} range;

/* ---- The tree, which uses only the links that every group has ---- */

static int parent_of(int rank) {
    return rank & (rank - 1);
}

/* Returns how many there are. */
static int send_to_children(mu_control *control, const mu_note *note) {
    int64_t reach = control->rank ? control->rank & -control->rank : control->size;
    int children = 0;
    for (int64_t step = 1; step < reach && control->rank + step < control->size; step *= 2) {
        mu_links_send(control, (int)(control->rank + step), note);
        children++;
    }
    return children;
}

/* ---- A survey ---- */

static void close_survey(mu_stragglers *self) {
    free(self->samples);
    self->samples = NULL;
    self->needs_own = false;
}

void mu_stragglers_free(mu_stragglers *stragglers) {
    close_survey(stragglers);
    free(stragglers->tally.ranks);
}

/* Without memory it stays unanswered, and the group's surveys end. */
static void open_survey(mu_control *control, range asked) {
    mu_stragglers *self = &control->stragglers;
    close_survey(self);
    self->first = asked.first;
    self->count = asked.count;
    self->samples = calloc(asked.count, sizeof *self->samples);
    if (!self->samples)
        return;
    for (size_t i = 0; i < asked.count; i++)
        self->samples[i].shortest_ns = INT64_MAX;
    self->awaited = send_to_children(control, MU_NOTE(MU_NOTE_SURVEY, &asked));
    self->needs_own = true;
}

static void merge(mu_sample *into, const mu_sample *more) {
    into->total_ns = MU_MIN(into->total_ns + more->total_ns, MU_NEVER);
    if (more->shortest_ns < into->shortest_ns) {
        into->shortest_ns = more->shortest_ns;
        into->last = more->last;
    }
}

static void take_result(mu_control *control, range asked, const void *samples) {
    send_to_children(control, MU_NOTE_WITH(MU_NOTE_SURVEY_RESULT, &asked, samples,
                                           asked.count * sizeof(mu_sample)));
    for (size_t i = 0; i < asked.count; i++) {
        mu_sample sample;
        memcpy(&sample, (const char *)samples + i * sizeof sample, sizeof sample);
        if (sample.shortest_ns >= 0)
            mu_tally_add(&control->stragglers.tally, control->size, &sample);
    }
}

static void answer_if_complete(mu_control *control) {
    mu_stragglers *self = &control->stragglers;
    range asked = {self->first, self->count};
    if (self->needs_own || self->awaited > 0)
        return;
    if (control->rank == 0)
        take_result(control, asked, self->samples);
    else
        mu_links_send(control, parent_of(control->rank),
                      MU_NOTE_WITH(MU_NOTE_SURVEY_ANSWER, &asked, self->samples,
                                   asked.count * sizeof *self->samples));
    close_survey(self);
}

static void add_own_durations(mu_control *control, const mu_calls *calls) {
    mu_stragglers *self = &control->stragglers;
    mu_timing timings[MU_MOST_SURVEYED];
    calls->time(calls->self, self->first, self->count, timings);
    for (size_t i = 0; i < self->count; i++) {
        int64_t duration_ns = MU_MIN(timings[i].duration_ns, LONGEST_DURATION);
        merge(&self->samples[i],
              &(mu_sample){duration_ns, MU_MAX(duration_ns, 0), 0, control->rank});
        self->samples[i].span_ns = MU_MIN(timings[i].span_ns, LONGEST_DURATION);
    }
    self->needs_own = false;
    answer_if_complete(control);
}

static int64_t pause_between_surveys(const mu_node *node) {
    int64_t pause = 0;
    MU_LIST_EACH(item, &node->groups) {
        pause += PAUSE_PER_GROUP;
    }
    return MU_MAX(pause, SURVEY_EVERY);
}

/* It leaves out the latest collective that is over here, which may not be on the others yet. */
static void start_if_due(mu_control *control, const mu_calls *calls) {
    mu_stragglers *self = &control->stragglers;
    uint64_t next =
        MU_MAX(self->first + self->count, 2); /* the first one also waits for start-up */
    if (self->samples || calls->collectives_posted <= next ||
        mu_control_now(control) < self->next_survey_ns)
        return;
    uint64_t end = calls->collectives_posted;
    mu_pending pending;
    for (void *cursor = NULL; calls->next(calls->self, &cursor, &pending);) {
        if (mu_kinds[pending.call.signature.kind].collective) {
            end = pending.call.sequence - 1;
            break;
        }
    }
    if (end <= next)
        return;
    uint64_t count = MU_MIN(end - next, MU_MOST_SURVEYED);
    self->next_survey_ns = mu_control_now(control) + pause_between_surveys(control->node);
    open_survey(control, (range){end - count, count});
}

static bool is_whole(const mu_control *control) {
    return !control->failed && !control->members.any_gone;
}

void mu_stragglers_review(mu_control *control, const mu_calls *calls) {
    if (!is_whole(control) || !calls->formed || calls->peers)
        return;
    if (control->rank == 0 && control->size > 1)
        start_if_due(control, calls);
    if (control->stragglers.needs_own)
        add_own_durations(control, calls);
}

bool mu_stragglers_take_warning(mu_control *control, const char *label, mu_text *warning) {
    mu_stragglers *self = &control->stragglers;
    if (control->rank != 0 || self->has_warned || self->tally.share <= 0.1)
        return false;
    self->has_warned = true;
    mu_text_add_rank(warning, control, self->tally.straggler);
    mu_text_add(warning,
                " is a straggler in group %s: the others spend %.0f%% of their time waiting for it",
                label, 100 * self->tally.share);
    return true;
}

/* ---- Receiving ---- */

static bool are_valid_samples(const mu_control *control, const mu_note *note, size_t count) {
    if (note->rest_length != count * sizeof(mu_sample))
        return false;
    mu_sample sample;
    for (mu_note rest = *note; mu_note_take(&rest, &sample, sizeof sample);) {
        if (!mu_control_has_rank(control, sample.last) || sample.shortest_ns > LONGEST_DURATION ||
            sample.total_ns < 0 || sample.total_ns > MU_NEVER || sample.span_ns < 0 ||
            sample.span_ns > LONGEST_DURATION)
            return false;
    }
    return true;
}

static void take_answer(mu_control *control, range asked, mu_note *note) {
    mu_stragglers *self = &control->stragglers;
    mu_sample sample;
    if (!self->samples || asked.first != self->first || asked.count != self->count)
        return;
    for (size_t i = 0; mu_note_take(note, &sample, sizeof sample); i++)
        merge(&self->samples[i], &sample);
    self->awaited--;
    answer_if_complete(control);
}

bool mu_stragglers_receive(mu_control *control, int sender, mu_note *note) {
    range asked;
    bool is_in_tree = note->type == MU_NOTE_SURVEY_ANSWER ? parent_of(sender) == control->rank
                                                          : parent_of(control->rank) == sender;
    if (!is_in_tree || !mu_note_take(note, &asked, sizeof asked) || asked.count == 0 ||
        asked.count > MU_MOST_SURVEYED || asked.first > (uint64_t)MU_NEVER ||
        !are_valid_samples(control, note, note->type == MU_NOTE_SURVEY ? 0 : asked.count))
        return false;
    if (note->type == MU_NOTE_SURVEY_RESULT) {
        take_result(control, asked, note->rest);
    } else if (note->type == MU_NOTE_SURVEY_ANSWER) {
        take_answer(control, asked, note);
    } else if (is_whole(control)) {
        open_survey(control, asked);
        control->news |= MU_NEWS_REVIEW_DUE;
    }
    return true;
}
