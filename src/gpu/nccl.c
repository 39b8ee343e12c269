#include "gpu/nccl.h"

#include "base/lock.h"
#include "base/log.h"
#include "base/wheel.h"
#include "gpu/library.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OLDEST_VERSION MU_NCCL_VERSION(2, 18, 0)
#define DEFAULT_MAX_CTAS 32
#define REQUIRED(name, parameters) {#name, offsetof(mu_nccl, name), false},
#define OPTIONAL(name, parameters) {#name, offsetof(mu_nccl, name), true},

/* clang-format off */
static const mu_symbol symbols[] = {
    MU_NCCL_CALLS(REQUIRED)
    MU_NCCL_NEWER_CALLS(OPTIONAL)
    REQUIRED(ncclGetErrorString, ())
    REQUIRED(ncclGetLastError, ())
};
/* clang-format on */

static const mu_library library = {
    .title = "NCCL",
    .cure = "install NCCL 2.18 or later, or set MUSTER_NCCL_LIBRARY to the path of its "
            "libnccl.so.2",
    .symbols = symbols,
    .symbol_count = MU_LENGTH(symbols),
};

void mu_nccl_set_error(const mu_nccl *nccl, const char *call, int result) {
    const char *detail = nccl->ncclGetLastError(NULL);
    char storage[400];
    mu_text text = MU_TEXT(storage);
    if (detail && *detail) {
        mu_text_add(&text, "; NCCL's last warning: ");
        mu_text_add_quoted(&text, detail);
    }
    mu_error_set("%s failed: %s%s", call, nccl->ncclGetErrorString(result), storage);
}

