/* Hands out runs of pages, whose lengths are powers of two, in logarithmic time. */
#ifndef MU_HOST_HEAP_BUDDY_H
#define MU_HOST_HEAP_BUDDY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A binary tree over 2^order pages, with node 1 as its root. A node holds how many halvings lie
 * between its own length and its longest free run. So zero is a free tree, and costs no memory. */
typedef struct mu_buddy {
    int order;
    uint8_t *nodes; /* 2^(order + 1) of them */
} mu_buddy;

/* False if there is no room. */
bool mu_buddy_take(mu_buddy *buddy, size_t pages, size_t *first);
/* The length of the taken run that starts at that page; 0 if none does. */
size_t mu_buddy_length(const mu_buddy *buddy, size_t first);
/* Does nothing if none does. */
void mu_buddy_give_back(mu_buddy *buddy, size_t first);

#endif
