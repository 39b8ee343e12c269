/* Making a group from a list of cards, as every child is made. */
#include "group/group.h"

#include <stdlib.h>

mu_text mu_traits_inherit(mu_traits *traits, const muster_group *parent) {
    *traits = parent->traits;
    memset(traits->name, 0, sizeof traits->name);
    mu_text name = MU_TEXT(traits->name);
    mu_text_add(&name, "%.96s/", parent->traits.name);
    return name;
}

int mu_compare_ranks(const void *a, const void *b) {
    return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

muster_status mu_roster_reserve(mu_roster *roster, int size) {
    roster->cards = calloc(size, sizeof *roster->cards);
    roster->parent_ranks = calloc(size, sizeof *roster->parent_ranks);
    return roster->cards && roster->parent_ranks ? MUSTER_OK : mu_out_of_memory();
}

muster_status mu_roster_open_door(mu_roster *roster, muster_group *parent) {
    mu_card own = mu_health_own_card(parent->health);
    return mu_door_open(&roster->door, own.pid ? own.address : mu_address_loopback(),
                        &parent->traits.settings);
}

void mu_roster_add(mu_roster *roster, const muster_group *parent, int parent_rank,
                   const mu_card *card) {
    if (parent && parent_rank == parent->ledger.rank)
        roster->rank = roster->size;
    roster->cards[roster->size] = *card;
    roster->parent_ranks[roster->size++] = parent_rank;
}

void mu_roster_free(mu_roster *roster) {
    mu_door_close(&roster->door);
    free(roster->cards);
    free(roster->parent_ranks);
    *roster = MU_EMPTY_ROSTER;
}

muster_status mu_group_create_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                    mu_roster *roster, muster_group **child) {
    MU_TRY(mu_group_create(traits, rendezvous, roster->rank, roster->size, child));
    (*child)->parent_ranks = roster->parent_ranks;
    roster->parent_ranks = NULL;
    mu_health_listen((*child)->health, &roster->door);
    mu_health_adopt_cards((*child)->health, roster->cards);
    return MUSTER_OK;
}
