/* An intrusive, circular, doubly linked list. The head is a node that belongs to no element. */
#ifndef MU_BASE_LIST_H
#define MU_BASE_LIST_H

#include "base/compiler.h"

#include <stdbool.h>

typedef struct mu_list {
    struct mu_list *next;
    struct mu_list *previous;
} mu_list;

static inline void mu_list_init(mu_list *head) {
    head->next = head->previous = head;
}

static inline bool mu_list_empty(const mu_list *head) {
    return head->next == head;
}

static inline void mu_list_append(mu_list *head, mu_list *node) {
    node->next = head;
    node->previous = head->previous;
    head->previous->next = node;
    head->previous = node;
}

static inline void mu_list_remove(mu_list *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
}

/* The body may remove `node`, and no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `node`. */
#define MU_LIST_EACH(node, head)                                                      \
    for (mu_list *node = (head)->next, *node##_next = (node)->next; (node) != (head); \
         (node) = node##_next, node##_next = (node)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
