#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[MU_ERROR_CAPACITY];

static MU_PRINTF(1, 0) void set_error(const char *format, va_list arguments) {
    char sentence[MU_ERROR_CAPACITY];
    vsnprintf(sentence, sizeof sentence, format, arguments);
    memcpy(last_error, sentence, strlen(sentence) + 1);
}

void mu_error_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_error(format, arguments);
    va_end(arguments);
}

void mu_error_set_errno(const char *format, ...) {
    int cause = errno;
    va_list arguments;
    va_start(arguments, format);
    set_error(format, arguments);
    va_end(arguments);
    size_t length = strlen(last_error);
    errno = cause;
    snprintf(last_error + length, sizeof last_error - length, ": %m");
    errno = cause;
}

muster_status mu_refuse_text(const char *origin, const char *wanted, const char *value) {
    char quoted[320];
    mu_text text = MU_TEXT(quoted);
    mu_text_add_quoted(&text, value);
    return mu_error(MUSTER_ERR_INVALID, "%s must be %s, not %s", origin, wanted, quoted);
}

bool mu_is_shortage(int cause) {
    return cause == EMFILE || cause == ENFILE || cause == ENOMEM || cause == ENOBUFS;
}

const char *muster_last_error(void) {
    return last_error;
}

const char *muster_status_name(muster_status status) {
    static const char *const names[] = {
        [MUSTER_OK] = "MUSTER_OK",
        [MUSTER_PENDING] = "MUSTER_PENDING",
        [MUSTER_ERR_INVALID] = "MUSTER_ERR_INVALID",
        [MUSTER_ERR_UNSUPPORTED] = "MUSTER_ERR_UNSUPPORTED",
        [MUSTER_ERR_MISMATCH] = "MUSTER_ERR_MISMATCH",
        [MUSTER_ERR_TIMEOUT] = "MUSTER_ERR_TIMEOUT",
        [MUSTER_ERR_PEER_LOST] = "MUSTER_ERR_PEER_LOST",
        [MUSTER_ERR_ABORTED] = "MUSTER_ERR_ABORTED",
        [MUSTER_ERR_RENDEZVOUS] = "MUSTER_ERR_RENDEZVOUS",
        [MUSTER_ERR_DEVICE] = "MUSTER_ERR_DEVICE",
        [MUSTER_ERR_SYSTEM] = "MUSTER_ERR_SYSTEM",
    };
    return (size_t)status < MU_LENGTH(names) ? names[status] : "unknown status";
}
