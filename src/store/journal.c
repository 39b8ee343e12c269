#include "store/journal.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define READ_SIZE (64 * MU_KIB)

static muster_status failed_to(const mu_journal *journal, const char *verb) {
    return mu_error_errno(MUSTER_ERR_RENDEZVOUS, "cannot %s the store at %s", verb,
                          journal->endpoint->label);
}

static muster_status refuse_contents(const mu_journal *journal) {
    return mu_error(MUSTER_ERR_RENDEZVOUS, "%s is no store, or a damaged one; it was left as it is",
                    journal->endpoint->label);
}

muster_status mu_journal_open(mu_journal *journal, const mu_endpoint *endpoint) {
    struct stat info;
    int flags = O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    *journal =
        (mu_journal){.fd = mu_fd_track(open(endpoint->name, flags, 0644)), .endpoint = endpoint};
    if (journal->fd < 0 || fstat(journal->fd, &info))
        return failed_to(journal, "open");
    return S_ISREG(info.st_mode) ? MUSTER_OK : refuse_contents(journal);
}

void mu_journal_close(mu_journal *journal) {
    mu_fd_close(&journal->fd);
    mu_table_free(&journal->table);
    mu_buffer_free(&journal->pending);
}

/* flock has no deadline, so it is tried over and over. */
static muster_status lock(mu_journal *journal, int kind, mu_wait_limit limit) {
    for (int64_t since = mu_now(); flock(journal->fd, kind | LOCK_NB);) {
        if (errno != EWOULDBLOCK && errno != EINTR)
            return failed_to(journal, "lock");
        muster_status status = mu_wait_limit_pause(limit, since);
        if (status == MUSTER_PENDING)
            return mu_error(MUSTER_ERR_TIMEOUT, "another process keeps the store at %s locked",
                            journal->endpoint->label);
        MU_TRY(status);
    }
    return MUSTER_OK;
}

/* MUSTER_PENDING if `input` ends before the field does. */
static muster_status take_field(const mu_journal *journal, mu_bytes *input, size_t longest,
                                mu_bytes *field) {
    if (input->length < sizeof(uint32_t))
        return MUSTER_PENDING;
    size_t length = mu_take_u32(&input->data);
    input->length -= sizeof(uint32_t);
    if (length > longest)
        return refuse_contents(journal);
    if (length > input->length)
        return MUSTER_PENDING;
    *field = (mu_bytes){input->data, length};
    *input = (mu_bytes){input->data + length, input->length - length};
    return MUSTER_OK;
}

static muster_status replay_record(mu_journal *journal, mu_bytes *input) {
    mu_bytes rest = *input;
    mu_bytes key;
    mu_bytes value;
    MU_TRY(take_field(journal, &rest, MU_STORE_LONGEST_KEY + 1, &key));
    MU_TRY(take_field(journal, &rest, MU_STORE_LONGEST_VALUE, &value));
    if (key.length == 0)
        return refuse_contents(journal);
    if (key.data[0] == '-')
        mu_table_remove(&journal->table, (mu_bytes){key.data + 1, key.length - 1});
    else if (!mu_table_set(&journal->table, key, value))
        return mu_out_of_memory();
    journal->replayed += (off_t)(input->length - rest.length);
    *input = rest;
    return MUSTER_OK;
}

/* Leaves in `unread` what follows the last whole record. */
static muster_status replay(mu_journal *journal, mu_buffer *unread) {
    for (;;) {
        if (!mu_buffer_reserve(unread, READ_SIZE))
            return mu_out_of_memory();
        ssize_t got = pread(journal->fd, unread->data + unread->length, READ_SIZE,
                            journal->replayed + (off_t)unread->length);
        if (got <= 0)
            return got == 0 ? MUSTER_OK : failed_to(journal, "read");
        unread->length += (size_t)got;
        mu_bytes input = mu_bytes_in(unread);
        muster_status status = MUSTER_OK;
        while (status == MUSTER_OK)
            status = replay_record(journal, &input);
        if (status != MUSTER_PENDING)
            return status;
        mu_buffer_consume(unread, unread->length - input.length);
    }
}

/* Half a record is what a killed writer leaves. It is cut off only in a file known for a store. */
static muster_status drop_torn_record(mu_journal *journal, bool to_write) {
    if (!mu_table_find(&journal->table, mu_bytes_of(MU_JOURNAL_FORMAT_KEY)))
        return refuse_contents(journal);
    if (to_write && ftruncate(journal->fd, journal->replayed))
        return failed_to(journal, "repair");
    return MUSTER_OK;
}

muster_status mu_journal_begin(mu_journal *journal, bool to_write, mu_wait_limit limit) {
    mu_buffer unread = {0};
    MU_TRY(lock(journal, to_write ? LOCK_EX : LOCK_SH, limit));
    muster_status status = replay(journal, &unread);
    if (status == MUSTER_OK && unread.length > 0)
        status = drop_torn_record(journal, to_write);
    mu_buffer_free(&unread);
    return status == MUSTER_OK ? MUSTER_OK : mu_journal_end(journal, status);
}

static muster_status write_pending(mu_journal *journal) {
    const mu_buffer *records = &journal->pending;
    if (records->failed)
        return mu_out_of_memory();
    for (size_t done = 0; done < records->length;) {
        ssize_t written = pwrite(journal->fd, records->data + done, records->length - done,
                                 journal->replayed + (off_t)done);
        if (written < 0) {
            muster_status status = failed_to(journal, "write");
            /* PyTorch would spin on half a record. */
            return ftruncate(journal->fd, journal->replayed) ? failed_to(journal, "repair")
                                                             : status;
        }
        done += (size_t)written;
    }
    return MUSTER_OK;
}

muster_status mu_journal_end(mu_journal *journal, muster_status status) {
    if (status == MUSTER_OK)
        status = write_pending(journal);
    mu_buffer_free(&journal->pending);
    flock(journal->fd, LOCK_UN);
    return status;
}

static void put_record(mu_buffer *to, const char *prefix, const char *key, mu_bytes value) {
    mu_put_u32(to, (uint32_t)(strlen(prefix) + strlen(key)));
    mu_buffer_append(to, prefix, strlen(prefix));
    mu_buffer_append(to, key, strlen(key));
    mu_put_u32(to, (uint32_t)value.length);
    mu_buffer_append(to, value.data, value.length);
}

void mu_journal_put(mu_journal *journal, const char *key, mu_bytes value) {
    put_record(&journal->pending, "", key, value);
}

void mu_journal_put_removal(mu_journal *journal, const char *key) {
    put_record(&journal->pending, "-", key, (mu_bytes){0});
}

muster_status mu_journal_add(mu_journal *journal, const char *key, int64_t amount, int64_t *total) {
    mu_counter counter;
    if (!mu_table_sum(&journal->table, mu_bytes_of(key), amount, &counter))
        return mu_error(MUSTER_ERR_INVALID, "the key holds no number, or the sum overflows");
    if (amount != 0 || !mu_table_find(&journal->table, mu_bytes_of(key)))
        mu_journal_put(journal, key, mu_bytes_of(counter.digits));
    *total = counter.total;
    return MUSTER_OK;
}

muster_status mu_journal_clear(mu_journal *journal) {
    if (ftruncate(journal->fd, 0))
        return failed_to(journal, "empty");
    mu_table_free(&journal->table);
    journal->replayed = 0;
    return MUSTER_OK;
}
