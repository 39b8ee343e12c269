#include "host/heap/buddy.h"

#include "base/compiler.h"

/* Both are more halvings than any tree has. A taken node's descendants stay zero. */
enum { FULL = 100, TAKEN = 101 };

static void update_ancestors(mu_buddy *buddy, size_t node) {
    for (node /= 2; node > 0; node /= 2) {
        int left = buddy->nodes[2 * node];
        int right = buddy->nodes[2 * node + 1];
        int halvings = left == 0 && right == 0 ? 0 : MU_MIN(left, right) + 1;
        buddy->nodes[node] = (uint8_t)MU_MIN(halvings, FULL);
    }
}

bool mu_buddy_take(mu_buddy *buddy, size_t pages, size_t *first) {
    int wanted = 0;
    while (wanted <= buddy->order && (size_t)1 << wanted < pages)
        wanted++;
    if (buddy->order - buddy->nodes[1] < wanted)
        return false;
    size_t node = 1;
    for (int order = buddy->order - 1; order >= wanted; order--)
        node = 2 * node + (order - buddy->nodes[2 * node] < wanted);
    buddy->nodes[node] = TAKEN;
    update_ancestors(buddy, node);
    *first = (node << wanted) - ((size_t)1 << buddy->order);
    return true;
}

size_t mu_buddy_length(const mu_buddy *buddy, size_t first) {
    size_t node = first + ((size_t)1 << buddy->order);
    for (size_t pages = 1;; pages *= 2, node /= 2) {
        if (buddy->nodes[node] == TAKEN)
            return pages;
        if (node % 2 == 1)
            return 0; /* its parent starts at an earlier page, or it is the root */
    }
}

void mu_buddy_give_back(mu_buddy *buddy, size_t first) {
    size_t pages = mu_buddy_length(buddy, first);
    if (pages == 0)
        return;
    size_t node = (first + ((size_t)1 << buddy->order)) / pages;
    buddy->nodes[node] = 0;
    update_ancestors(buddy, node);
}
