#include "network/machines.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *rank_placement;
static void (*rank_body)(int rank);

void machines_need_ucx(void) {
    const char *named = getenv("MUSTER_UCX_LIBRARY");
    int status = 0;
    if (named && *named)
        return;
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0)
        _exit(dlopen("libucp.so.0", RTLD_NOW) == NULL);
    CHECK(waitpid(pid, &status, 0) == pid);
    if (status != 0)
        test_skip("UCX is not installed");
}

static void be_rank(int rank) {
    setenv("MUSTER_HOST_ID", (char[]){rank_placement[rank], '\0'}, 1);
    rank_body(rank);
}

void machines_run(const char *placement, void (*body)(int rank)) {
    rank_placement = placement;
    rank_body = body;
    job_run((int)strlen(placement), be_rank);
}

typedef struct warnings {
    _Atomic size_t length;
    char text[JOB_SHARED_BYTES / 2];
} warnings;

static void keep_warning(muster_log_level level, const char *line, void *arg) {
    warnings *kept = arg;
    size_t length = strlen(line);
    if (level != MUSTER_LOG_WARN)
        return;
    size_t start = atomic_fetch_add(&kept->length, length + 1);
    CHECK(start + length + 1 < sizeof kept->text);
    memcpy(kept->text + start, line, length);
    kept->text[start + length] = '\n';
}

void machines_keep_warnings(void) {
    muster_set_log(keep_warning, job_shared());
}

const char *machines_warnings(void) {
    const warnings *kept = job_shared();
    return kept->length > 0 ? kept->text : "";
}

static int is_ucp(struct dl_phdr_info *library, size_t size, void *arg) {
    (void)size, (void)arg;
    return strstr(library->dlpi_name, "libucp.so") != NULL;
}

bool machines_ucx_is_loaded(void) {
    return dl_iterate_phdr(is_ucp, NULL) != 0;
}
