#include "host/ucx/api.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/wheel.h"
#include "host/ucx/guest.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_NAME "libucp.so.0"
#define CURE                                                                                       \
    "install UCX 1.13 or later (libucx0 on Debian and Ubuntu, ucx elsewhere, or libucx-cu12 with " \
    "pip), or set MUSTER_UCX_LIBRARY to the path of its libucp.so.0"
#define SYMBOL(result, name, parameters) {#name, offsetof(mu_ucp_calls, name)},

mu_ucp_calls mu_ucp;

static _Thread_local char last_complaint[200];

static muster_status bind_calls(void *handle, const char *file) {
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {MU_UCP_CALLS(SYMBOL)};
    for (size_t i = 0; i < MU_LENGTH(symbols); i++) {
        void *address = dlsym(handle, symbols[i].name);
        if (!address)
            return mu_error(MUSTER_ERR_SYSTEM, "cannot load UCX (%s has no %s); " CURE, file,
                            symbols[i].name);
        memcpy((char *)&mu_ucp + symbols[i].offset, &address, sizeof address);
    }
    return MUSTER_OK;
}

static muster_status check_version(void) {
    unsigned major = 0, minor = 0, patch = 0;
    mu_ucp.ucp_get_version(&major, &minor, &patch);
    if (major == MU_UCP_MAJOR && minor >= MU_UCP_MINOR)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_SYSTEM, "cannot use UCX %u.%u.%u; " CURE, major, minor, patch);
}

/* UCX would write to stdout. A peer's death makes it complain, which is no news to the program. */
static MU_PRINTF(6, 0) int relay_log(const char *file, unsigned line, const char *function,
                                     int level, const void *component, const char *format,
                                     va_list arguments) {
    (void)file, (void)line, (void)function, (void)component;
    char sentence[sizeof last_complaint];
    vsnprintf(sentence, sizeof sentence, format, arguments);
    if (level <= MU_UCS_LOG_ERROR)
        memcpy(last_complaint, sentence, sizeof sentence);
    mu_log(MUSTER_LOG_INFO, "UCX: %s", sentence);
    return MU_UCS_LOG_STOP;
}

static muster_status load(const char *file) {
    /* A program that uses UCX itself has its own ideas about signals and logs. */
    void *shared = dlopen(file, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    void *handle = shared;
    if (!shared)
        MU_TRY(mu_ucx_dlopen(file, &handle));
    if (!handle)
        return mu_error(MUSTER_ERR_SYSTEM, "cannot load UCX (%s); " CURE, dlerror());
    MU_TRY(bind_calls(handle, file));
    MU_TRY(check_version());
    if (!shared && !getenv("UCX_LOG_FILE"))
        mu_ucp.ucs_log_push_handler(relay_log);
    return MUSTER_OK;
}

muster_status mu_ucp_load(const mu_settings *settings) {
    static bool loaded;
    if (loaded)
        return MUSTER_OK;
    char from_pip[MU_PATH_CAPACITY];
    const char *named = settings->ucx_library;
    muster_status status = load(*named ? named : USUAL_NAME);
    /* pip's comes last, as it is built without RDMA. It cannot join another in the process. */
    if (status != MUSTER_OK && !*named && !dlopen(USUAL_NAME, RTLD_NOW | RTLD_NOLOAD) &&
        mu_wheel_find("libucx/lib/" USUAL_NAME, from_pip))
        status = load(from_pip);
    loaded = status == MUSTER_OK;
    return status;
}

muster_status mu_ucp_check(mu_ucs_status status, const char *attempt) {
    if (status == MU_UCS_OK)
        return MUSTER_OK;
    char storage[2 * sizeof last_complaint];
    mu_text detail = MU_TEXT(storage);
    if (last_complaint[0]) {
        mu_text_add(&detail, "; its last complaint: ");
        mu_text_add_quoted(&detail, last_complaint);
    }
    last_complaint[0] = '\0';
    return mu_error(MUSTER_ERR_SYSTEM, "UCX cannot %s: %s%s", attempt,
                    mu_ucp.ucs_status_string(status), storage);
}
