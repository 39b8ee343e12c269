#include "gpu/order.h"

#include "base/lock.h"

static _Atomic uint64_t last_number;
static _Atomic uint64_t first_owed = UINT64_MAX;
static mu_list owed = {&owed, &owed}; /* by rising number */
static mu_lock lock;

static uint64_t number_at(const mu_list *node) {
    return node == &owed ? UINT64_MAX : MU_CONTAINER(node, mu_turn, link)->number;
}

uint64_t mu_order_next(void) {
    return ++last_number;
}

void mu_order_owe(mu_turn *turn) {
    if (turn->owed || turn->number == 0)
        return;
    turn->owed = true;
    mu_lock_take(&lock);
    mu_list *later = &owed;
    while (later->previous != &owed && number_at(later->previous) > turn->number)
        later = later->previous;
    mu_list_append(later, &turn->link);
    first_owed = number_at(owed.next);
    mu_lock_drop(&lock);
}

void mu_order_settle(mu_turn *turn) {
    if (!turn->owed)
        return;
    turn->owed = false;
    mu_lock_take(&lock);
    mu_list_remove(&turn->link);
    first_owed = number_at(owed.next);
    mu_lock_drop(&lock);
}

bool mu_order_overtakes(uint64_t number) {
    return first_owed <= number;
}
