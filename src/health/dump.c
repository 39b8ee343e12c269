#include "health/dump.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/hash.h"
#include "health/dump_formats.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LONGEST_NAME_IN_PATH = 48, ROOM_BELOW_DIRECTORY = 160 };

/* torchfrtrace blames whoever differs from the first file that it reads, and it reads a folder's
 * files before those of its subfolders. So the ranks that differ from the majority go into one. */
#define TORCH_FOLDER "torch"
#define MINORITY_FOLDER TORCH_FOLDER "/minority"

static void copy_records(const mu_ledger *ledger, mu_snapshot *snapshot) {
    snapshot->count = MU_MIN(ledger->recorder.written, MU_RECORD_COUNT);
    snapshot->dropped = ledger->recorder.written - snapshot->count;
    for (size_t i = 0; i < snapshot->count; i++)
        snapshot->records[i] =
            ledger->recorder.records[(snapshot->dropped + 1 + i) % MU_RECORD_COUNT];
}

static void complete_times(mu_record *record, int64_t now) {
    if (record->state < MU_DONE)
        record->ended_ns = now;
    if (record->posted_ns == 0 || record->posted_ns > record->ended_ns)
        record->posted_ns = record->ended_ns;
}

static void take_snapshot(mu_ledger *ledger, const char *host, mu_snapshot *snapshot) {
    mu_ledger_lock(ledger);
    copy_records(ledger, snapshot);
    snapshot->id = ledger->id;
    snapshot->rank = ledger->rank;
    snapshot->size = ledger->size;
    snapshot->verdict = mu_ledger_failure(ledger) ? &ledger->failure.verdict : NULL;
    mu_ledger_unlock(ledger);
    snapshot->name = ledger->name;
    snapshot->naming = ledger->naming;
    snapshot->host = host;
    snapshot->taken_ns = mu_read_clock(CLOCK_MONOTONIC);
    snapshot->wall_offset_ns = mu_read_clock(CLOCK_REALTIME) - snapshot->taken_ns;
    for (size_t i = 0; i < snapshot->count; i++)
        complete_times(&snapshot->records[i], snapshot->taken_ns);
    /* Ranks that never met have no id in common, and must not overwrite another job's files. */
    if (snapshot->id == 0)
        snapshot->id =
            mu_hash_bytes((uintptr_t)ledger ^ (uint64_t)getpid() << 40, host, strlen(host));
}

/* A mismatch's text begins with the ranks that it blames, as in "ranks 1,4-5 passed". */
static bool is_in_minority(const mu_snapshot *snapshot) {
    const mu_verdict *verdict = snapshot->verdict;
    if (!verdict || verdict->status != MUSTER_ERR_MISMATCH ||
        strncmp(verdict->text, "rank", 4) != 0)
        return false;
    int rank = mu_snapshot_job_rank(snapshot, snapshot->rank);
    for (char *at = strchr(verdict->text, ' '); at; at = *at == ',' ? at : NULL) {
        long first = strtol(at + 1, &at, 10);
        long last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        if (first <= rank && rank <= last)
            return true;
    }
    return false;
}

static void add_folder_name(mu_text *path, const mu_snapshot *snapshot) {
    for (size_t i = 0; snapshot->name[i] && i < LONGEST_NAME_IN_PATH; i++) {
        char c = snapshot->name[i];
        bool is_plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
        mu_text_add(path, "%c", is_plain ? c : '_');
    }
    mu_text_add(path, "%s-%016" PRIx64, snapshot->name[0] ? "" : "group", snapshot->id);
}

static muster_status cannot(const char *action, const char *path) {
    int cause = errno;
    char quoted[MU_PATH_CAPACITY];
    mu_text text = MU_TEXT(quoted);
    mu_text_add_quoted(&text, path);
    errno = cause;
    return mu_error_errno(MUSTER_ERR_SYSTEM, "flight recorder: cannot %s %s", action, quoted);
}

static muster_status make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return cannot("create the folder", path);
        *slash = '/';
    }
    return MUSTER_OK;
}

static bool write_and_close(int fd, const mu_buffer *contents) {
    size_t done = 0;
    while (done < contents->length) {
        ssize_t written = write(fd, contents->data + done, contents->length - done);
        if (written < 0 && errno != EINTR)
            break;
        done += MU_MAX(written, 0);
    }
    return close(fd) == 0 && done == contents->length;
}

/* A reader sees the old file or the new one. The draft is out of torchfrtrace's sight. */
static muster_status replace_file(const char *folder, char *path, const mu_buffer *contents) {
    uint64_t nonce = 0;
    char draft[PATH_MAX];
    mu_text text = MU_TEXT(draft);
    if (contents->failed)
        return mu_out_of_memory();
    MU_TRY(mu_random_bytes(&nonce, sizeof nonce));
    MU_TRY(make_parents(path));
    mu_text_add(&text, "%s/.%016" PRIx64 ".draft", folder, nonce);
    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0 && write_and_close(fd, contents) && rename(draft, path) == 0)
        return MUSTER_OK;
    muster_status status = cannot("write", path);
    unlink(draft);
    return status;
}

static void name_file(char path[PATH_MAX], const char *folder, const char *subfolder,
                      const mu_snapshot *snapshot) {
    mu_text text = mu_text_in(path, PATH_MAX);
    if (subfolder)
        mu_text_add(&text, "%s/%s/rank_%d", folder, subfolder,
                    mu_snapshot_job_rank(snapshot, snapshot->rank));
    else
        mu_text_add(&text, "%s/rank_%d.json", folder, snapshot->rank);
}

static muster_status write_form(const mu_snapshot *snapshot, const char *folder,
                                const char *subfolder,
                                void (*render)(const mu_snapshot *, mu_buffer *)) {
    char path[PATH_MAX];
    mu_buffer contents = {0};
    name_file(path, folder, subfolder, snapshot);
    render(snapshot, &contents);
    muster_status status = replace_file(folder, path, &contents);
    mu_buffer_free(&contents);
    return status;
}

static muster_status write_forms(const mu_snapshot *snapshot, const char *directory) {
    char folder[PATH_MAX], earlier[PATH_MAX];
    mu_text text = MU_TEXT(folder);
    mu_text_add(&text, "%s/", directory);
    add_folder_name(&text, snapshot);
    MU_TRY(write_form(snapshot, folder, NULL, mu_dump_as_trace));
    if (!is_in_minority(snapshot))
        return write_form(snapshot, folder, TORCH_FOLDER, mu_dump_as_pickle);
    MU_TRY(write_form(snapshot, folder, MINORITY_FOLDER, mu_dump_as_pickle));
    name_file(earlier, folder, TORCH_FOLDER, snapshot);
    unlink(earlier);
    return MUSTER_OK;
}

muster_status mu_dump_write(mu_ledger *ledger, const char *host, const char *directory) {
    if (!directory[0] || strlen(directory) > PATH_MAX - ROOM_BELOW_DIRECTORY)
        return mu_error(MUSTER_ERR_INVALID,
                        "flight recorder: the directory's path must have 1 to %d bytes",
                        PATH_MAX - ROOM_BELOW_DIRECTORY);
    mu_snapshot *snapshot = malloc(sizeof *snapshot);
    if (!snapshot)
        return mu_out_of_memory();
    take_snapshot(ledger, host, snapshot);
    muster_status status = write_forms(snapshot, directory);
    free(snapshot);
    return status;
}
