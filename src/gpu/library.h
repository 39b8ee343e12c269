/* Opening a library at run time and filling a table with its functions. */
#ifndef MU_GPU_LIBRARY_H
#define MU_GPU_LIBRARY_H

#include "base/error.h"

#include <stdbool.h>

typedef struct mu_symbol {
    const char *name;
    size_t offset; /* in the table */
    bool optional; /* NULL where the library lacks it */
} mu_symbol;

typedef struct mu_library {
    const char *title;
    const char *cure;
    const mu_symbol *symbols;
    size_t symbol_count;
} mu_library;

/* Tries `files` in turn, up to a NULL. The library stays loaded for good: it has threads. */
muster_status mu_library_open(const mu_library *library, const char *const *files, void *table);

#endif
