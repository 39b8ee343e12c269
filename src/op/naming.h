/* What messages call a group and its ranks. A program knows a rank by its number in the whole job,
 * so that is what messages give. Any thread may read a naming, without a lock. */
#ifndef MU_OP_NAMING_H
#define MU_OP_NAMING_H

#include "base/text.h"
#include "muster.h"

#define MU_NAME_CAPACITY 128
#define MU_LABEL_CAPACITY 192

/* Never changes. One that is replaced is kept for its readers, until the group is freed. */
typedef struct mu_naming {
    struct mu_naming *replaced;
    const int *job_ranks;               /* one for each rank; NULL if the group is the whole job */
    char description[MU_NAME_CAPACITY]; /* may be empty */
    char label[MU_LABEL_CAPACITY];      /* the description or else the name, quoted */
    int storage[];
} mu_naming;

/* Copies its arguments; NULL when out of memory. `job_ranks` may be NULL. */
mu_naming *mu_naming_create(const char *name, const char *description, const int *job_ranks,
                            int size);
/* Also frees those that it replaced. */
void mu_naming_free(mu_naming *naming);

#endif
