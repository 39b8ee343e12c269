/* The part of UCX that muster uses, declared here so that building needs none of its headers. UCX
 * reads only the fields that a mask names, so each struct ends after the last one in use. */
#ifndef MU_HOST_UCX_API_H
#define MU_HOST_UCX_API_H

#include "base/settings.h"

#include <stdarg.h>
#include <stdbool.h>

/* The oldest release that has been tested, and the API version that these declarations follow. */
enum { MU_UCP_MAJOR = 1, MU_UCP_MINOR = 13 };

typedef int8_t mu_ucs_status;
enum { MU_UCS_OK = 0, MU_UCS_IN_PROGRESS = 1, MU_UCS_BUSY = -15, MU_UCS_LAST_ERROR = -100 };

/* A call that may finish later returns NULL, an error in the shape of a pointer, or a request. */
static inline mu_ucs_status mu_ucs_status_of(const void *result) {
    bool is_request = result && (uintptr_t)result < (uintptr_t)MU_UCS_LAST_ERROR;
    return (mu_ucs_status)(is_request ? MU_UCS_IN_PROGRESS : (intptr_t)result);
}

enum { MU_UCP_FEATURES = 1 << 0, MU_UCP_WORKERS_SHARED = 1 << 5 };
enum { MU_UCP_FEATURE_TAG = 1 << 0, MU_UCP_FEATURE_WAKEUP = 1 << 4 };

typedef struct mu_ucp_params {
    uint64_t field_mask;
    uint64_t features;
    size_t request_size;
    void (*request_init)(void *request);
    void (*request_cleanup)(void *request);
    uint64_t tag_sender_mask;
    int mt_workers_shared;
} mu_ucp_params;

enum { MU_UCP_WORKER_THREAD_MODE = 1 << 0, MU_UCS_THREAD_SERIALIZED = 1 };

typedef struct mu_ucp_worker_params {
    uint64_t field_mask;
    int thread_mode;
} mu_ucp_worker_params;

enum { MU_UCP_EP_ADDRESS = 1 << 0, MU_UCP_EP_ERR_MODE = 1 << 1, MU_UCP_EP_ERR_HANDLER = 1 << 2 };
enum { MU_UCP_ERR_MODE_PEER = 1 };

typedef struct mu_ucp_ep_params {
    uint64_t field_mask;
    const void *address;
    int err_mode;
    struct {
        void (*cb)(void *arg, void *endpoint, mu_ucs_status status);
        void *arg;
    } err_handler;
} mu_ucp_ep_params;

enum {
    MU_UCP_OP_CALLBACK = 1 << 1,
    MU_UCP_OP_USER_DATA = 1 << 2,
    MU_UCP_OP_FLAGS = 1 << 4,
    MU_UCP_OP_MEMORY_TYPE = 1 << 6,
    MU_UCP_OP_ALWAYS_A_REQUEST = 1 << 16
};
enum { MU_UCP_CLOSE_FORCE = 1 << 0, MU_UCS_MEMORY_HOST = 0 };

typedef struct mu_ucp_request_param {
    uint32_t op_attr_mask;
    uint32_t flags;
    void *request;
    union {
        void (*send)(void *request, mu_ucs_status status, void *arg);
        void (*recv)(void *request, mu_ucs_status status, const void *info, void *arg);
    } cb;
    uint64_t datatype;
    void *user_data;
    void *reply_buffer;
    int memory_type;
} mu_ucp_request_param;

typedef struct mu_ucp_tag_recv_info {
    uint64_t sender_tag;
    size_t length;
} mu_ucp_tag_recv_info;

enum { MU_UCS_LOG_ERROR = 1, MU_UCS_LOG_STOP = 0 };

typedef int mu_ucs_log_handler(const char *file, unsigned line, const char *function, int level,
                               const void *component, const char *format, va_list arguments);

#define MU_UCP_CALLS(X)                                                                  \
    X(void, ucp_get_version, (unsigned *, unsigned *, unsigned *))                       \
    X(const char *, ucp_get_version_string, (void))                                      \
    X(mu_ucs_status, ucp_config_read, (const char *, const char *, void **))             \
    X(mu_ucs_status, ucp_config_modify, (void *, const char *, const char *))            \
    X(void, ucp_config_release, (void *))                                                \
    X(mu_ucs_status, ucp_init_version,                                                   \
      (unsigned, unsigned, const mu_ucp_params *, const void *, void **))                \
    X(void, ucp_cleanup, (void *))                                                       \
    X(mu_ucs_status, ucp_worker_create, (void *, const mu_ucp_worker_params *, void **)) \
    X(void, ucp_worker_destroy, (void *))                                                \
    X(mu_ucs_status, ucp_worker_get_address, (void *, void **, size_t *))                \
    X(void, ucp_worker_release_address, (void *, void *))                                \
    X(unsigned, ucp_worker_progress, (void *))                                           \
    X(mu_ucs_status, ucp_worker_get_efd, (void *, int *))                                \
    X(mu_ucs_status, ucp_worker_arm, (void *))                                           \
    X(mu_ucs_status, ucp_ep_create, (void *, const mu_ucp_ep_params *, void **))         \
    X(void *, ucp_ep_close_nbx, (void *, const mu_ucp_request_param *))                  \
    X(void *, ucp_tag_send_nbx,                                                          \
      (void *, const void *, size_t, uint64_t, const mu_ucp_request_param *))            \
    X(void *, ucp_tag_recv_nbx,                                                          \
      (void *, void *, size_t, uint64_t, uint64_t, const mu_ucp_request_param *))        \
    X(void, ucp_request_cancel, (void *, void *))                                        \
    X(void, ucp_request_free, (void *))                                                  \
    X(const char *, ucs_status_string, (mu_ucs_status))                                  \
    X(void, ucs_log_push_handler, (mu_ucs_log_handler *))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a field. */
#define MU_UCP_FIELD(result, name, parameters) result(*name) parameters;

typedef struct mu_ucp_calls {
    MU_UCP_CALLS(MU_UCP_FIELD)
} mu_ucp_calls;

/* Valid once mu_ucp_load has succeeded. */
extern mu_ucp_calls mu_ucp;

/* Loads the library for good, unless that has been done. One thread at a time may call it. The
 * error says what to install. */
muster_status mu_ucp_load(const mu_settings *settings);
/* Makes a failure this thread's last error, with what UCX last logged on this thread. */
muster_status mu_ucp_check(mu_ucs_status status, const char *attempt);

#endif
