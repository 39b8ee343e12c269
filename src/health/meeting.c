/* How the ranks of a new group come to hold each other's cards and links. */
#include "base/error.h"
#include "base/hash.h"
#include "health/state.h"

#include <errno.h>
#include <stdlib.h>

void mu_health_listen(mu_health *health, mu_door *door) {
    mu_links_listen(&health->links, door);
}

int mu_health_neighbours(const mu_health *health, int *ranks) {
    const mu_ledger *ledger = health->ledger;
    int count = 0;
    for (int64_t distance = 1; distance < ledger->size; distance *= 2)
        ranks[count++] = (int)((ledger->rank + distance) % ledger->size);
    return count;
}

static muster_status explain_dial(mu_health *health, int rank, const mu_card *card) {
    int cause = errno;
    char who[256];
    mu_text text = MU_TEXT(who);
    mu_text_add_rank(&text, health, rank);
    if (cause == ECONNREFUSED || cause == ECONNRESET)
        return mu_error(MUSTER_ERR_PEER_LOST,
                        "%s died while the group was forming, or its entry in the store is stale",
                        who);
    mu_text_add(&text, " at ");
    mu_text_add_address(&text, &card->address);
    errno = cause;
    return mu_error_errno(mu_is_shortage(cause) ? MUSTER_ERR_SYSTEM : MUSTER_ERR_RENDEZVOUS,
                          "rank %d cannot reach %s", health->ledger->rank, who);
}

muster_status mu_health_dial(mu_health *health, const mu_card *cards, int64_t deadline) {
    int ranks[MU_MOST_NEIGHBOURS];
    int count = mu_health_neighbours(health, ranks);
    for (int i = 0; i < count; i++) {
        mu_links_learn(&health->links, ranks[i], &cards[i]);
        int fd = mu_tcp_connect(&cards[i].address, deadline, health->failure_fd);
        if (fd < 0)
            return explain_dial(health, ranks[i], &cards[i]);
        mu_links_open(&health->links, ranks[i], fd);
        mu_links_flush(&health->links);
    }
    return MUSTER_OK;
}

void mu_health_adopt_cards(mu_health *health, const mu_card *cards) {
    int ranks[MU_MOST_NEIGHBOURS];
    int count = mu_health_neighbours(health, ranks);
    for (int rank = 0; rank < health->ledger->size; rank++)
        mu_links_learn(&health->links, rank, &cards[rank]);
    mu_ledger_lock(health->ledger);
    health->ledger->id = mu_hash_bytes(0, cards[0].secret, MU_SECRET_SIZE);
    mu_ledger_unlock(health->ledger);
    health->met = true;
    for (int i = 0; i < count; i++) {
        if (!mu_health_is_gone(health, ranks[i]))
            mu_links_open(&health->links, ranks[i], -1);
    }
    mu_links_flush(&health->links);
}

muster_status mu_health_gather_cards(mu_health *health, int64_t deadline) {
    int size = health->ledger->size;
    mu_card own = mu_links_card(&health->links, health->ledger->rank);
    mu_card *cards = malloc(size * sizeof *cards);
    if (!cards)
        return mu_ledger_fail_here(health->ledger, mu_out_of_memory());
    muster_status status =
        mu_mailbox_all_gather(health, NULL, size, MU_KEY_CARDS, &own, sizeof own, cards, deadline);
    if (status == MUSTER_OK)
        mu_health_adopt_cards(health, cards);
    free(cards);
    return status;
}

bool mu_health_has_met(const mu_health *health) {
    return health->met;
}

const mu_card *mu_health_card(const mu_health *health, int rank) {
    return &health->links.cards[rank];
}

mu_card mu_health_own_card(mu_health *health) {
    return mu_links_card(&health->links, health->ledger->rank);
}
