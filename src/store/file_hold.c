#include "store/file_hold.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "store/journal.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT "1"
#define OWN_USERS_KEY "muster/users"
#define ALL_USERS_KEY "refcount/"
#define FINISHED_USERS_KEY "cleanup/"
#define OWN_KEYS_PREFIX "/muster/"

typedef struct lock_path {
    char text[MU_PATH_CAPACITY + sizeof ".live"];
} lock_path;

static lock_path lock_path_of(const mu_endpoint *endpoint) {
    lock_path path;
    snprintf(path.text, sizeof path.text, "%s.live", endpoint->name);
    return path;
}

static int64_t count_of(const mu_journal *journal, const char *key) {
    mu_counter counter;
    return mu_table_sum(&journal->table, mu_bytes_of(key), 0, &counter) ? counter.total : 0;
}

static muster_status count_users(mu_journal *journal, int64_t change) {
    int64_t total = 0;
    if (mu_journal_add(journal, OWN_USERS_KEY, change, &total) == MUSTER_OK &&
        mu_journal_add(journal, ALL_USERS_KEY, change, &total) == MUSTER_OK)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_RENDEZVOUS,
                    "the store at %s has a damaged count of its users; remove the file",
                    journal->endpoint->label);
}

static bool has_foreign_users(const mu_journal *journal) {
    return count_of(journal, ALL_USERS_KEY) > count_of(journal, OWN_USERS_KEY);
}

static bool has_foreign_keys(const mu_journal *journal) {
    const size_t prefix = sizeof OWN_KEYS_PREFIX - 1;
    for (mu_entry *entry = NULL; (entry = mu_table_next(&journal->table, entry));) {
        if (entry->key[0] == '/' &&
            (entry->key_length < prefix || memcmp(entry->key, OWN_KEYS_PREFIX, prefix) != 0))
            return true;
    }
    return false;
}

/* The last user may remove the file between another's open and its lock. */
static bool is_still_linked(const mu_journal *journal) {
    struct stat opened;
    struct stat named;
    return fstat(journal->fd, &opened) == 0 && stat(journal->endpoint->name, &named) == 0 &&
           opened.st_ino == named.st_ino && opened.st_dev == named.st_dev;
}

static muster_status clear_stale(mu_journal *journal) {
    if (!has_foreign_users(journal))
        return mu_journal_clear(journal);
    return mu_error(MUSTER_ERR_RENDEZVOUS,
                    "the store at %s is stale: a job that shared it with PyTorch was killed; "
                    "remove the file",
                    journal->endpoint->label);
}

static muster_status count_in(mu_journal *journal, bool is_alone) {
    if (is_alone && count_of(journal, OWN_USERS_KEY) > 0)
        MU_TRY(clear_stale(journal));
    mu_journal_put(journal, MU_JOURNAL_FORMAT_KEY, mu_bytes_of(FORMAT));
    return count_users(journal, 1);
}

static muster_status enrol(mu_journal *journal, int *hold) {
    const mu_endpoint *endpoint = journal->endpoint;
    mu_bytes format = mu_table_get(&journal->table, mu_bytes_of(MU_JOURNAL_FORMAT_KEY));
    if (format.data && !mu_bytes_equal(format, mu_bytes_of(FORMAT)))
        return mu_error(MUSTER_ERR_RENDEZVOUS,
                        "the store at %s is not in format " FORMAT ", the one this muster reads",
                        endpoint->label);
    *hold = mu_fd_track(open(lock_path_of(endpoint).text, O_RDWR | O_CREAT | O_CLOEXEC, 0644));
    bool is_alone = *hold >= 0 && flock(*hold, LOCK_EX | LOCK_NB) == 0;
    if (*hold < 0 || flock(*hold, LOCK_SH | LOCK_NB))
        return mu_error_errno(MUSTER_ERR_RENDEZVOUS, "cannot lock the .live file beside %s",
                              endpoint->label);
    muster_status status = count_in(journal, is_alone);
    if (status != MUSTER_OK && is_alone)
        unlink(lock_path_of(endpoint).text);
    return status;
}

static muster_status withdraw(mu_journal *journal, int *hold) {
    bool is_last = flock(*hold, LOCK_EX | LOCK_NB) == 0;
    int64_t finished = 0;
    mu_fd_close(hold); /* while the store is locked, or the next to go would not be the last */
    if (is_last)
        unlink(lock_path_of(journal->endpoint).text);
    if (is_last && !has_foreign_users(journal) && !has_foreign_keys(journal)) {
        unlink(journal->endpoint->name);
        return MUSTER_OK;
    }
    MU_TRY(mu_journal_add(journal, FINISHED_USERS_KEY, 1, &finished));
    return count_users(journal, is_last ? -count_of(journal, OWN_USERS_KEY) : -1);
}

static muster_status with_file_locked(const mu_endpoint *endpoint, mu_wait_limit limit,
                                      muster_status (*change)(mu_journal *, int *), int *hold) {
    for (int64_t since = mu_now();;) {
        mu_journal journal;
        muster_status status = mu_journal_open(&journal, endpoint);
        if (status == MUSTER_OK)
            status = mu_journal_begin(&journal, true, limit);
        if (status == MUSTER_OK)
            status = mu_journal_end(&journal, is_still_linked(&journal) ? change(&journal, hold)
                                                                        : MUSTER_PENDING);
        mu_journal_close(&journal);
        if (status != MUSTER_PENDING)
            return status;
        if (mu_wait_limit_pause(limit, since) != MUSTER_OK)
            return mu_error(MUSTER_ERR_RENDEZVOUS, "the store at %s keeps being removed",
                            endpoint->label);
    }
}

muster_status mu_file_hold(const mu_endpoint *endpoint, mu_wait_limit limit, int *hold) {
    muster_status status = with_file_locked(endpoint, limit, enrol, hold);
    if (status != MUSTER_OK)
        mu_fd_close(hold);
    return status;
}

void mu_file_let_go(const mu_endpoint *endpoint, int *hold) {
    if (*hold >= 0)
        with_file_locked(endpoint, mu_wait_limit_for(MU_SECOND), withdraw, hold);
    mu_fd_close(hold);
}