void mu_text_add_nccl_version(mu_text *text, int version) {
    mu_text_add(text, "NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

static mu_quirks quirks_of(int version) {
#define SINCE(minor, patch) (version >= MU_NCCL_VERSION(2, minor, patch))
    return (mu_quirks){.thread_per_call = SINCE(23, 0),
                       .thread_local_jobs = !SINCE(27, 0),
                       .fragile_groups = !SINCE(28, 0),
                       .fragile_connect = SINCE(22, 0) && !SINCE(23, 0),
                       .registers = SINCE(19, 0),
                       .grouped_abort = SINCE(22, 0),
                       .scalable_init = SINCE(23, 0),
                       .fp8 = SINCE(24, 0),
                       .revoke = SINCE(28, 7),
                       .suspends = SINCE(29, 7),
                       .shares = SINCE(30, 3),
                       .implicit_order = SINCE(26, 0),
                       .optional_multicast = SINCE(32, 3),
                       .unscaled_pat = SINCE(31, 0)};
#undef SINCE
}

static bool has_what_its_version_promises(const mu_nccl *nccl) {
    const mu_quirks *quirks = &nccl->quirks;
    return (!quirks->registers || (nccl->ncclCommRegister && nccl->ncclCommDeregister)) &&
           (!quirks->scalable_init || nccl->ncclCommInitRankScalable) &&
           (!quirks->revoke || nccl->ncclCommRevoke) &&
           (!quirks->unscaled_pat || nccl->ncclReduceScatterConfig);
}

static muster_status look_up_version(mu_nccl *nccl) {
    MU_TRY(MU_NCCL(nccl, ncclGetVersion, &nccl->version));
    nccl->quirks = quirks_of(nccl->version);
    nccl->quirks.suspends &=
        nccl->ncclCommSuspend && nccl->ncclCommResume && nccl->ncclCommMemStats;
    if (nccl->version >= OLDEST_VERSION && has_what_its_version_promises(nccl))
        return MUSTER_OK;
    char storage[32];
    mu_text name = MU_TEXT(storage);
    mu_text_add_nccl_version(&name, nccl->version);
    return mu_error(MUSTER_ERR_DEVICE, "%s is too old or incomplete; %s", storage, library.cure);
}

muster_status mu_nccl_load(mu_nccl *nccl, const mu_settings *settings) {
    const char *const named[] = {settings->nccl_library, NULL};
    char from_pip[MU_PATH_CAPACITY];
    bool has_pip = mu_wheel_find("nvidia/nccl/lib/libnccl.so.2", from_pip);
    /* By this name the loader gives the copy that the process has already, wherever that lies. */
    const char *const usual[] = {"libnccl.so.2", "libnccl.so", has_pip ? from_pip : NULL, NULL};
    *nccl = (mu_nccl){0};
    MU_TRY(mu_library_open(&library, *settings->nccl_library ? named : usual, nccl));
    MU_TRY(look_up_version(nccl));
    if (settings->nccl_mode == MU_NCCL_AUTO)
        nccl->blocking = nccl->quirks.thread_per_call && nccl->quirks.revoke;
    else
        nccl->blocking = settings->nccl_mode == MU_NCCL_BLOCKING;
    return MUSTER_OK;
}

void mu_nccl_describe(const mu_nccl *nccl, mu_text *text) {
    mu_text_add_nccl_version(text, nccl->version);
    mu_text_add(text, ", %s communicators", nccl->blocking ? "blocking" : "non-blocking");
}

mu_nccl_config mu_nccl_make_config(bool blocking, int min_ctas, int max_ctas) {
    mu_nccl_config config = {.size = offsetof(mu_nccl_config, comm_name),
                             .magic = MU_NCCL_CONFIG_MAGIC,
                             .version = MU_NCCL_VERSION(2, 18, 0),
                             .blocking = blocking,
                             .cga_cluster_size = INT_MIN,
                             .min_ctas = INT_MIN,
                             .max_ctas = INT_MIN,
                             .split_share = INT_MIN,
                             .traffic_class = INT_MIN};
    /* NCCL takes both bounds or neither. */
    if (min_ctas > 0 || max_ctas > 0) {
        config.min_ctas = MU_MAX(min_ctas, 1);
        config.max_ctas = max_ctas > 0 ? max_ctas : MU_MAX(min_ctas, DEFAULT_MAX_CTAS);
    }
    return config;
}

void mu_nccl_forgo_multicast(const mu_nccl *nccl, mu_nccl_config *config) {
    if (!nccl->quirks.optional_multicast)
        return;
    config->size = sizeof *config;
    config->version = MU_NCCL_VERSION(2, 32, 3);
    for (size_t i = 0; i < MU_LENGTH(config->unused); i++)
        config->unused[i] = INT_MIN;
    config->nvls_host_mode = MU_NCCL_NO_MULTICAST;
    config->padding = INT_MIN;
}

const mu_nccl_call_config mu_nccl_without_pat = {.size = sizeof mu_nccl_without_pat,
                                                 .magic = MU_NCCL_CONFIG_MAGIC,
                                                 .version = MU_NCCL_VERSION(2, 31, 0),
                                                 .min_ctas = INT_MIN,
                                                 .max_ctas = INT_MIN,
                                                 .nvls_ctas = INT_MIN,
                                                 .cga_cluster_size = INT_MIN,
                                                 .algorithms = "^PAT",
                                                 .insists_on_algorithms = true,
                                                 .cta_policy = INT_MIN};

mu_averaging mu_nccl_choose_averaging(const mu_nccl *nccl) {
    static const char *const overriding[] = {"NCCL_ALGO", "NCCL_PROTO", "NCCL_SYM_KERNEL"};
    const char *pat = getenv("NCCL_PAT_ENABLE");
    if (!nccl->quirks.unscaled_pat || (pat && !strcmp(pat, "0")))
        return MU_AVERAGE_PLAINLY;
    for (size_t i = 0; i < MU_LENGTH(overriding); i++) {
        if (getenv(overriding[i])) {
            mu_log(MUSTER_LOG_INFO,
                   "as %s is set, a reduce_scatter's average is made of one reduce for each rank; "
                   "NCCL_PAT_ENABLE=0 avoids that",
                   overriding[i]);
            return MU_AVERAGE_BY_REDUCES;
        }
    }
    return MU_AVERAGE_WITHOUT_PAT;
}

/* setenv may free the array that another thread is reading, so this swaps in a longer copy. */
static muster_status set_default(const char *variable, char *assignment, char ***copy) {
    static mu_lock lock;
    mu_lock_take(&lock);
    char **extended = *copy;
    bool wanted = !extended && !getenv(variable);
    size_t count = 0;
    while (environ && environ[count])
        count++;
    if (wanted && (extended = calloc(count + 2, sizeof *extended))) {
        for (size_t i = 0; i < count; i++)
            extended[i] = environ[i];
        extended[count] = assignment;
        *copy = extended;
        __atomic_store_n(&environ, extended, __ATOMIC_RELEASE);
    }
    bool failed = wanted && !extended;
    mu_lock_drop(&lock);
    return failed ? mu_out_of_memory() : MUSTER_OK;
}

muster_status mu_nccl_connect_eagerly(void) {
    static char **copy;
    return set_default("NCCL_RUNTIME_CONNECT", "NCCL_RUNTIME_CONNECT=0", &copy);
}

muster_status mu_nccl_allow_sharing(void) {
    static char **copy;
    return set_default("NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_MULTI_RANK_GPU_ENABLE=1", &copy);
}
