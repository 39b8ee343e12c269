#include "control/control.h"

#include <stdlib.h>

/* In a larger group a rank collects rises for a while, or it would flood once for each rank. */
enum { SMALL_GROUP = 32 };
#define PAUSE_PER_RANK (10 * MU_US)

static bool has_levels(mu_control *control) {
    if (!control->informed.levels)
        control->informed.levels = mu_control_need(control, calloc(control->size, 1));
    return control->informed.levels;
}

static void raise_level(mu_informed *informed, int rank, uint8_t level) {
    if (level <= informed->levels[rank])
        return;
    informed->levels[rank] = level;
    informed->has_news = true;
}

void mu_informed_raise(mu_control *control, int level) {
    if (has_levels(control))
        raise_level(&control->informed, control->rank, (uint8_t)level);
}

int mu_informed_least(const mu_control *control) {
    const uint8_t *levels = control->informed.levels;
    int least = MU_FULLY_INFORMED;
    if (!control->met || mu_members_is_gone(control, control->rank))
        return least;
    for (int rank = 0; rank < control->size; rank++) {
        int level = levels ? levels[rank] : 0;
        if (level < least && !mu_members_is_gone(control, rank))
            least = level;
    }
    return least;
}

static mu_note note_of(const mu_control *control) {
    return (mu_note){MU_NOTE_INFORMED, NULL, 0, control->informed.levels, control->size};
}

void mu_informed_tell_new_link(mu_control *control, int rank) {
    mu_note note = note_of(control);
    if (control->informed.levels)
        mu_links_send(control, rank, &note);
}

bool mu_informed_receive(mu_control *control, const mu_note *note) {
    const uint8_t *levels = note->rest;
    if (note->rest_length != (size_t)control->size)
        return false;
    for (int rank = 0; rank < control->size && has_levels(control); rank++) {
        if (rank != control->rank)
            raise_level(&control->informed, rank, MU_MIN(levels[rank], MU_FULLY_INFORMED));
    }
    return true;
}

int64_t mu_informed_step(mu_control *control) {
    mu_informed *informed = &control->informed;
    if (!informed->has_news)
        return MU_NEVER;
    int64_t due = informed->flooded_ns + control->size * PAUSE_PER_RANK;
    if (control->size > SMALL_GROUP && mu_control_now(control) < due)
        return due;
    mu_note note = note_of(control);
    informed->has_news = false;
    informed->flooded_ns = mu_control_now(control);
    mu_links_flood(control, &note);
    return MU_NEVER;
}

void mu_informed_free(mu_informed *informed) {
    free(informed->levels);
}
