#include "op/naming.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

mu_naming *mu_naming_create(const char *name, const char *description, const int *job_ranks,
                            int size) {
    size_t bytes = job_ranks ? size * sizeof *job_ranks : 0;
    mu_naming *naming = calloc(1, sizeof *naming + bytes);
    if (!naming)
        return NULL;
    if (job_ranks)
        naming->job_ranks = memcpy(naming->storage, job_ranks, bytes);
    snprintf(naming->description, sizeof naming->description, "%s", description);
    mu_text label = MU_TEXT(naming->label);
    mu_text_add_quoted(&label, *description ? description : name);
    return naming;
}

void mu_naming_free(mu_naming *naming) {
    while (naming) {
        mu_naming *replaced = naming->replaced;
        free(naming);
        naming = replaced;
    }
}
