#include "health/informed.h"

#include "health/state.h"

static void raise_level(mu_members *members, int rank, uint8_t level) {
    if (level <= members->ranks[rank].informed)
        return;
    members->ranks[rank].informed = level;
    members->has_informed_news = true;
}

void mu_health_set_informed(mu_health *health, int level) {
    raise_level(&health->members, health->ledger->rank, (uint8_t)level);
    if (health->members.has_informed_news)
        mu_links_wake(&health->links);
}

int mu_health_least_informed(const mu_health *health) {
    int least = MU_FULLY_INFORMED;
    if (!health->met || health->stopping || mu_health_is_gone(health, health->ledger->rank))
        return least;
    for (int rank = 0; rank < health->ledger->size; rank++) {
        if (!mu_health_is_gone(health, rank))
            least = MU_MIN(least, health->members.ranks[rank].informed);
    }
    return least;
}

bool mu_informed_receive(mu_health *health, const mu_note *note) {
    const uint8_t *levels = note->rest;
    if (note->rest_length != (size_t)health->ledger->size)
        return false;
    for (int rank = 0; rank < health->ledger->size; rank++) {
        if (rank != health->ledger->rank)
            raise_level(&health->members, rank, MU_MIN(levels[rank], MU_FULLY_INFORMED));
    }
    return true;
}

/* An announcement, so that a link that replaces a lost rank's hears it too. */
void mu_informed_step(mu_health *health) {
    mu_members *members = &health->members;
    if (!atomic_exchange(&members->has_informed_news, false))
        return;
    for (int rank = 0; rank < health->ledger->size; rank++)
        members->levels[rank] = members->ranks[rank].informed;
    mu_links_announce(&health->links,
                      &(mu_note){MU_NOTE_INFORMED, NULL, 0, members->levels, health->ledger->size});
}
