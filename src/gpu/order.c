#include "gpu/order.h"

#include "base/lock.h"

static _Atomic uint64_t last_number;
static _Atomic uint64_t first_late = UINT64_MAX;
static mu_list late = {&late, &late}; /* by rising number */
static mu_lock lock;

static uint64_t number_at(const mu_list *node) {
    return node == &late ? UINT64_MAX : MU_CONTAINER(node, mu_order_place, link)->number;
}

uint64_t mu_order_next(void) {
    return ++last_number;
}

void mu_order_set_late(mu_order_place *place) {
    if (place->is_late || place->number == 0)
        return;
    place->is_late = true;
    mu_lock_take(&lock);
    mu_list *later = &late;
    while (later->previous != &late && number_at(later->previous) > place->number)
        later = later->previous;
    mu_list_append(later, &place->link);
    first_late = number_at(late.next);
    mu_lock_drop(&lock);
}

void mu_order_clear_late(mu_order_place *place) {
    if (!place->is_late)
        return;
    place->is_late = false;
    mu_lock_take(&lock);
    mu_list_remove(&place->link);
    first_late = number_at(late.next);
    mu_lock_drop(&lock);
}

bool mu_order_overtakes(uint64_t number) {
    return first_late <= number;
}
