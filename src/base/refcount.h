/* A count of references that any thread may change, without a lock. */
#ifndef MU_BASE_REFCOUNT_H
#define MU_BASE_REFCOUNT_H

#include <stdatomic.h>
#include <stdbool.h>

typedef struct mu_refcount {
    _Atomic int count;
    void (*destroy)(struct mu_refcount *references);
} mu_refcount;

/* The caller holds a reference already, or knows that another is held meanwhile. */
static inline void mu_refcount_retain(mu_refcount *references) {
    atomic_fetch_add_explicit(&references->count, 1, memory_order_relaxed);
}

/* True if that was the last reference, and the caller must call `destroy`. */
static inline bool mu_refcount_drop(mu_refcount *references) {
    return atomic_fetch_sub_explicit(&references->count, 1, memory_order_acq_rel) == 1;
}

static inline void mu_refcount_release(mu_refcount *references) {
    if (mu_refcount_drop(references))
        references->destroy(references);
}

#endif
