/* PyTorch's FileStore format: a log of records, each a 32-bit length and a key, then a 32-bit
 * length and a value. The last record for a key wins, and one for "-KEY" removes KEY. Readers hold
 * a shared flock on the file, writers an exclusive one. */
#ifndef MU_STORE_JOURNAL_H
#define MU_STORE_JOURNAL_H

#include "store/endpoint.h"
#include "store/table.h"
#include "store/wait_limit.h"

#include <sys/types.h>

/* Present in every file that muster has opened. */
#define MU_JOURNAL_FORMAT_KEY "muster/format"

typedef struct mu_journal {
    int fd;
    const mu_endpoint *endpoint;
    off_t replayed;
    mu_table table;
    mu_buffer pending; /* records to be written */
} mu_journal;

/* Creates the file if need be. The journal is to be closed whatever this returns. */
muster_status mu_journal_open(mu_journal *journal, const mu_endpoint *endpoint);
void mu_journal_close(mu_journal *journal);

/* Locks the file and brings the table up to date. */
muster_status mu_journal_begin(mu_journal *journal, bool to_write, mu_wait_limit limit);
/* Follows a begin that succeeded. Writes the records if `status` is MUSTER_OK, and unlocks. */
muster_status mu_journal_end(mu_journal *journal, muster_status status);

/* The table shows these only after the next begin. */
void mu_journal_put(mu_journal *journal, const char *key, mu_bytes value);
void mu_journal_put_removal(mu_journal *journal, const char *key);
muster_status mu_journal_add(mu_journal *journal, const char *key, int64_t amount, int64_t *total);
/* Empties the file and the table. */
muster_status mu_journal_clear(mu_journal *journal);

#endif
