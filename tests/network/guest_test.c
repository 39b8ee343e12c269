/* UCX leaves the process as it found it, and is needed only when host data crosses machines. */
#include "base/compiler.h"
#include "collectives/sums.h"
#include "gpu/harness.h"
#include "network/machines.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct process_state {
    void (*handlers[NSIG])(int);
    void *signal_stack;
    size_t variables;
    char munmap_code[16];
} process_state;

static void read_state(process_state *state) {
    stack_t stack;
    memset(state, 0, sizeof *state);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0)
            state->handlers[number] = action.sa_handler;
    }
    CHECK(sigaltstack(NULL, &stack) == 0);
    state->signal_stack = stack.ss_sp;
    while (environ[state->variables])
        state->variables++;
    memcpy(state->munmap_code, (const void *)(uintptr_t)munmap, sizeof state->munmap_code);
}

static void check_state(const process_state *before) {
    process_state after;
    read_state(&after);
    for (int number = 1; number < NSIG; number++) {
        if (after.handlers[number] != before->handlers[number])
            FAIL("signal %d has a new handler", number);
    }
    CHECK(after.signal_stack == before->signal_stack);
    CHECK_EQ(after.variables, before->variables);
    if (access("/sys/class/infiniband", F_OK) != 0)
        CHECK(memcmp(after.munmap_code, before->munmap_code, sizeof after.munmap_code) == 0);
}

MACHINES_TEST(signals_code_and_environment_stay_as_they_were, "ab") {
    process_state before;
    char text[256];
    read_state(&before);
    if (rank == 1) {
        CHECK_OK(muster_probe("ucx", text, sizeof text));
        CHECK_TEXT(text, "UCX 1.", "TCP");
    }
    muster_group *group = job_open(NULL);
    check_sum(group, MU_MIB);
    CHECK(machines_ucx_is_loaded());
    check_state(&before);
    CHECK_OK(muster_group_close(group));
    check_state(&before);
}

static void capture_stdout(void) {
    CHECK(dup2(memfd_create("stdout", MFD_CLOEXEC), STDOUT_FILENO) >= 0);
}

static void check_stdout_is_empty(void) {
    struct stat written;
    fflush(stdout);
    CHECK(fstat(STDOUT_FILENO, &written) == 0);
    CHECK_EQ(written.st_size, 0);
}

MACHINES_TEST(its_complaints_go_into_the_warning_and_not_to_stdout, "ab") {
    capture_stdout();
    machines_keep_warnings();
    setenv("UCX_NET_DEVICES", "no-such-device", 1);
    muster_group *group = job_open(NULL);
    check_sum(group, 1);
    CHECK_OK(muster_group_close(group));
    job_sync();
    CHECK_TEXT(machines_warnings(), "UCX cannot", "UCX_NET_DEVICES");
    check_stdout_is_empty();
}

/* As in an MPI program. UCX's log then goes to stdout, where muster's settings must draw no word.
 */
MACHINES_TEST(a_program_that_loaded_it_first_hears_no_complaint, "ab") {
    const char *named = getenv("MUSTER_UCX_LIBRARY");
    setenv("UCX_MEM_EVENTS", "n", 1); /* its hooks and the sanitizers' do not mix */
    setenv("UCX_MEM_MMAP_HOOK_MODE", "none", 1);
    capture_stdout();
    CHECK(dlopen(named && *named ? named : "libucp.so.0", RTLD_NOW));
    muster_group *group = job_open(NULL);
    check_sum(group, 1000);
    CHECK_OK(muster_group_close(group));
    check_stdout_is_empty();
}

/* UCX's own thread does not come along, and the child would share its descriptors. */
MACHINES_TEST(a_child_forked_while_it_runs_is_told_so, "ab") {
    muster_group *group = job_open(NULL);
    char text[256];
    int status = 0;
    check_sum(group, 1000);
    pid_t child = fork();
    if (child == 0) {
        CHECK_ERROR(muster_probe("ucx", text, sizeof text), MUSTER_ERR_SYSTEM, "forked");
        _exit(EXIT_SUCCESS);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    check_sum(group, 1000);
    CHECK_OK(muster_group_close(group));
}

/* Its CUDA module would start the driver. */
MACHINES_TEST(it_loads_no_module_for_gpus, "a") {
    const char *named = getenv("MUSTER_UCX_LIBRARY");
    char text[256];
    int (*get_option)(const char *name, char *value, size_t capacity);
    CHECK_OK(muster_probe("ucx", text, sizeof text));
    void *library = dlopen(named && *named ? named : "libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
    memcpy(&get_option, &(void *){dlsym(library, "ucs_global_opts_get_value")}, sizeof(void *));
    get_option("MODULES", text, sizeof text);
    CHECK_TEXT(text, "^cuda");
}

/* Rank 0 sends `to_last` elements to the last rank, and all other counts are 1. */
static muster_status exchange_on_device(muster_group *group, size_t to_last) {
    size_t sent[] = {1, 1, muster_group_rank(group) == 0 ? to_last : 1}, expected[] = {1, 1, 1};
    muster_status status = muster_all_to_all_v(group, gpu_filled(64, 1), sent, gpu_alloc(64),
                                               expected, MUSTER_I32, NULL);
    return status == MUSTER_OK ? muster_group_flush(group) : status;
}

static void use_device_alone(int rank) {
    gpu_start(rank);
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(rank + 1);
    for (int call = 0; call < 200; call++)
        CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_MAX, NULL));
    CHECK_OK(exchange_on_device(group, 1));
    CHECK_EQ(gpu_read_number(number), 3);
    job_sync();
    CHECK_ERROR(exchange_on_device(group, 2), MUSTER_ERR_MISMATCH,
                "rank 0 sent 2 x i32, but rank 2 expected 1 x i32");
    muster_group_close(group);
}

TEST(gpu_calls_are_checked_without_it) {
    setenv("MUSTER_UCX_LIBRARY", MACHINES_NO_UCX, 1);
    machines_run("aab", use_device_alone);
}

MACHINES_TEST(a_gpu_group_loads_it_for_the_first_host_buffer, "ab") {
    int32_t value = 21;
    gpu_start(rank);
    muster_group *group = gpu_open();
    gpu_check_sum(group);
    CHECK(!machines_ucx_is_loaded());
    job_sync();
    CHECK_OK(muster_all_reduce(group, &value, &value, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)));
    CHECK_EQ(value, 42);
    CHECK(machines_ucx_is_loaded());
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}
